"""The start-up comparison: a runner serves a model only if it gives the stock model's logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tokenwire_server.backends.batching.batch import Batch, Runner, Span
from tokenwire_server.errors import UnsupportedError
from tokenwire_server.model.quantization import dense_weight, is_quantized, saved_kind

_TEXT = (
    "The ferry left the harbour at seven, carrying mail, two bicycles, a crate of lemons "
    "and a very tired dog that slept until the island came into view."
)
_TOKENS = 22  # crosses a block's edge
# The worst row's error as a share of that row's spread. A wrong mask or a skipped layer gives about 1.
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


class Comparison:
    """Build it while the model is still stock, with the served adapter applied if there is one."""

    def __init__(
        self, model: Any, tokenizer: Any, context: int, widen: bool = False, int8_head: bool = False
    ) -> None:
        self._tokens: list[int] = tokenizer.encode(_TEXT)[: min(_TOKENS, context)]
        # bitsandbytes' 8-bit layers choose their outliers by the whole batch, and so vary with it.
        coarse = int8_head or (not widen and saved_kind(model.config) == "int8")
        self._tolerance = _TOLERANCES[torch.bfloat16 if coarse else model.dtype]
        with torch.inference_mode(), _in_float32(model) if widen else nullcontext():
            output = model(input_ids=torch.tensor([self._tokens], device=model.device), use_cache=False)
        self._expected: NDArray[np.float32] = output.logits[0].float().cpu().numpy()

    def check(self, runner: Runner, adapter: Any) -> None:
        """Feed the text to two sequences at different paces, as a prefill, a chunk and a decode step."""
        length = len(self._tokens)
        tables = ([3, 0], [1, 2])
        stops = ([0, length * 2 // 3, length - 1, length], [0, 0, length // 4, length // 2])
        runner.allocate(4)
        for step in range(3):
            spans = [
                Span(self._tokens[start:end], start, table, end - start, adapter)
                for table, (start, end) in zip(tables, (s[step : step + 2] for s in stops), strict=True)
                if end > start
            ]
            if spans:
                batch = Batch.of(spans)
                self._check_rows(runner.run(batch), self._expected[batch.positions])

    def _check_rows(self, actual: NDArray[np.float32], expected: NDArray[np.float32]) -> None:
        error = float((np.sqrt(np.square(actual - expected).mean(axis=1)) / expected.std(axis=1)).max())
        if not error <= self._tolerance:  # NaN fails too
            raise UnsupportedError(
                f"its logits differ from the stock model's by {error:.3g} of their spread, "
                f"and {self._tolerance} is allowed"
            )
