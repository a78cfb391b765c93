"""Speculation with a draft model, for sequences in which prompt lookup finds nothing.

The draft model's cache uses the served model's block numbers, so one KVCache manages both. It runs only when
a draft is likely to pay, and so costs a busy server nothing. No mistake here can change a reply.
"""

import logging
from collections.abc import Mapping

import numpy as np

from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, Runner, Span
from tokenwire_server.engine.sequence import Sequence

log = logging.getLogger(__name__)

_CATCH_UP_TOKENS = 256  # in one step, so that a long prompt pauses no stream for long


class DraftModel:
    """A runner that drafts greedily. `cost` is the time of its step, as a fraction of the served model's."""

    def __init__(self, runner: Runner, cost: float, vocabulary_size: int, context_tokens: int) -> None:
        self._runner = runner
        self._cost = cost
        self._vocabulary_size = vocabulary_size  # counts the ids that both models have
        self._context_tokens = context_tokens
        self._prefix_keys: dict[int, bytes] = {}  # the prefix hash of each block that it has filled

    def useful_tokens(self, sequence: Sequence, least_chance: float) -> int:
        """The most draft tokens for the sequence in this step; 0 if even one is unlikely to pay."""
        if not sequence.draft_state.begin_step(sequence.tokens) > least_chance + self._cost:
            return 0
        return max(0, self._context_tokens - len(sequence.tokens))

    def draft(self, most: Mapping[Sequence, int], least_chance: float) -> dict[Sequence, list[int]]:
        """Up to `most` tokens for each sequence, which must hold the blocks for them."""
        try:
            self._propose({sequence: most[sequence] for sequence in self._caught_up([*most])}, least_chance)
        except Exception as error:
            log.warning("the draft model failed with %s, and guesses no more for those calls", type(error))
            for sequence in most:
                sequence.draft_state.give_up()
        return {sequence: sequence.draft_state.likely(least_chance) for sequence in most}

    def _caught_up(self, sequences: list[Sequence]) -> list[Sequence]:
        """The sequences whose uncomputed tokens fit the budget. The next one is prefilled with the rest."""
        ready, budget = [], _CATCH_UP_TOKENS
        for sequence in sequences:
            self._skip_cached_prefix(sequence)
        for sequence in sorted(sequences, key=lambda each: len(each.tokens) - each.draft_state.computed):
            start = sequence.draft_state.computed
            if len(sequence.tokens) - start > budget:
                if budget:
                    self._run({sequence: sequence.tokens[start : start + budget]}, logit_count=0)
                break
            budget -= len(sequence.tokens) - start
            ready.append(sequence)
        return ready

    def _skip_cached_prefix(self, sequence: Sequence) -> None:
        state = sequence.draft_state
        for index in range(state.computed // BLOCK_TOKENS, (len(sequence.tokens) - 1) // BLOCK_TOKENS):
            if self._prefix_keys.get(sequence.blocks[index]) != sequence.prefix_key(index):
                break
            state.computed = (index + 1) * BLOCK_TOKENS

    def _propose(self, most: Mapping[Sequence, int], least_chance: float) -> None:
        unread = {sequence: sequence.tokens[sequence.draft_state.computed :] for sequence in most}
        while unread:
            logits = self._run(unread, logit_count=1)[:, : self._vocabulary_size]
            confidences = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
            rows = zip(unread, logits.argmax(axis=1).tolist(), confidences.tolist(), strict=True)
            unread = {}
            for sequence, token_id, confidence in rows:
                next_chance = sequence.draft_state.add(token_id, confidence)
                if (
                    next_chance > least_chance + self._cost
                    and len(sequence.draft_state.tokens) < most[sequence]
                ):
                    unread[sequence] = [token_id]

    def _run(self, unread: Mapping[Sequence, list[int]], logit_count: int) -> np.ndarray:
        spans = []
        for sequence, tokens in unread.items():
            start = sequence.draft_state.computed
            known = [token_id if token_id < self._vocabulary_size else 0 for token_id in tokens]
            spans.append(Span(known, start, sequence.blocks, logit_count))
            for index in range(start // BLOCK_TOKENS, (start + len(tokens) - 1) // BLOCK_TOKENS + 1):
                self._prefix_keys.pop(sequence.blocks[index], None)
        logits = self._runner.run(Batch.of(spans)).fetch()
        for sequence, span in zip(unread, spans, strict=True):
            end = sequence.draft_state.computed = span.start + len(span.token_ids)
            for index in range(span.start // BLOCK_TOKENS, min(end, len(sequence.tokens)) // BLOCK_TOKENS):
                self._prefix_keys[sequence.blocks[index]] = sequence.prefix_key(index)
        return logits
