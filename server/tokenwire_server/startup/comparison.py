"""The start-up comparison: a runner serves a model only if it gives the stock model's logits."""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice, takewhile
from math import isnan
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import Batch, Runner, Span, StepLogits, blocks_for
from tokenwire_server.hf.quantized.bnb_layers import dense_weight, is_quantized, saved_kind
from tokenwire_server.models import gpu, rope
from tokenwire_server.models.weights import int4

log = logging.getLogger(__name__)

_TEXT = (
    "The ferry left the harbour at seven, carrying mail, two bicycles, a crate of lemons "
    "and a very tired dog that slept until the island came into view."
)
# Crosses an attention segment of the native runner, the GPU kernels' tiles and splits, and a small window.
_LONG_TOKENS = 300
_SHORT_TOKENS = 22  # crosses a block's edge
# The head is costly on a CPU, so only the text's start and its end are compared there.
_LAST_ROWS_ON_CPU = 48
_MOST_COLUMNS = 8192  # of the logits; an even sample of them takes less memory
# The worst row's error as a fraction of that row's spread. A wrong mask or a skipped layer gives about 1.
_TOLERANCES = {torch.float32: 0.002, torch.float16: 0.05, torch.bfloat16: 0.25}
_LEAST_SPREAD = 1e-6  # a token whose embedding is zero, as padding often is, can give a row of zeros
_WIDENED_ROWS = 2048
_ENOUGH_ROWS = 16  # for a quantile of their errors to mean something
STATE_SLOTS = 4  # two for each sequence


class _Float32Arithmetic(TorchFunctionMode):
    """Runs a dense decoder's 16-bit weights in float32, widening a slice at a time to spare memory."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear:
            inputs, weight, *bias = args
            output = torch.cat(
                [func(inputs.float(), rows.float()) for rows in weight.split(_WIDENED_ROWS)], dim=-1
            )
            return output + bias[0] if bias and bias[0] is not None else output
        output = func(*args, **(kwargs or {}))
        return output.float() if func is functional.embedding else output


@contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """Run the stock model in float32, as the native runner does. bitsandbytes would round activations."""
    quantized = list(filter(is_quantized, model.modules()))
    for module in quantized:
        module.forward = lambda x, layer=module: functional.linear(x, dense_weight(layer), layer.bias)
    try:
        with _Float32Arithmetic():
            yield
    finally:
        for module in quantized:
            del module.forward


@dataclass(frozen=True)
class Expected:
    """A text, and the stock model's logits for it."""

    tokens: list[int]
    logits: dict[int, NDArray[np.float32]]  # by position
    tolerance: float
    rope_offset: int
    quantile: float = 1  # of the rows' errors, which the tolerance applies to

    def shortened(self) -> "Expected":
        """The text's start, as a cheap second sequence."""
        return replace(self, tokens=self.tokens[:_SHORT_TOKENS])


def _sampled_columns(logits: Any) -> Any:
    return logits[:, :: -(-logits.shape[1] // _MOST_COLUMNS)]


def expect(
    model: Any, tokenizer: Any, context: int, widen: bool = False, int8_head: bool = False
) -> Expected:
    """Run the stock model on the text. Call it before a runner changes it, with any adapter applied."""
    length = min(_LONG_TOKENS, context)
    tokens = list(islice(cycle(tokenizer.encode(_TEXT)), length))
    last_rows = length if gpu.is_gpu(model.device) else _LAST_ROWS_ON_CPU
    positions = [p for p in range(length) if p < _SHORT_TOKENS or p >= length - last_rows]
    # bitsandbytes' 8-bit layers choose their outliers by the whole batch, and so vary with it.
    coarse = int8_head or (not widen and saved_kind(model.config) == "int8")
    # The native runner rounds the inputs of int4 layers to 8 bits, and on some CPUs those of int8 ones.
    coarse |= widen and saved_kind(model.config) in ("int8", int4.KIND) and model.dtype != torch.float32
    input_ids = torch.tensor([tokens], device=model.device)
    kept = 0 if len(positions) == length else torch.tensor(positions)  # 0 keeps all
    with torch.inference_mode(), _in_float32(model) if widen else nullcontext():
        output = model(input_ids=input_ids, use_cache=False, logits_to_keep=kept)
    rows = _sampled_columns(output.logits[0]).float().cpu().numpy().copy()
    switch = rope.recompute_after(model.config)
    return Expected(
        tokens=tokens,
        logits=dict(zip(positions, rows, strict=True)),
        tolerance=_TOLERANCES[torch.bfloat16 if coarse else model.dtype],
        rope_offset=switch if switch and length > switch else 0,
    )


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

    def __init__(self, first: tuple[Expected, Any], second: tuple[Expected, Any]) -> None:
        self._expected, self.adapters = (first[0], second[0]), (first[1], second[1])
        self.length = len(first[0].tokens)
        self._attempts = 0
        self._tables: list[list[int]] = []  # each sequence's blocks

    def check(self, runner: Runner) -> None:
        """Compare the runner's logits with transformers'. This reallocates its KV cache."""
        runner.allocate(2 * blocks_for(self.length), STATE_SLOTS)
        self.judge(partial(self._feed, runner), self.length)

    def judge(self, errors_at: Callable[[int], Iterable[RowError]], length: int) -> None:
        """Raise unless each group passes. `errors_at` runs steps on the texts' first so many tokens.

        In an unstable model a lone row may be far off by chance, while a wrong runner is wrong at every
        position. So a group of few rows that fails is given more, from ever shorter texts.
        """
        tolerance, quantile = self._expected[0].tolerance, self._expected[0].quantile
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
                "the logits differ from the stock model's by %.3g of their spread", max(scores.values())
            )
            if not (failing := {group: score for group, score in scores.items() if not score <= tolerance}):
                return
            if quantile == 1 or any(len(groups[g]) >= _ENOUGH_ROWS or isnan(s) for g, s in failing.items()):
                break
        raise UnsupportedError(
            f"its logits differ from the stock model's by {np.max([*failing.values()]):.3g} of their spread, "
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
            spans.append(
                Span(tokens, start, own, min(known, most_logits), adapter, text.rope_offset, slots, other)
            )
        return Batch.of(spans)


def _score(errors: Sequence[float], quantile: float) -> float:
    """The error that the tolerance applies to. Of a few unstable rows, most must be within it."""
    if quantile < 1 and len(errors) < _ENOUGH_ROWS:
        return float(np.quantile(errors, 0.5, method="higher"))
    return float(np.quantile(errors, quantile))
