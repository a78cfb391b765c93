"""Runs a whole step in one call to the C++ decoder."""

import copy
import weakref
from collections.abc import Mapping, Sequence, Set
from ctypes import addressof
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, HostLogits, KVCacheSpec
from tokenwire_server.engine.image_rows import ImageRows
from tokenwire_server.models.lora.low_rank import BaseLayer, Updates, base_layers
from tokenwire_server.models.spec import Attention, Convolution, Linear, ModelSpec
from tokenwire_server.models.weights import Weights, int4
from tokenwire_server.models.weights.calibration import NO_CALIBRATION, Calibration
from tokenwire_server.runners.cpu import abi, build
from tokenwire_server.runners.cpu.adapters import PackedAdapter
from tokenwire_server.runners.cpu.model import PackedModel
from tokenwire_server.runners.cpu.packing import huge_pages
from tokenwire_server.runners.cpu.weights import PackedWeights


def check_supported(spec: ModelSpec, devices: Set[torch.device]) -> None:
    if devices != {torch.device("cpu")}:
        raise UnsupportedError("the model is not on the CPU")
    if not spec.all(Attention):
        raise UnsupportedError("it needs at least one attention layer")
    if any(convolution.taps > abi.MOST_TAPS for convolution in spec.all(Convolution)):
        raise UnsupportedError(f"it has no convolution of more than {abi.MOST_TAPS} taps")


class NativeRunner:
    """The CPU runner. It holds packed copies of the weights."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        context: int,
        threads: int,
        compiler_flags: Sequence[str],
        int8_head: bool = False,
        quantize: str = "",
        calibration: Calibration = NO_CALIBRATION,
    ) -> None:
        """`quantize` is the flag's format, which the experts get here. Other layers come quantized."""
        check_supported(spec, weights.devices)
        self._context, self._threads = context, threads
        self._library = abi.bind(build.library_path(compiler_flags))
        kinds = {linear.path: quantize for linear in spec.all(Linear) if linear.experts}
        if spec.head and int8_head:
            # Under int4, tied embeddings are read from the 8-bit head, and no 16-bit table is kept.
            is_tied = weights.entry(spec.head.path) is weights.entry(spec.embedding.path)
            kinds[spec.embedding.path if is_tied and quantize == int4.KIND else spec.head.path] = "int8"
        packed = PackedWeights(spec, weights, self._library, kinds, calibration=calibration)
        self.weight_bytes = packed.total_bytes  # of the linear layers and the embeddings
        self._layers = base_layers(spec, weights, packed.dense_at)
        self._open(spec, weights, packed)

    def with_spec(self, spec: ModelSpec, weights: Weights) -> "NativeRunner":
        """A runner for some of the layers, on the same packed weights. It takes the same adapters."""
        runner = copy.copy(self)
        runner._open(spec, weights, self._model.weights)
        return runner

    def with_own_layers(self, spec: ModelSpec, weights: Weights, kinds: Mapping[str, str]) -> "NativeRunner":
        """A runner for other layers between this one's embedding and LM head, which are not copied."""
        runner = copy.copy(self)
        runner._open(spec, weights, PackedWeights(spec, weights, self._library, kinds, self._model.weights))
        return runner

    def _open(self, spec: ModelSpec, weights: Weights, packed: PackedWeights) -> None:
        self._spec, threads = spec, self._threads
        self._model = PackedModel(spec, weights, packed, self._context, self._library)
        block_elements = self._model.struct.block_elements
        self.cache_spec = KVCacheSpec(
            full_bytes=block_elements[abi.FULL_POOL] * weights.dtype.itemsize,
            window_bytes=block_elements[abi.WINDOW_POOL] * weights.dtype.itemsize,
            window=max((attention.window or 0 for attention in spec.all(Attention)), default=0),
            state_bytes=self._model.struct.state_floats * torch.float32.itemsize,
        )
        padded_outputs = packed.matrices[self._model.struct.head].outputs if spec.head else spec.outputs
        self._logits = np.empty((0, padded_outputs), np.float32)
        self._decoder = self._library.tokenwire_open(self._model.struct, threads)
        if not self._decoder:
            raise UnsupportedError(f"it could not start {threads} threads")
        # The decoder is not closed at exit, when the engine's thread may be inside a step.
        weakref.finalize(self, self._library.tokenwire_close, self._decoder).atexit = False
        self.allocate(1)

    def layers(self) -> dict[str, BaseLayer]:
        return self._layers

    def prepare(self, updates: Updates) -> PackedAdapter:
        return PackedAdapter(updates, self._model.weights, self._library)

    def allocate(self, block_count: int, state_count: int = 2, window_count: int = 0) -> None:
        self._block_count, self._state_count = block_count, state_count
        self._window_count = window_count or block_count
        self._cache = huge_pages(max(1, block_count * self.cache_spec.full_bytes))
        self._windows = huge_pages(max(1, self._window_count * self.cache_spec.window_bytes))
        self._states = huge_pages(max(1, state_count * self.cache_spec.state_bytes))
        # A multi-token head sets this: each token's last hidden state, by its slot in the KV cache.
        self.hidden_states: NDArray[np.floating[Any]] | None = None

    def copy_block(self, source: tuple[int, int], target: tuple[int, int]) -> None:
        """Each is a full-attention block and a sliding-window one."""
        sizes = self.cache_spec.full_bytes, self.cache_spec.window_bytes
        for cache, size, start, to in zip((self._cache, self._windows), sizes, source, target, strict=True):
            memory = cache.numpy()  # torch would wake its own threads
            memory[to * size : (to + 1) * size] = memory[start * size : (start + 1) * size]
        if self.hidden_states is not None:
            by_block = self.hidden_states.reshape(self._block_count, -1)
            by_block[target[0]] = by_block[source[0]]

    def run(self, batch: Batch) -> HostLogits:
        if self.hidden_states is None:
            return self.forward(batch)
        hidden = np.empty((len(batch.token_ids), self._spec.embedding.width), np.float32)
        logits = self.forward(batch, hidden)
        with np.errstate(over="ignore"):  # too large a state for float16 spoils only a draft
            self.hidden_states[batch.slots()] = hidden
        return logits

    def forward(self, batch: Batch, hidden: NDArray[np.float32] | None = None) -> HostLogits:
        """`hidden` gets last hidden states. It has a row for each token, or for each row of logits."""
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
        if hidden is not None:
            step.hidden_states, step.hidden_count = hidden.ctypes.data, len(hidden)
        if batch.images:
            step.images = self._image_rows(batch.images)
        if not self._library.tokenwire_run(self._decoder, step):
            raise MemoryError(f"no memory for a step of {len(batch.token_ids)} tokens")
        return HostLogits(self._logits[:wanted, : self._spec.outputs], batch.draws)

    def _image_rows(self, images: ImageRows) -> abi.ImageRows:
        count, depth, width = images.features.shape
        if (count, width) != (len(images.rows), self._spec.embedding.width):
            raise IndexError("an image's features do not fit its rows")
        for rope in self._model.ropes.values():
            rope.fill_through(int(images.rope_axes.view(np.uint32).max()))
        arrays = (images.rows, images.features, images.rope_axes, images.pair_axes, images.ahead)
        return abi.ImageRows(*(array.ctypes.data for array in arrays), count, depth, len(images.pair_axes))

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
