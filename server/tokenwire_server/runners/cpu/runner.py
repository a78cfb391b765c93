"""Runs a whole step in one call to the C++ decoder."""

import weakref
from collections.abc import Sequence
from ctypes import addressof
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch
from tokenwire_server.models.adapters.low_rank import BaseLayer, Updates
from tokenwire_server.models.quantization import linear_shape
from tokenwire_server.runners.cpu import abi, build, description
from tokenwire_server.runners.cpu.adapters import PackedAdapter
from tokenwire_server.runners.cpu.packing import Packer, huge_pages


class NativeRunner:
    """Holds packed copies of the weights and no reference to the stock model."""

    def __init__(
        self,
        model: Any,
        context: int,
        threads: int,
        compiler_flags: Sequence[str],
        consume: bool = False,
        int8_head: bool = False,
    ) -> None:
        """With `consume`, the stock model is unusable afterwards."""
        description.check_supported(model)
        self._library = abi.bind(build.library_path(compiler_flags))
        self._packer = Packer(self._library)
        self._paths = description.linear_paths(model)
        modules = [model.get_submodule(path) for path in self._paths]
        self._stock = [(linear_shape(m), None if m.bias is None else m.bias.clone()) for m in modules]
        self._model = description.describe(model, context, self._packer, consume, int8_head)
        self._context = context
        self._vocabulary_rows: int = model.config.vocab_size
        self.block_bytes: int = self._library.tokenwire_block_elements(self._model) * model.dtype.itemsize
        self._logits = np.empty((0, self._model.head.outputs), np.float32)
        self._decoder = self._library.tokenwire_open(self._model, threads)
        if not self._decoder:
            raise UnsupportedError(f"it could not start {threads} threads")
        # Not at exit, when the engine's thread may be inside a step.
        weakref.finalize(self, self._library.tokenwire_close, self._decoder).atexit = False
        self.allocate(1)

    def layers(self) -> dict[str, BaseLayer]:
        layers = self._model.layers[: self._model.layer_count]
        matrices = [*(matrix for layer in layers for matrix in layer.projections), self._model.head]
        return {
            path: BaseLayer(shape, bias, partial(self._unpack, matrix, shape[0]))
            for path, (shape, bias), matrix in zip(self._paths, self._stock, matrices, strict=True)
            if shape
        }

    def prepare(self, updates: Updates) -> PackedAdapter:
        return PackedAdapter(updates, self._paths, self._library)

    def _unpack(self, matrix: abi.Matrix, outputs: int) -> torch.Tensor:
        weight = torch.empty(matrix.outputs, matrix.depth, dtype=torch.float32)
        self._library.tokenwire_unpack(matrix, weight.data_ptr())
        return weight[:outputs]

    def allocate(self, block_count: int) -> None:
        self._cache = huge_pages(block_count * self.block_bytes)
        self._block_count = block_count

    def run(self, batch: Batch) -> NDArray[np.float32]:
        self._check_bounds(batch)
        wanted = len(batch.logit_rows)
        if wanted > len(self._logits):
            self._logits = np.empty((wanted, self._model.head.outputs), np.float32)
        tables = np.array(
            [addressof(adapter.table) if adapter else 0 for adapter in batch.adapters], np.uintp
        )
        step = abi.Step(
            token_ids=batch.token_ids.ctypes.data,
            positions=batch.positions.ctypes.data,
            row_starts=batch.row_starts.ctypes.data,
            block_tables=batch.block_tables.ctypes.data,
            logit_rows=batch.logit_rows.ctypes.data,
            adapters=tables.ctypes.data,
            cache=self._cache.data_ptr(),
            logits=self._logits.ctypes.data,
            span_count=len(batch.block_tables),
            table_width=batch.block_tables.shape[1],
            logit_count=wanted,
            max_rank=max(adapter.rank if adapter else 0 for adapter in batch.adapters),
        )
        if not self._library.tokenwire_run(self._decoder, step):
            raise MemoryError(f"no memory for a step of {len(batch.token_ids)} tokens")
        return self._logits[:wanted, : self._vocabulary_rows]

    def _check_bounds(self, batch: Batch) -> None:
        """The kernels trust their indices, so a mistake here would end the process and not one request."""
        limits = (
            ("token id", batch.token_ids, self._vocabulary_rows),
            ("position", batch.positions, min(self._context, batch.block_tables.shape[1] * BLOCK_TOKENS)),
            ("block", batch.block_tables, self._block_count),
        )
        for name, values, limit in limits:
            if values.view(np.uint32).max() >= limit:  # a negative number reads as a huge one
                raise IndexError(f"a {name} is outside 0 to {limit - 1}")
