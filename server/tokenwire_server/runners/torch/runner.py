"""The torch runner: transformers' own model class on our paged KV cache, a step's tokens in one row."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, HostLogits, KVCacheSpec, Span, StepLogits
from tokenwire_server.hf.lora.experts import avoid_copying_experts
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.models import gpu, placement
from tokenwire_server.models.lora.low_rank import BaseLayer, Updates
from tokenwire_server.runners.torch.adapters import AdapterRoom, PlacedAdapter
from tokenwire_server.runners.torch.attention import IMPLEMENTATION, Layer, PagedCache, Pass, Step
from tokenwire_server.runners.torch.images import features_applied
from tokenwire_server.runners.torch.long_rope import choose_frequencies_by_row, freeze_frequencies
from tokenwire_server.runners.torch.mixers import batch_mixers, recurrent_mixers
from tokenwire_server.runners.torch.norms import fuse_norms
from tokenwire_server.runners.torch.plain import PlainStep
from tokenwire_server.runners.torch.sampling import DeviceSampler
from tokenwire_server.runners.torch.states import StateStep

if TYPE_CHECKING:
    from tokenwire_server.runners.torch.graph_inputs import Bucket
    from tokenwire_server.runners.torch.graphs import StepGraphs
    from tokenwire_server.runners.torch.patches.patch import Patch


_SPARE_TOKENS = 4096  # a step goes over its budget rather than end inside an image


def check_supported(model: Any) -> None:
    # Hybrids say that they are not compatible on account of the mixers, which we replace.
    if not recurrent_mixers(model) and not model.is_backend_compatible():
        raise UnsupportedError(f"{type(model).__name__} has attention that cannot be replaced")


def _block_bytes(layer: Layer) -> int:
    return sum(tensor[:BLOCK_TOKENS].nbytes for tensor in layer)


class TorchRunner:
    """A Runner for any device. It switches the model to paged attention for good, at first in plain torch."""

    def __init__(self, model: Any, hooks: AdapterHooks) -> None:
        check_supported(model)
        model.set_attn_implementation(IMPLEMENTATION)
        batch_mixers(model)
        fuse_norms(model)
        avoid_copying_experts(model)
        choose_frequencies_by_row(model)
        freeze_frequencies(model)
        self._model = model
        self._hooks = hooks
        # Granite 4 Micro has no recurrent layers, and its class makes their mask all the same.
        self._is_hybrid = bool(recurrent_mixers(model)) or model.config.model_type == "granitemoehybrid"
        self._device: torch.device = model.device
        self.devices = placement.devices_of(model)
        self._new_step: Callable[[Batch], Any] = PlainStep
        self.adapter_room = AdapterRoom()
        self.graphs: StepGraphs | None = None
        self.sampler = DeviceSampler(self._device)
        self.allocate(1)

    @property
    def cache_spec(self) -> KVCacheSpec:
        block_bytes, state_bytes = self.block_bytes_by_device().total(), self.state_bytes_by_device().total()
        if len(self.devices) > 1:  # each card has its own mix of layers, and no one split would suit them all
            return KVCacheSpec(block_bytes, state_bytes=state_bytes)
        windows = self._cache.windows
        window_bytes = sum(map(_block_bytes, compress(self._cache.layers, windows)))
        window = max(filter(None, windows), default=0)
        return KVCacheSpec(block_bytes - window_bytes, window_bytes, window, state_bytes)

    def block_bytes_by_device(self) -> Counter[torch.device]:
        sizes = Counter[torch.device]()
        for layer in self._cache.layers:
            sizes[layer[0].device] += _block_bytes(layer)
        return sizes

    def state_bytes_by_device(self) -> Counter[torch.device]:
        sizes = Counter[torch.device]()
        for slots in self._cache.states:
            sizes[slots.device] += slots[0].nbytes
        return sizes

    def layers(self) -> dict[str, BaseLayer]:
        return self._hooks.layers()

    def prepare(self, updates: Updates) -> PlacedAdapter:
        return self.adapter_room.place(updates, self._hooks.prepare)

    def use_plain_torch(self) -> None:
        self._new_step, self.graphs, self.sampler = PlainStep, None, DeviceSampler(self._device)

    @torch.inference_mode()
    def use_kernels(self, context_tokens: int) -> None:
        """Switch to the Triton kernels, after a self-test up to that context on the model's own shapes."""
        from tokenwire_server.runners.torch.kernels.self_test import ShapeRecorder, self_test
        from tokenwire_server.runners.torch.kernels.step import KernelStep

        if not all(map(gpu.is_ampere_or_newer, self.devices)):
            raise UnsupportedError("the card is older than Ampere")
        numbers = {path: number for number, path in enumerate(self.layers())}
        step = ShapeRecorder(Batch.of([Span([0], 0, [0], 1)]), numbers)
        zero = torch.zeros(1, dtype=torch.long, device=self._device)
        self._forward(zero, zero, step, zero)
        self._self_test = partial(self_test, step.shapes, context_tokens)
        self._self_test()
        self._new_step = partial(KernelStep, layer_numbers=numbers)

    @torch.inference_mode()
    def use_sampling_kernels(self, vocabulary_size: int) -> None:
        """Draw tokens with the kernels, after a self-test. Graphs captured afterwards include them."""
        from tokenwire_server.runners.torch.kernels import sampling

        logits = self._logits(Batch.of([Span([0], 0, [0], 1)]))
        sampling.self_test(logits.shape[1], vocabulary_size, logits.device)
        self.sampler.kernel, self.sampler.vocabulary_size = sampling.draw, vocabulary_size

    def patches(self) -> "list[Patch]":
        """The further kernels that the model can take, once it uses those for attention."""
        from tokenwire_server.runners.torch.patches.catalog import patches_for

        return patches_for(self._model, self._hooks, self._self_test)

    @torch.inference_mode()
    def new_graphs(
        self, largest: "Bucket", context_tokens: int, adapters: Collection[PlacedAdapter | None]
    ) -> "StepGraphs":
        """A set of CUDA graphs with none captured yet. They need the kernels, and go with the cache."""
        from tokenwire_server.runners.torch.graphs import StepGraphs

        if len(self.devices) > 1:
            raise UnsupportedError("the model is spread over several devices")
        self.sampler.is_captured = False
        self.sampler.reserve(largest.tokens + _SPARE_TOKENS, self._device)
        self.sampler.is_captured = True
        return StepGraphs(
            self._forward, self._new_step, self._cache, self.sampler, largest, context_tokens, adapters
        )

    @torch.inference_mode()
    def allocate(self, block_count: int, state_count: int = 2, window_count: int = 0) -> None:
        self.graphs, self._cache = None, PagedCache(block_count, state_count, window_count or block_count)
        self._logits(Batch.of([Span([0], 0, [0], 1)]))  # a forward pass creates the layers' tensors

    @torch.inference_mode()
    def run(self, batch: Batch) -> StepLogits:
        if self.graphs and not batch.images and (logits := self.graphs.run(batch)) is not None:
            return self.sampler.logits_of(logits, batch.draws, is_drawn=True)
        logits = self._logits(batch)
        if not gpu.is_gpu(self._device):
            return HostLogits(logits.cpu().numpy(), batch.draws)
        return self.sampler.logits_of(logits, batch.draws, is_drawn=False)

    def _logits(self, batch: Batch) -> Tensor:
        images, ropes = batch.images, batch.rope_positions
        if images and images.rope_sections:
            ropes = np.vstack([ropes, images.rope_axes])
        token_ids, positions = (
            gpu.upload(values.astype(np.int64), self._device) for values in (batch.token_ids, ropes)
        )
        if batch.token_ids.min() < 0:
            token_ids = self.sampler.fill_placeholders(token_ids)
        rows = batch.logit_rows.astype(np.int64) if len(batch.logit_rows) else np.zeros(1, np.int64)
        # accelerate would move a tensor to the first GPU, and the head may be on another.
        kept = rows.tolist() if len(self.devices) > 1 else gpu.upload(rows, self._device)
        with features_applied(self._model, images):
            logits = self._forward(token_ids, positions, self._new_step(batch), kept)
        return logits[: len(batch.logit_rows)].float()

    def _forward(self, token_ids: Tensor, positions: Tensor, step: Step, kept_rows: Any) -> Tensor:
        """`kept_rows` lists those with logits. Given a count instead, Gemma 4 E4B would slice our mask."""
        # Without a mask, transformers waits for the device to learn whether sequences are packed. A hybrid
        # waits to learn whether a mask has padding, unless it is not two-dimensional.
        mask = torch.ones_like(token_ids, dtype=torch.bool)[None]
        with self._hooks.applied(step.adapt, step.adapted_paths):
            output = self._model(
                input_ids=token_ids[None],
                position_ids=positions.unsqueeze(-2),  # a multimodal rope has its axes first
                attention_mask=mask[None] if self._is_hybrid else mask,
                use_cache=False,
                logits_to_keep=kept_rows,
                tokenwire=Pass(step, self._cache, StateStep(step.batch)),
            )
        logits: Tensor = output.logits[0]
        return logits
