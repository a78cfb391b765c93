"""The start-up comparison: a runner serves a model only if it gives the stock model's logits."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import cycle, islice, takewhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, Runner, Span, blocks_for
from tokenwire_server.models import gpu, int4, rope
from tokenwire_server.models.quantization import dense_weight, is_quantized, saved_kind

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
    # The native runner rounds the inputs of int4 layers to 8 bits.
    coarse |= widen and saved_kind(model.config) == int4.KIND and model.dtype != torch.float32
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


class Comparison:
    """Two sequences, each with its expected logits and adapter in the runner's form. The first is longer."""

    def __init__(self, first: tuple[Expected, Any], second: tuple[Expected, Any]) -> None:
        self._expected, self.adapters = (first[0], second[0]), (first[1], second[1])
        self._length = len(first[0].tokens)

    def check(self, runner: Runner) -> None:
        """Compare the runner's logits with transformers'. This reallocates its KV cache."""
        runner.allocate(2 * blocks_for(self._length), 4)
        self._feed(runner, self._length, self._length)

    def check_decoding(self, runner: Runner, block_count: int, batch_sizes: Sequence[int]) -> None:
        """Compare a decode step of each size, of one sequence and of both, on the runner's present cache."""
        if not (length := min(self._length, block_count // 2 * BLOCK_TOKENS)):
            raise UnsupportedError("the KV cache is too small to check it")
        self._feed(runner, length, length - 1)  # so the last token shows a step that stores nothing
        for size in batch_sizes:
            for sequences in ([0], [1, 0]):
                # Most rows are computed again, so that no more blocks are needed.
                positions = np.linspace(length - 1, 0, size, dtype=int).tolist()
                self._step(runner, length, [(s, p, p + 1) for s, p in zip(cycle(sequences), positions)])

    def _feed(self, runner: Runner, length: int, count: int) -> None:
        """Compare a prefill, a chunk after a prefix, and a decode step beside a chunk."""
        other = min(count, len(self._expected[1].tokens))
        stops = ([0, count * 2 // 3, count - 1, count], [0, 0, other // 4, other])
        for step in range(3):
            spans = [(sequence, *stops[sequence][step : step + 2]) for sequence in (0, 1)]
            if spans := [(sequence, start, end) for sequence, start, end in spans if end > start]:
                self._step(runner, length, spans, step)

    def _step(self, runner: Runner, length: int, parts: Sequence[tuple[int, ...]], step: int = 0) -> None:
        """Compare one step. Each part is a sequence's index, a start and an end."""
        blocks = range(2 * blocks_for(length))
        tables = blocks[::-2], blocks[::2]
        spans, rows = [], []
        for index, start, end in parts:
            text = self._expected[index]
            known = len([*takewhile(text.logits.__contains__, reversed(range(start, end)))])
            tokens = text.tokens[start:end]
            slots = (2 * index + step % 2, 2 * index + (step + 1) % 2)
            # Sliding layers take the other sequence's numbers, which shows a runner that mixes the pools up.
            own, other, adapter = tables[index], tables[1 - index], self.adapters[index]
            spans.append(Span(tokens, start, own, known, adapter, text.rope_offset, slots, other))
            rows += [text.logits[position] for position in range(end - known, end)]
        logits = runner.run(Batch.of(spans)).fetch()
        if not rows:
            return
        expected = np.stack(rows)
        # A shift of a whole row changes no probability, and is most of a real model's rounding error.
        distances = (_sampled_columns(logits) - expected).std(axis=1)
        spreads = np.maximum(expected.std(axis=1), _LEAST_SPREAD)
        error = float(np.quantile(distances / spreads, self._expected[0].quantile))
        tolerance = self._expected[0].tolerance
        log.debug("the logits differ from the stock model's by %.3g of their spread", error)
        if not error <= tolerance:  # NaN fails too
            raise UnsupportedError(
                f"its logits differ from the stock model's by {error:.3g} of their spread, "
                f"and {tolerance} is allowed"
            )
