"""Decoding steps as CUDA graphs, which spare the launch of each kernel from Python.

A graph repeats its launches on the same memory. So a batch is padded to a captured size and copied into
buffers that stay, and the logits come back in one that stays too.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_server.engine.batch import Batch, Span, blocks_for
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.kernels.pages import Pages
from tokenwire_server.runners.torch.kernels.step import KernelStep, Tables

# Beyond this, a step takes longer on the device than its launches take in Python.
_LARGEST = 256
# A step with an adapter of higher rank, loaded after the capture, goes without a graph.
_LEAST_RANK_ROOM = 256


def padded_sizes(max_running: int) -> list[int]:
    """Few, since each costs a capture. A small step is bound by reading the weights, so padding is cheap."""
    largest = min(max_running, _LARGEST)
    return [*(size for size in (1, 2, 4, 8, 16, 24, *range(32, largest, 16)) if size < largest), largest]


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[Tensor, Tensor, KernelStep], Tensor],
        new_step: Callable[[Batch], KernelStep],
        device: torch.device,
        max_running: int,
        context_tokens: int,
        adapters: Collection[PlacedAdapter | None],
        slides: bool,
    ) -> None:
        """`adapters` change every layer that any later one may, and hold None if a step may have none."""
        self.sizes = padded_sizes(max_running)
        self._new_step = new_step
        self._device = device
        most = self.sizes[-1]
        zeros = partial(torch.zeros, device=device)
        self._token_ids, self._positions = (zeros(most, dtype=torch.long) for _ in range(2))
        self._lengths = zeros(most, dtype=torch.int32)
        self._block_tables = zeros(most, blocks_for(context_tokens), dtype=torch.int32)
        self._window_tables = torch.zeros_like(self._block_tables) if slides else self._block_tables
        self._adapter_tiles = zeros(most, 3, dtype=torch.long)
        self._row_numbers = torch.arange(most, dtype=torch.int32, device=device)
        self._adapted_paths = {path for adapter in filter(None, adapters) for path in adapter.updates}
        self._most_rank = max([_LEAST_RANK_ROOM, *(adapter.rank for adapter in filter(None, adapters))])

        def logits_of(size: int, adapted: bool) -> Tensor:
            return forward(self._token_ids[:size], self._positions[:size], self._static_step(size, adapted))

        def work(size: int, adapted: bool) -> None:
            self._logits[:size].copy_(logits_of(size, adapted))

        # Every row is padding here, so the cache stays as it is.
        self._logits = zeros(most, logits_of(1, False).shape[1], dtype=torch.float32)
        recorder = gpu.GraphRecorder(device)
        self._replays = {
            (size, adapted): recorder.record(partial(work, size, adapted))
            for size in reversed(self.sizes)  # the smaller ones then fit in the memory of the largest
            for adapted in {adapter is not None for adapter in adapters}
        }

    def run(self, batch: Batch) -> Tensor | None:
        """None if no graph fits the batch."""
        count = len(batch.token_ids)
        if not len(batch.adapters) == len(batch.logit_rows) == count <= self.sizes[-1]:
            return None
        size, adapted = self.sizes[bisect_left(self.sizes, count)], any(batch.adapters)
        if (size, adapted) not in self._replays:
            return None
        if adapted:
            step = self._new_step(batch)
            if step.most_rank > self._most_rank or not self._adapted_paths.issuperset(step.adapted_paths):
                return None
            self._fill(self._adapter_tiles, step.adapter_tiles(False, self._device), size)
        self._fill(self._token_ids, batch.token_ids, size)
        self._fill(self._positions, batch.rope_positions, size)
        self._fill(self._lengths, batch.positions + 1, size)
        self._fill(self._block_tables[:, : batch.block_tables.shape[1]], batch.block_tables, count)
        if self._window_tables is not self._block_tables:
            self._fill(self._window_tables[:, : batch.window_tables.shape[1]], batch.window_tables, count)
        with gpu.selected(self._device):
            self._replays[size, adapted]()
        return self._logits[:count]

    def _fill(self, buffer: Tensor, values: NDArray[Any], size: int) -> None:
        """Zeros are padding: a row of no length, and a tile of no rows."""
        padded = np.zeros((size, *values.shape[1:]), values.dtype)
        padded[: len(values)] = values
        buffer[:size].copy_(gpu.upload(padded, self._device))

    def _static_step(self, size: int, adapted: bool) -> KernelStep:
        spans: Sequence[Span] = [Span([0], 0, [0], 1)] * size
        step = self._new_step(Batch.of(spans))
        rows, tiles = self._row_numbers[:size], self._adapter_tiles[:size]
        pages, window_pages = (
            Pages(self._lengths[:size], rows, tables) for tables in (self._block_tables, self._window_tables)
        )
        step.tables[self._device] = Tables(
            pages, window_pages, rows, adapter_tiles={False: tiles, True: tiles}
        )
        if adapted:
            step.adapted_paths, step.most_rank = self._adapted_paths, self._most_rank
        return step
