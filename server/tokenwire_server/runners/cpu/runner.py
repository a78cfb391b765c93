"""Runs a whole step in one call to the C++ decoder."""

import weakref
from collections.abc import Sequence
from ctypes import addressof
from typing import Any

import numpy as np
import torch

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, HostLogits, KVCacheSpec
from tokenwire_server.engine.image_rows import ImageRows
from tokenwire_server.models.families import describe
from tokenwire_server.models.lora.low_rank import BaseLayer, Updates
from tokenwire_server.models.spec import Attention, Convolution, Linear, ModelSpec
from tokenwire_server.models.tensors import weight_at
from tokenwire_server.models.weights.int4 import Int4Weight
from tokenwire_server.runners.cpu import abi, build
from tokenwire_server.runners.cpu.adapters import PackedAdapter
from tokenwire_server.runners.cpu.model import PackedModel
from tokenwire_server.runners.cpu.packing import huge_pages
from tokenwire_server.runners.cpu.weights import PackedWeights

# The kernels take one scale for a step of bitsandbytes' 4-bit codes, which is this deep.
_SMALLEST_BLOCK = 4


def check_supported(model: Any, quantize_experts: str = "") -> ModelSpec:
    """The model's spec, if the kernels can read its weights."""
    spec = describe(model)
    if not spec.all(Attention):
        raise UnsupportedError("it needs at least one attention layer")
    if any(convolution.taps > abi.MOST_TAPS for convolution in spec.all(Convolution)):
        raise UnsupportedError(f"it has no convolution of more than {abi.MOST_TAPS} taps")
    for linear in spec.all(Linear):
        weight = weight_at(model, linear.path)
        if weight.device.type != "cpu":
            raise UnsupportedError("the model is not on the CPU")
        four_bit = hasattr(weight, "quant_state") or (linear.experts and quantize_experts == "nf4")
        if four_bit and linear.inputs % _SMALLEST_BLOCK:
            raise UnsupportedError(f"the 4-bit blocks of {linear.path} run across its rows")
    for linears in spec.sharing_an_input():  # the kernels reorder and round an input once
        weights = [weight_at(model, linear.path) for linear in linears]
        orders = [weight.packed.order for weight in weights if isinstance(weight, Int4Weight)]
        if len({order if order is None else order.numpy().tobytes() for order in orders}) > 1:
            raise UnsupportedError(f"{linears[0].path} and a layer beside it have different act-orders")
    return spec


class NativeRunner:
    """The CPU runner. It holds packed copies of the weights and no reference to the stock model."""

    def __init__(
        self,
        model: Any,
        context: int,
        threads: int,
        compiler_flags: Sequence[str],
        consume: bool = False,
        int8_head: bool = False,
        quantize_experts: str = "",
    ) -> None:
        """With `consume`, the stock model is unusable afterwards."""
        self._spec = spec = check_supported(model, quantize_experts)
        self._library = abi.bind(build.library_path(compiler_flags))
        kinds = {linear.path: quantize_experts for linear in spec.all(Linear) if linear.experts}
        kinds[spec.head.path] = "int8" if int8_head else ""
        weights = PackedWeights(spec, model, self._library, consume, kinds)
        self._model = PackedModel(spec, model, weights, context, self._library)
        self._context = context
        block_elements = self._model.struct.block_elements
        self.cache_spec = KVCacheSpec(
            full_bytes=block_elements[abi.FULL_POOL] * model.dtype.itemsize,
            window_bytes=block_elements[abi.WINDOW_POOL] * model.dtype.itemsize,
            window=max(attention.window or 0 for attention in spec.all(Attention)),
            state_bytes=self._model.struct.state_floats * torch.float32.itemsize,
        )
        self._logits = np.empty((0, weights.matrices[self._model.struct.head].outputs), np.float32)
        self._decoder = self._library.tokenwire_open(self._model.struct, threads)
        if not self._decoder:
            raise UnsupportedError(f"it could not start {threads} threads")
        # Not at exit, when the engine's thread may be inside a step.
        weakref.finalize(self, self._library.tokenwire_close, self._decoder).atexit = False
        self.allocate(1)

    def layers(self) -> dict[str, BaseLayer]:
        return self._model.weights.layers()

    def prepare(self, updates: Updates) -> PackedAdapter:
        return PackedAdapter(updates, self._model.weights, self._library)

    def allocate(self, block_count: int, state_count: int = 2, window_count: int = 0) -> None:
        self._block_count, self._state_count = block_count, state_count
        self._window_count = window_count or block_count
        self._cache = huge_pages(max(1, block_count * self.cache_spec.full_bytes))
        self._windows = huge_pages(max(1, self._window_count * self.cache_spec.window_bytes))
        self._states = huge_pages(max(1, state_count * self.cache_spec.state_bytes))

    def run(self, batch: Batch) -> HostLogits:
        self._check_bounds(batch)
        for rope in self._model.ropes.values():
            rope.fill_through(int(batch.rope_positions.view(np.uint32).max()))
        token_ids = batch.token_ids
        for placeholder, token_id in self._spec.token_aliases.items():
            token_ids = np.where(batch.token_ids == placeholder, np.int32(token_id), token_ids)
        wanted = len(batch.logit_rows)
        if wanted > len(self._logits):
            self._logits = np.empty((wanted, self._logits.shape[1]), np.float32)
        tables = np.array(
            [addressof(adapter.table) if adapter else 0 for adapter in batch.adapters], np.uintp
        )
        step = abi.Step(
            token_ids=token_ids.ctypes.data,
            positions=batch.positions.ctypes.data,
            rope_positions=batch.rope_positions.ctypes.data,
            row_starts=batch.row_starts.ctypes.data,
            block_tables=(batch.block_tables.ctypes.data, batch.window_tables.ctypes.data),
            state_slots=batch.state_slots.ctypes.data,
            logit_rows=batch.logit_rows.ctypes.data,
            adapters=tables.ctypes.data,
            caches=(self._cache.data_ptr(), self._windows.data_ptr()),
            states=self._states.data_ptr(),
            logits=self._logits.ctypes.data,
            span_count=len(batch.block_tables),
            table_width=batch.block_tables.shape[1],
            logit_count=wanted,
            max_rank=max(adapter.rank if adapter else 0 for adapter in batch.adapters),
        )
        if batch.images:
            step.images = self._image_rows(batch.images)
        if not self._library.tokenwire_run(self._decoder, step):
            raise MemoryError(f"no memory for a step of {len(batch.token_ids)} tokens")
        return HostLogits(self._logits[:wanted, : self._spec.head.outputs], batch.draws)

    def _image_rows(self, images: ImageRows) -> abi.ImageRows:
        count, depth, width = images.features.shape
        if (count, width) != (len(images.rows), self._spec.embedding.width):
            raise IndexError("an image's features do not fit its rows")
        for rope in self._model.ropes.values():
            rope.fill_through(int(images.rope_axes.view(np.uint32).max()))
        arrays = (images.rows, images.features, images.rope_axes, images.ahead)
        return abi.ImageRows(
            *(array.ctypes.data for array in arrays), count, depth, images.rope_sections or (0, 0)
        )

    def _check_bounds(self, batch: Batch) -> None:
        """The kernels trust their indices, so a mistake here would end the process and not one request."""
        limits = [
            ("token id", batch.token_ids, self._spec.vocabulary_rows),
            ("position", batch.positions, min(self._context, batch.block_tables.shape[1] * BLOCK_TOKENS)),
            ("block", batch.block_tables, self._block_count),
        ]
        if self.cache_spec.window_bytes:
            limits.append(("window block", batch.window_tables, self._window_count))
        if self.cache_spec.state_bytes:
            limits.append(("state slot", batch.state_slots, self._state_count))
        for name, values, limit in limits:
            if values.view(np.uint32).max() >= limit:  # a negative number reads as a huge one
                raise IndexError(f"a {name} is outside 0 to {limit - 1}")
