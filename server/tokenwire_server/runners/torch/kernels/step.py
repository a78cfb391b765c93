"""One engine step on the Triton kernels: builds the index tables that they read, and launches them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import Batch
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.adapters import PlacedAdapter, adapted_paths, lora_segments
from tokenwire_server.runners.torch.attention import Layer, Scoring
from tokenwire_server.runners.torch.kernels import attention, pages, recurrence, rope
from tokenwire_server.runners.torch.kernels.linear import lora
from tokenwire_server.runners.torch.kernels.pages import Pages
from tokenwire_server.runners.torch.kernels.rope import Rotation
from tokenwire_server.runners.torch.plain import PlainStep


@dataclass
class Tables:
    """A step's index tables on one device. Tiles are built when a layer first needs them."""

    pages: Pages
    window_pages: Pages  # for sliding layers
    decoding_rows: Tensor
    prefill_tiles: dict[int, Tensor] = field(default_factory=dict)  # by the rows in a tile
    adapter_tiles: dict[bool, Tensor] = field(default_factory=dict)  # by whether the layer is the LM head
    state_spans: Tensor | None = None

    def pages_for(self, scoring: Scoring) -> Pages:
        return self.window_pages if scoring.window else self.pages


class KernelStep:
    def __init__(self, batch: Batch, layer_numbers: dict[str, int]) -> None:
        """`layer_numbers` gives a stable index to every linear layer that an adapter may change."""
        self.batch = batch
        self._layer_numbers = layer_numbers
        self._counts = np.diff(batch.row_starts)
        adapters = set(filter(None, batch.adapters))
        self.adapted_paths: Collection[str] = adapted_paths(batch)
        self.most_rank = max((adapter.rank for adapter in adapters), default=0)
        # The attention kernels are causal, and the tokens of a Gemma 3 image all see each other.
        self._plain = PlainStep(batch) if batch.images and batch.images.ahead.any() else None
        self.tables: dict[torch.device, Tables] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, cache: Layer, scoring: Scoring) -> Tensor:
        _check_supported(query, key, value)
        pages.write(key, value, *cache, self.tables_on(query.device).pages_for(scoring))
        return self._attend_to_cache(query.contiguous(), cache, scoring)

    def rotate_and_attend(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Layer, scoring: Scoring, rotation: Rotation
    ) -> Tensor:
        """`attend`, for queries and keys that still lack their norm and rope."""
        places = self.tables_on(query.device).pages_for(scoring)
        query = rope.rotate_and_write(query, key, value, *cache, places, rotation)
        return self._attend_to_cache(query, cache, scoring)

    def _attend_to_cache(self, query: Tensor, cache: Layer, scoring: Scoring) -> Tensor:
        if self._plain:
            return self._plain.attend_to_cache(query, cache, scoring)
        tables = self.tables_on(query.device)
        output, places = query.new_empty(*query.shape[:2], cache[1].shape[2]), tables.pages_for(scoring)
        if len(tables.decoding_rows):
            attention.decode(query, output, tables.decoding_rows, *cache, places, scoring)
        if len(tables.decoding_rows) < len(query):
            if (size := attention.rows_in_a_tile(query, cache[0])) not in tables.prefill_tiles:
                tables.prefill_tiles[size] = gpu.upload(
                    np.array(self.prefill_tiles(size), np.int32), query.device
                )
            attention.prefill(query, output, tables.prefill_tiles[size], *cache, places, scoring)
        return output

    def state_spans(self, device: torch.device) -> Tensor:
        """The recurrence kernels' `span_table`."""
        if (tables := self.tables_on(device)).state_spans is None:
            tables.state_spans = gpu.upload(recurrence.span_table(self.batch), device)
        return tables.state_spans

    def adapt(
        self, path: str, is_head: bool, inputs: Tensor, output: Tensor, experts: Tensor | None = None
    ) -> None:
        known = self.tables_on(output.device).adapter_tiles
        if is_head not in known:
            known[is_head] = gpu.upload(self.adapter_tiles(is_head, output.device), output.device)
        if len(tiles := known[is_head]):
            x = inputs.to(output.device).reshape(-1, inputs.shape[-1]).contiguous()
            tokens = len(x) if experts is None else experts.shape[1]
            if tokens != len(self.batch.logit_rows if is_head else self.batch.token_ids):
                raise UnsupportedError(f"{path} does not take one row for each token")
            lora.apply(x, output.view(len(x), -1), tiles, self._layer_numbers[path], self.most_rank, experts)

    def adapter_tiles(self, is_head: bool, device: torch.device) -> NDArray[np.int64]:
        tiles = [
            (*tile, self._directory(adapter, device).data_ptr())
            for rows, adapter in lora_segments(self.batch, is_head)
            for tile in tiles_between(rows.start, rows.stop, lora.TILE_ROWS)
        ]
        return np.array(tiles, np.int64).reshape(-1, 3)

    def _directory(self, adapter: PlacedAdapter, device: torch.device) -> Tensor:
        if device not in adapter.directories:
            entries = lora.directory([adapter.updates.get(path) for path in self._layer_numbers])
            adapter.directories[device] = gpu.upload(entries, device)
        return adapter.directories[device]

    def owners(self) -> NDArray[np.int32]:
        """Each row's span."""
        return np.repeat(np.arange(len(self._counts), dtype=np.int32), self._counts)

    def decoding_rows(self) -> NDArray[np.int32]:
        return self.batch.row_starts[np.flatnonzero(self._counts == 1)]

    def prefill_tiles(self, size: int) -> list[tuple[int, int]]:
        starts, spans = self.batch.row_starts.tolist(), np.flatnonzero(self._counts > 1)
        return [tile for span in spans for tile in tiles_between(starts[span], starts[span + 1], size)]

    def tables_on(self, device: torch.device) -> Tables:
        if device not in self.tables:
            batch = self.batch
            arrays: list[Any] = [batch.positions + 1, self.owners(), batch.block_tables]
            full = window_pages = Pages(*(gpu.upload(values, device) for values in arrays))
            if batch.window_tables is not batch.block_tables:
                window_pages = replace(full, tables=gpu.upload(batch.window_tables, device))
            self.tables[device] = Tables(full, window_pages, gpu.upload(self.decoding_rows(), device))
        return self.tables[device]


def tiles_between(first: int, end: int, size: int) -> Sequence[tuple[int, int]]:
    return [(start, min(start + size, end)) for start in range(first, end, size)]


def _check_supported(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not query.dtype == key.dtype == value.dtype:
        raise UnsupportedError("the model's queries, keys and values differ in type")
    if max(key.shape[2], value.shape[2]) > attention.LARGEST_HEAD:
        raise UnsupportedError(f"the model's heads are wider than {attention.LARGEST_HEAD}")
