"""Runs a whole step in one call to the C++ decoder."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.backends.batching.batch import BLOCK_TOKENS, Batch
from tokenwire_server.backends.batching.runners.native import abi, build, description
from tokenwire_server.backends.batching.runners.native.packing import Packer, huge_pages
from tokenwire_server.errors import UnsupportedError


class NativeRunner:
    """Holds packed copies of the weights and no reference to the stock model."""

    def __init__(self, model: Any, context: int, threads: int, compiler_flags: Sequence[str]) -> None:
        description.check_supported(model)
        self._library = abi.bind(build.library_path(compiler_flags))
        self._packer = Packer(self._library.tokenwire_lanes())
        self._model = description.describe(model, context, self._packer)
        self._context = context
        self._vocabulary_rows: int = model.lm_head.out_features
        self.block_bytes: int = self._library.tokenwire_block_elements(self._model) * model.dtype.itemsize
        self._logits = np.empty((0, self._model.head.outputs), np.float32)
        self._decoder = self._library.tokenwire_open(self._model, threads)
        if not self._decoder:
            raise UnsupportedError(f"it could not start {threads} threads")
        # Not at exit, when the engine's thread may be inside a step.
        weakref.finalize(self, self._library.tokenwire_close, self._decoder).atexit = False
        self.allocate(1)

    def allocate(self, block_count: int) -> None:
        self._cache = huge_pages(block_count * self.block_bytes)
        self._block_count = block_count

    def run(self, batch: Batch) -> NDArray[np.float32]:
        self._check_bounds(batch)
        wanted = len(batch.logit_rows)
        if wanted > len(self._logits):
            self._logits = np.empty((wanted, self._model.head.outputs), np.float32)
        step = abi.Step(
            token_ids=batch.token_ids.ctypes.data,
            positions=batch.positions.ctypes.data,
            row_starts=batch.row_starts.ctypes.data,
            block_tables=batch.block_tables.ctypes.data,
            logit_rows=batch.logit_rows.ctypes.data,
            cache=self._cache.data_ptr(),
            logits=self._logits.ctypes.data,
            span_count=len(batch.block_tables),
            table_width=batch.block_tables.shape[1],
            logit_count=wanted,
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
