"""Measures each linear layer's inputs on a text, which tells --quantize int4 whose errors matter most."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from tokenwire_server.engine.batch import Batch, Span, blocks_for
from tokenwire_server.models.lora.low_rank import by_expert
from tokenwire_server.models.spec import Attention, KeysAndValues, Linear, ModelSpec
from tokenwire_server.models.weights import Weight, Weights, dense, moved
from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.models.weights.mxfp4 import Mxfp4
from tokenwire_server.runners.torch import onednn
from tokenwire_server.runners.torch.cache import PagedCache
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.decoder import Decoder
from tokenwire_server.runners.torch.decoder.linear import Projection
from tokenwire_server.runners.torch.decoder.loader import Loader, StackProduct
from tokenwire_server.runners.torch.operations import Residual, Routing

_TASK_OUTPUTS = 256  # of a product. The split is fixed, so that no sum's order depends on the threads.
# Each input also counts this many tokens of the median size, as an expert may have seen very few.
_PRIOR_TOKENS = 16


@torch.inference_mode()
def measure_importance(spec: ModelSpec, weights: Weights, texts: Sequence[list[int]]) -> dict[str, Tensor]:
    """As in Calibration. It is one step in float32, which holds one layer's weights at a time."""
    device = min(weights.devices, key=str)
    weights = weights.converted(partial(moved, device=device), set(weights.entries.values()))
    blocks = blocks_for(max(map(len, texts)))
    spans = [
        Span(text, 0, range(n * blocks, (n + 1) * blocks), 0, state_slots=(2 * n, 2 * n + 1))
        for n, text in enumerate(texts)
    ]
    batch, cache = Batch.of(spans), PagedCache(len(spans) * blocks, 2 * len(spans), len(spans) * blocks)
    shares_keys = len(spec.all(KeysAndValues)) < len(spec.all(Attention))

    class Forgetting(ForwardContext):
        """No step follows, so a layer's cache is dropped after it."""

        def add_and_norm(self, residual: Residual, hidden: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
            cache.states.clear()
            if not shares_keys:
                cache.layers.clear()
            return residual(hidden, branch)

    token_ids = [spec.token_aliases.get(token_id, token_id) for token_id in batch.token_ids.tolist()]
    spec, rows = replace(spec, head=None, token_aliases={}), torch.arange(len(token_ids), device=device)
    with _single_threaded_pool() as pool:
        loader = _MeasuringLoader(spec, weights, token_ids, device, pool)
        positions = torch.tensor(batch.positions, dtype=torch.long, device=device)
        Decoder(spec, weights, loader=loader).forward(rows, positions, Forgetting(batch), cache, rows[:1])
    return loader.importance


@contextmanager
def _single_threaded_pool() -> Iterator[ThreadPoolExecutor]:
    """As many workers as torch had threads. Meanwhile torch has one, since its sums depend on how many."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            yield pool
    finally:
        torch.set_num_threads(threads)


@dataclass
class _Product:
    """A linear layer that reads its weight at each call."""

    device: torch.device
    read: Callable[[], Weight]
    apply: Callable[[Tensor, Weight], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return self.apply(x, self.read())

    def matrix(self) -> Weight:
        return self.read()


class _MeasuringLoader(Loader):
    """Gives a decoder layers that note their inputs. Its embedding tables have a row for each position."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        token_ids: list[int],
        device: torch.device,
        pool: ThreadPoolExecutor,
    ) -> None:
        super().__init__(spec, weights, use_kernels=False)
        self._token_ids, self._device, self._pool = token_ids, device, pool
        self.importance: dict[str, Tensor] = {}

    def table(self, path: str) -> Tensor:
        return self.weights.floats(path)[self._token_ids].float()

    def projection(self, *parts: Linear, is_head: bool = False, widen: bool = False) -> Projection:
        products = []
        for path in dict.fromkeys(part.path for part in parts):
            apply = partial(self._linear, path, self.weights.bias(path))
            product = _Product(self._device, self.weights.entry(path).read, apply)
            products.append((product, {path: slice(None)}))
        return Projection(parts, products)

    def stack(self, spec: Linear) -> StackProduct:
        read, self.devices[spec.path] = self.weights.entry(spec.path).read, self._device

        def product(x: Tensor, routing: Routing, context: ForwardContext) -> Tensor:
            stack, importance = read(), torch.ones(spec.experts, spec.inputs, dtype=torch.bfloat16)
            assert isinstance(stack, Tensor | Fp8 | Mxfp4)
            self.importance[spec.path] = importance

            def of_expert(expert: int, rows: Tensor) -> Tensor:
                importance[expert], weight = _importance(rows), dense(stack[expert], torch.float32)
                return self._product_of(rows, weight.T if spec.transposed else weight)

            return by_expert(of_expert, x, routing.experts)

        return product

    def _linear(self, path: str, bias: Tensor | None, x: Tensor, weight: Weight) -> Tensor:
        self.importance[path] = _importance(x)
        y = self._product_of(x, weight if isinstance(weight, Tensor) else dense(weight))
        return y if bias is None else y + bias

    def _product_of(self, x: Tensor, weight: Tensor) -> Tensor:
        x = x.contiguous()
        if not x.is_cpu:
            return linear(x, weight.float())
        multiply = onednn.product if onednn.is_mkl_slow() and onednn.can_pack(x) else linear
        parts = self._pool.map(
            lambda rows: multiply(x, rows.float().contiguous()), weight.split(_TASK_OUTPUTS)
        )
        return torch.cat(list(parts), dim=1)


def _importance(rows: Tensor) -> Tensor:
    squares = rows.square().sum(0).cpu()
    importance = (squares + squares.median() * _PRIOR_TOKENS / len(rows)).bfloat16()
    return importance if importance.isfinite().all() else torch.ones_like(importance)
