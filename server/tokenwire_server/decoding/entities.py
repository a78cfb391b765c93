"""Turns a token classifier's scores into entities, with the results of transformers' pipeline."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.pooling import Aggregation, Vector, softmax
from tokenwire_server.api.prefill import Entity

_BY_WORD = ("first", "average", "max")


class EntityFinder:
    """Labels units, which are tokens or words, and joins each run of units of one type."""

    def __init__(
        self, tokenizer: Any, labels: Sequence[str], aggregation: Aggregation, ignored: Collection[str]
    ) -> None:
        self._tokenizer, self._aggregation, self._ignored = tokenizer, aggregation, set(ignored)
        self._unknown_id = tokenizer.unk_token_id
        self._marks_subwords = bool(
            getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", "")
        )
        # The pipeline joins by B- and I- alone, but takes any prefix off an entity's name.
        self._types = np.array([label[2:] if label.startswith(("B-", "I-")) else label for label in labels])
        self._begins = np.array([aggregation == "none" or label.startswith("B-") for label in labels])
        self._names = labels if aggregation == "none" else [label.split("-", 1)[-1] for label in labels]

    def find(
        self,
        text: str,
        token_ids: Sequence[int],
        scores: Vector,
        first: int,
        spans: Sequence[tuple[int, int]],
    ) -> list[Entity]:
        """`spans` are those of the tokens from `first` on. The other tokens are special."""
        if not spans:
            return []
        token_ids, shares = token_ids[first : first + len(spans)], softmax(scores[first : first + len(spans)])
        tokens = [
            text[slice(*span)]
            if token_id == self._unknown_id
            else self._tokenizer.backend_tokenizer.id_to_token(token_id)
            for token_id, span in zip(token_ids, spans, strict=True)
        ]
        bounds = list(range(len(spans) + 1))  # of the units, in tokens
        if self._aggregation in _BY_WORD:
            starts = (
                n
                for n in bounds[1:-1]
                if token_ids[n] == self._unknown_id or self._starts_word(text, tokens[n], *spans[n])
            )
            bounds = [0, *starts, len(spans)]
            shares = np.stack([self._word_shares(shares[start:end]) for start, end in pairwise(bounds)])
        best, certainty = shares.argmax(axis=1), shares.max(axis=1)
        breaks = self._begins[best[1:]] | (self._types[best[1:]] != self._types[best[:-1]])
        entities = []
        for begin, after in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(best)]):
            if (label := self._names[best[begin]]) not in self._ignored:
                start, end = spans[bounds[begin]][0], spans[bounds[after] - 1][1]
                word = self._written(tokens, bounds[begin : after + 1])
                score = float(certainty[begin:after].mean())
                entities.append(
                    Entity(label, score, start, end, text[start:end], word, first + bounds[begin])
                )
        return entities

    def _starts_word(self, text: str, token: str, start: int, end: int) -> bool:
        if self._marks_subwords:  # WordPiece's ## makes a token longer than its text
            return len(token) == end - start
        return start == 0 or " " in text[start - 1 : start + 1]

    def _word_shares(self, shares: NDArray[np.float64]) -> NDArray[np.float64]:
        if self._aggregation == "average":
            return np.asarray(shares.mean(axis=0))
        return np.asarray(shares[0 if self._aggregation == "first" else shares.max(axis=1).argmax()])

    def _written(self, tokens: list[str], bounds: list[int]) -> str:
        """The units between these bounds as the tokenizer writes them."""
        if self._aggregation == "none":
            return tokens[bounds[0]]
        write = self._tokenizer.convert_tokens_to_string
        units = tokens[bounds[0] : bounds[-1]]
        if self._aggregation in _BY_WORD:
            units = [write(tokens[start:end]) for start, end in pairwise(bounds)]
        return str(write(units))


def without_overlaps(entities: Sequence[Entity]) -> list[Entity]:
    """Of entities from several windows that overlap, the longest stays, and then the most certain."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda each: each.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each.end - each.start, each.score))
        else:
            kept.append(entity)
    return kept
