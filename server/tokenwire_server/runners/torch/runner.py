"""The torch runner: owns a decoder's KV cache, and runs each step as a CUDA graph or launch by launch."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, HostLogits, KVCacheSpec, Span, StepLogits
from tokenwire_server.models import gpu
from tokenwire_server.models.lora.low_rank import BaseLayer, Updates
from tokenwire_server.runners.torch.adapters import AdapterRoom, PlacedAdapter
from tokenwire_server.runners.torch.cache import KVLayer, PagedCache
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.parallel.followers import ALONE, Followers
from tokenwire_server.runners.torch.sampling import DeviceSampler

if TYPE_CHECKING:
    from tokenwire_server.runners.torch.graph_inputs import Bucket
    from tokenwire_server.runners.torch.graphs import StepGraphs
    from tokenwire_server.runners.torch.kernels.context import KernelContext

_SPARE_TOKENS = 4096  # a step goes over its budget rather than end inside an image


class TorchModel(Protocol):
    """Our Decoder, or for a family without a spec, transformers' class on our attention."""

    device: torch.device  # where token ids go
    devices: frozenset[torch.device]

    def layers(self) -> dict[str, BaseLayer]: ...

    def place(self, updates: Updates) -> Updates:
        """Move each update to its layer's device."""

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        context: ForwardContext,
        cache: PagedCache,
        kept_rows: Tensor,
    ) -> Tensor:
        """Store a step's keys, values and states, and give the logits of `kept_rows`."""


def _block_bytes(layer: KVLayer) -> int:
    return sum(tensor[:BLOCK_TOKENS].nbytes for tensor in layer)


class TorchRunner:
    """A Runner for any device. It computes in plain torch until `use_kernels`."""

    def __init__(self, model: TorchModel, followers: Followers = ALONE) -> None:
        self.followers = followers
        self._model, self._device, self.devices = model, model.device, model.devices
        self._new_context: Callable[[Batch], ForwardContext] = ForwardContext
        self.adapter_room = AdapterRoom()
        self.graphs: StepGraphs | None = None
        self.sampler = DeviceSampler(self._device)
        self.allocate(1)

    @property
    def model(self) -> TorchModel:
        return self._model

    @property
    def cache_spec(self) -> KVCacheSpec:
        """Over all ranks, which each hold as much."""
        ranks, sizes = 1 + self.followers.count, (self.block_bytes_by_device(), self.state_bytes_by_device())
        block_bytes, state_bytes = (ranks * each.total() for each in sizes)
        if len(self.devices) > 1:  # each card has its own mix of layers, and no one split would suit them all
            return KVCacheSpec(block_bytes, state_bytes=state_bytes)
        windows = self._cache.windows
        window_bytes = ranks * sum(
            _block_bytes(layer) for n, layer in self._cache.layers.items() if windows[n]
        )
        window = max(filter(None, windows.values()), default=0)
        return KVCacheSpec(block_bytes - window_bytes, window_bytes, window, state_bytes)

    def block_bytes_by_device(self) -> Counter[torch.device]:
        sizes = Counter[torch.device]()
        for layer in self._cache.layers.values():
            sizes[layer[0].device] += _block_bytes(layer)
        return sizes

    def state_bytes_by_device(self) -> Counter[torch.device]:
        sizes = Counter[torch.device]()
        for slots in self._cache.states.values():
            sizes[slots.device] += slots[0].nbytes
        return sizes

    def layers(self) -> dict[str, BaseLayer]:
        return self._model.layers()

    def prepare(self, updates: Updates) -> PlacedAdapter:
        adapter = self.adapter_room.place(updates, self._model.place)
        self.followers.place(adapter, updates)
        return adapter

    @torch.inference_mode()
    def use_kernels(self, context_tokens: int, vocabulary_size: int | None) -> None:
        """Switch to the Triton kernels, after a self-test on the model's own shapes up to that context.

        `vocabulary_size` is how many of the logits are tokens to draw from; None if nothing is drawn.
        """
        from tokenwire_server.runners.torch.kernels import sampling
        from tokenwire_server.runners.torch.kernels.context import KernelContext
        from tokenwire_server.runners.torch.kernels.self_test import SelfTest

        numbers = {path: number for number, path in enumerate(self.layers())}
        test = SelfTest(numbers, context_tokens)
        rows = torch.arange(len(test.batch.token_ids), device=self._device)
        with self.followers.repeating("use_kernels", context_tokens):
            logits = self._forward(torch.zeros_like(rows), rows, test, rows)
        self._new_context = partial(KernelContext, layer_numbers=numbers)
        if vocabulary_size:
            sampling.self_test(logits.shape[1], vocabulary_size, logits.device)
            self.sampler.kernel, self.sampler.vocabulary_size = sampling.draw, vocabulary_size

    @torch.inference_mode()
    def new_graphs(
        self, largest: "Bucket", context_tokens: int, adapters: Collection[PlacedAdapter | None]
    ) -> "StepGraphs":
        """A set of CUDA graphs with none captured yet. It needs `use_kernels`; `allocate` drops it."""
        from tokenwire_server.runners.torch.graphs import StepGraphs

        if len(self.devices) > 1:
            raise UnsupportedError("the model is spread over several devices")
        self.sampler.is_captured = False
        self.sampler.reserve(largest.tokens + _SPARE_TOKENS, self._device)
        self.sampler.is_captured = True
        new_context = cast("Callable[[Batch], KernelContext]", self._new_context)
        parts = self._forward, new_context, self._cache, self.sampler, self.followers
        with self.followers.repeating("new_graphs", largest, context_tokens, adapters):
            return StepGraphs(*parts, largest, context_tokens, adapters)

    @torch.inference_mode()
    def allocate(self, block_count: int, state_count: int = 2, window_count: int = 0) -> None:
        self.graphs, self._cache = None, PagedCache(block_count, state_count, window_count or block_count)
        with self.followers.repeating("allocate", block_count, state_count, window_count):
            self.forward(Batch.of([Span([0], 0, [0], 1)]))  # which creates the layers' tensors

    @torch.inference_mode()
    def run(self, batch: Batch) -> StepLogits:
        if self.graphs and not batch.images and (logits := self.graphs.run(batch)) is not None:
            return self.sampler.logits_of(logits, batch.draws, is_drawn=True)
        logits = self.forward(batch)
        if not gpu.is_gpu(self._device):
            return HostLogits(logits.cpu().numpy(), batch.draws)
        return self.sampler.logits_of(logits, batch.draws, is_drawn=False)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor:
        """A step's logits, launch by launch."""
        images, ropes = batch.images, batch.rope_positions
        if images and len(images.pair_axes):
            ropes = np.vstack([ropes, images.rope_axes])
        token_ids, positions = (
            gpu.upload(values.astype(np.int64), self._device) for values in (batch.token_ids, ropes)
        )
        if batch.token_ids.min() < 0:
            token_ids = self.sampler.fill_placeholders(token_ids)
        rows = batch.logit_rows.astype(np.int64) if len(batch.logit_rows) else np.zeros(1, np.int64)
        context, kept_rows = self._new_context(batch), gpu.upload(rows, self._device)
        with self.followers.repeating("forward", batch):
            logits = self._forward(token_ids, positions, context, kept_rows)
        return logits[: len(batch.logit_rows)].float()

    def _forward(
        self, token_ids: Tensor, positions: Tensor, context: ForwardContext, kept_rows: Tensor
    ) -> Tensor:
        return self._model.forward(token_ids, positions, context, self._cache, kept_rows)
