"""The start-up comparison: a runner serves a model only if it gives transformers' logits."""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice, takewhile
from math import isnan
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import Batch, Runner, Span, StepLogits, blocks_for

log = logging.getLogger(__name__)

_TEXT = (
    "The ferry left the harbour at seven, carrying mail, two bicycles, a crate of lemons "
    "and a very tired dog that slept until the island came into view."
)
# Crosses an attention segment of the native runner, the GPU kernels' tiles and splits, and a small window.
_LONG_TOKENS = 300
_SHORT_TOKENS = 22  # crosses a block's edge
# The LM head is costly, so only the text's start and these last rows are compared with transformers.
_LAST_ROWS = 48
_MOST_COLUMNS = 8192  # of the logits; an even sample of them takes less memory
_LEAST_SPREAD = 1e-6  # a token whose embedding is zero, as padding often is, can give a row of zeros
_UNSTABLE_QUANTILE = 0.75  # of the rows' errors, which the tolerance then applies to
_ENOUGH_ROWS = 16  # for a quantile of their errors to mean something
STATE_SLOTS = 4  # two for each sequence


def compared_text(tokenizer: Any, context: int) -> tuple[list[int], list[int]]:
    """The text's tokens, and the positions whose logits are compared."""
    length = min(_LONG_TOKENS, context)
    positions = [p for p in range(length) if p < _SHORT_TOKENS or p >= length - _LAST_ROWS]
    return list(islice(cycle(tokenizer.encode(_TEXT)), length)), positions


@dataclass(frozen=True)
class Expected:
    """A text, and the logits that a runner should give for it."""

    tokens: list[int]
    logits: dict[int, NDArray[np.float32]]  # by position
    tolerance: float
    rope_offset: int
    # In some models rounding can move a few rows far: a router's near-tie picks another expert, and a gated
    # delta head norms a result that may be near zero.
    is_unstable: bool = False
    encoder_length: int = 0  # how many of the tokens go to an encoder

    def shortened(self) -> "Expected":
        """The text's start, as a cheap second sequence."""
        return replace(self, tokens=self.tokens[:_SHORT_TOKENS])


def by_position(positions: Iterable[int], rows: NDArray[np.float32]) -> dict[int, NDArray[np.float32]]:
    return dict(zip(positions, _sampled_columns(rows).copy(), strict=True))


def _sampled_columns(logits: Any) -> Any:
    return logits[:, :: -(-logits.shape[1] // _MOST_COLUMNS)]


class Part(NamedTuple):
    """Consecutive tokens of one of the two sequences, as a step's span."""

    sequence: int
    start: int
    end: int
    most_logits: int = _LONG_TOKENS


class RowError(NamedTuple):
    group: Hashable  # rows that took the same way through the runner, and are judged together
    row: tuple[int, int]  # its sequence and position
    error: float  # as a fraction of the row's spread


class Comparison:
    """Two sequences, each with its expected logits and adapter in the runner's form. The first is longer."""

    def __init__(
        self, first: tuple[Expected, Any], second: tuple[Expected, Any], reference: str = "transformers'"
    ) -> None:
        self._reference = reference
        self._expected, self.adapters = (first[0], second[0]), (first[1], second[1])
        self.length = len(first[0].tokens)
        self._attempts = 0
        self._tables: list[list[int]] = []  # each sequence's blocks

    def check(self, runner: Runner) -> None:
        """Compare the runner's logits with transformers'. This reallocates its KV cache."""
        runner.allocate(2 * blocks_for(self.length), STATE_SLOTS)
        self.judge(partial(self._feed, runner), self.length)

    def on_own_logits(self, runner: Runner) -> "Comparison":
        """A comparison with what this runner gives now, at every position. This reallocates its KV cache."""
        runner.allocate(blocks := blocks_for(self.length), STATE_SLOTS)
        pairs = []
        for text, adapter in zip(self._expected, self.adapters, strict=True):
            span = Span(text.tokens, 0, range(blocks), len(text.tokens), adapter, text.rope_offset)
            logits = by_position(range(len(text.tokens)), runner.run(Batch.of([span])).fetch())
            pairs.append((replace(text, logits=logits), adapter))
        return Comparison(pairs[0], pairs[1], "those without a graph")

    def judge(self, errors_at: Callable[[int], Iterable[RowError]], length: int) -> None:
        """Raise unless each group passes. `errors_at` runs steps on the texts' first so many tokens.

        In an unstable model a lone row may be far off by chance, while a wrong runner is wrong at every
        position. So a group of few rows that fails is given more, from ever shorter texts.
        """
        tolerance, quantile = (
            self._expected[0].tolerance,
            _UNSTABLE_QUANTILE if self._expected[0].is_unstable else 1,
        )
        groups: dict[Hashable, dict[tuple[int, int], float]] = {}
        failing: dict[Hashable, float] = {}
        for shorter in range(length, min(length - 1, max(length - _ENOUGH_ROWS, _ENOUGH_ROWS // 2)), -1):
            self._move_blocks(blocks_for(length))
            for group, row, error in errors_at(shorter):
                if shorter == length or group in failing:
                    rows = groups.setdefault(group, {})
                    rows[row] = np.maximum(rows.get(row, 0), error)
            scores = {group: _score([*rows.values()], quantile) for group, rows in groups.items()}
            log.debug(
                "the logits differ from %s by %.3g of their spread", self._reference, max(scores.values())
            )
            if not (failing := {group: score for group, score in scores.items() if not score <= tolerance}):
                return
            if quantile == 1 or any(len(groups[g]) >= _ENOUGH_ROWS or isnan(s) for g, s in failing.items()):
                break
        raise UnsupportedError(
            f"its logits differ from {self._reference} by {np.max([*failing.values()]):.3g} of their spread, "
            f"and {tolerance} is allowed"
        )

    def store_prefix(self, runner: Runner, count: int) -> None:
        """Put both sequences' first tokens into the cache, and their states where turn 1 reads them."""
        runner.run(self._batch([Part(sequence, 0, count, most_logits=0) for sequence in (0, 1)], 0))

    def step(
        self, run: Callable[[Batch], StepLogits], parts: Sequence[Part], turn: int, name: Hashable
    ) -> Iterator[RowError]:
        """Run one step. A sequence reads the state that the turn before wrote."""
        batch = self._batch(parts, turn)
        logits = _sampled_columns(run(batch).fetch())
        owners = batch.row_starts.searchsorted(batch.logit_rows, side="right") - 1
        for actual, owner, position in zip(logits, owners, batch.positions[batch.logit_rows], strict=True):
            sequence, start, end, _ = parts[owner]
            expected = self._expected[sequence].logits[position]
            # A shift of a whole row changes no probability, and is most of a real model's rounding error.
            error = (actual - expected).std() / max(expected.std(), _LEAST_SPREAD)
            yield RowError((name, end - start == 1), (sequence, position), float(error))

    def _move_blocks(self, count: int) -> None:
        """Lay the texts out anew, or what an earlier attempt stored would hide a step that stores nothing."""
        self._attempts += 1
        self._tables = [[2 * ((self._attempts - n) % count) + odd for n in range(count)] for odd in (1, 0)]

    def _feed(self, runner: Runner, count: int) -> Iterator[RowError]:
        """A prefill, a chunk after a prefix, and a decode step beside a chunk."""
        other = min(count, len(self._expected[1].tokens))
        stops = ([0, count * 2 // 3, count - 1, count], [0, 0, other // 4, other])
        for turn in range(3):
            parts = [Part(sequence, *stops[sequence][turn : turn + 2]) for sequence in (0, 1)]
            if parts := [part for part in parts if part.end > part.start]:
                yield from self.step(runner.run, parts, turn, turn)

    def _batch(self, parts: Sequence[Part], turn: int) -> Batch:
        spans = []
        for index, start, end, most_logits in parts:
            text = self._expected[index]
            known = len([*takewhile(text.logits.__contains__, reversed(range(start, end)))])
            slots = (2 * index + turn % 2, 2 * index + (turn + 1) % 2)
            # Sliding layers take the other sequence's numbers, which shows a runner that mixes the pools up.
            own, other, adapter = self._tables[index], self._tables[1 - index], self.adapters[index]
            tokens = text.tokens[start:end]
            span = Span(tokens, start, own, min(known, most_logits), adapter, text.rope_offset, slots, other)
            spans.append(replace(span, encoder_length=text.encoder_length))
        return Batch.of(spans)


def _score(errors: Sequence[float], quantile: float) -> float:
    """The error that the tolerance applies to. Of a few unstable rows, most must be within it."""
    if quantile < 1 and len(errors) < _ENOUGH_ROWS:
        return float(np.quantile(errors, 0.5, method="higher"))
    return float(np.quantile(errors, quantile))
