"""The start-up comparison: a runner serves a model only if it gives the stock model's logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, Runner, Span, blocks_for
from tokenwire_server.models.quantization import dense_weight, is_quantized, saved_kind

_TEXT = (
    "The ferry left the harbour at seven, carrying mail, two bicycles, a crate of lemons "
    "and a very tired dog that slept until the island came into view."
)
SHORT_TEXT_TOKENS = 22  # crosses a block's edge
LONG_TEXT_TOKENS = 300  # crosses the edges of the GPU kernels' tiles and splits
_MOST_COLUMNS = 8192  # of the logits; an even sample of them takes less memory
# The worst row's error as a fraction of that row's spread. A wrong mask or a skipped layer gives about 1.
_TOLERANCES = {torch.float32: 0.002, torch.float16: 0.05, torch.bfloat16: 0.25}
_WIDENED_ROWS = 2048


class _Float32Arithmetic(TorchFunctionMode):
    """Runs a dense decoder's 16-bit weights in float32, widening a slice at a time to spare memory."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear:
            inputs, weight, *bias = args
            output = torch.cat([func(inputs, rows.float()) for rows in weight.split(_WIDENED_ROWS)], dim=-1)
            return output + bias[0] if bias and bias[0] is not None else output
        output = func(*args, **(kwargs or {}))
        return output.float() if func is functional.embedding else output


@contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """As the native runner computes. bitsandbytes would round, or quantize, the activations too."""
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
    """A text, and what the stock model makes of it."""

    tokens: list[int]
    logits: NDArray[np.float32]
    tolerance: float


def _sampled_columns(logits: Any) -> Any:
    return logits[:, :: -(-logits.shape[1] // _MOST_COLUMNS)]


def expect(model: Any, tokenizer: Any, length: int, widen: bool = False, int8_head: bool = False) -> Expected:
    """Call it while the model is still stock, with the adapter applied if there is one."""
    tokens = list(islice(cycle(tokenizer.encode(_TEXT)), length))
    # bitsandbytes' 8-bit layers choose their outliers by the whole batch, and so vary with it.
    coarse = int8_head or (not widen and saved_kind(model.config) == "int8")
    with torch.inference_mode(), _in_float32(model) if widen else nullcontext():
        output = model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False)
    logits = _sampled_columns(output.logits[0]).float().cpu().numpy().copy()
    return Expected(tokens, logits, _TOLERANCES[torch.bfloat16 if coarse else model.dtype])


class Comparison:
    """Two sequences, each with what is expected of it and its adapter in the runner's form."""

    def __init__(self, first: tuple[Expected, Any], second: tuple[Expected, Any]) -> None:
        self._expected, self.adapters = (first[0], second[0]), (first[1], second[1])
        self._length = len(first[0].tokens)

    def check(self, runner: Runner) -> None:
        """It replaces the runner's cache."""
        runner.allocate(2 * blocks_for(self._length))
        self._feed(runner, self._length, self._length)

    def check_decoding(self, runner: Runner, block_count: int, batch_sizes: Sequence[int]) -> None:
        """On the cache that the runner has, a decoding step of each size, of one sequence and of both."""
        if not (length := min(self._length, block_count // 2 * BLOCK_TOKENS)):
            raise UnsupportedError("the KV cache is too small to check it")
        self._feed(runner, length, length - 1)  # so the last token shows a step that stores nothing
        for size in batch_sizes:
            for sequences in ([0], [1, 0]):
                # Most rows are computed again, so that no more blocks are needed.
                positions = np.linspace(length - 1, 0, size, dtype=int).tolist()
                self._step(runner, length, [(s, p, p + 1) for s, p in zip(cycle(sequences), positions)])

    def _feed(self, runner: Runner, length: int, count: int) -> None:
        """At different paces: a prefill, a chunk after a prefix, and a decoding step beside a chunk."""
        stops = ([0, count * 2 // 3, count - 1, count], [0, 0, count // 4, count])
        for step in range(3):
            spans = [(sequence, *stops[sequence][step : step + 2]) for sequence in (0, 1)]
            if spans := [(sequence, start, end) for sequence, start, end in spans if end > start]:
                self._step(runner, length, spans)

    def _step(self, runner: Runner, length: int, spans: Sequence[tuple[int, ...]]) -> None:
        """A span is a sequence, a start and an end."""
        blocks = range(2 * blocks_for(length))
        tables = blocks[::-2], blocks[::2]
        batch = Batch.of(
            [Span(self._expected[s].tokens[a:b], a, tables[s], b - a, self.adapters[s]) for s, a, b in spans]
        )
        expected = np.concatenate([self._expected[s].logits[a:b] for s, a, b in spans])
        # A shift of a whole row changes no probability, and is most of a real model's rounding error.
        distances = (_sampled_columns(runner.run(batch).fetch()) - expected).std(axis=1)
        error, tolerance = float((distances / expected.std(axis=1)).max()), self._expected[0].tolerance
        if not error <= tolerance:  # NaN fails too
            raise UnsupportedError(
                f"its logits differ from the stock model's by {error:.3g} of their spread, "
                f"and {tolerance} is allowed"
            )
