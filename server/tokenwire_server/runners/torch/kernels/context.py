"""The forward context on the Triton kernels: builds the index tables that they read, and launches them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import Batch
from tokenwire_server.models import gpu
from tokenwire_server.models.spec import Activation, ClampedSwiglu
from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.runners.torch.adapters import PlacedAdapter, lora_segments
from tokenwire_server.runners.torch.cache import KVLayer
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.kernels import attention, pages, recurrence, rope
from tokenwire_server.runners.torch.kernels.activation import activate
from tokenwire_server.runners.torch.kernels.linear import lora
from tokenwire_server.runners.torch.kernels.linear.experts import grouped_linear
from tokenwire_server.runners.torch.kernels.pages import Pages
from tokenwire_server.runners.torch.kernels.residual import add_and_norm
from tokenwire_server.runners.torch.operations import Residual, RmsNorm, Rotation, Routing, Scoring


@dataclass
class Tables:
    """A step's index tables on one device. Tiles are built when a layer first needs them."""

    pages: Pages
    window_pages: Pages  # for sliding layers
    decoding_rows: Tensor
    prefill_tiles: dict[int, Tensor] = field(default_factory=dict)  # by the rows in a tile
    adapter_tiles: dict[bool, Tensor] = field(default_factory=dict)  # by whether the layer is the LM head
    state_spans: Tensor | None = None

    def pages_for(self, window: int | None) -> Pages:
        return self.window_pages if window else self.pages


class KernelContext(ForwardContext):
    def __init__(self, batch: Batch, layer_numbers: dict[str, int]) -> None:
        """`layer_numbers` gives a stable index to every linear layer that an adapter may change."""
        super().__init__(batch)
        self._layer_numbers = layer_numbers
        self._counts = np.diff(batch.row_starts)
        # Whether every row attends as a decode row. A prefill's tile has one program for a whole context.
        self.decodes_all = bool(batch.draws and batch.draws.guesses)
        self.most_rank = max((adapter.rank for adapter in set(filter(None, batch.adapters))), default=0)
        self.tables: dict[torch.device, Tables] = {}

    def store(self, key: Tensor, value: Tensor, cache: KVLayer, window: int | None) -> None:
        pages.write(key, value, *cache, self.tables_on(key.device).pages_for(window))

    def rotate_and_store(
        self, query: Tensor, new: KVLayer | None, cache: KVLayer, window: int | None, rotation: Rotation
    ) -> Tensor:
        return rope.rotate_and_store(
            query, new, cache, self.tables_on(query.device).pages_for(window), rotation
        )

    def attend(self, query: Tensor, cache: KVLayer, scoring: Scoring) -> Tensor:
        # The kernels are causal, and the tokens of a Gemma image all see each other.
        if self.batch.images and self.batch.images.ahead_in(scoring.window).any():
            return super().attend(query, cache, scoring)
        _check_supported(query := query.contiguous(), *cache)
        tables = self.tables_on(query.device)
        output, places = (
            query.new_empty(*query.shape[:2], cache[1].shape[2]),
            tables.pages_for(scoring.window),
        )
        if len(tables.decoding_rows):
            attention.decode(query, output, tables.decoding_rows, *cache, places, scoring)
        if len(tables.decoding_rows) < len(query):
            if (size := attention.rows_in_a_tile(query, cache[0])) not in tables.prefill_tiles:
                tables.prefill_tiles[size] = gpu.upload(
                    np.array(self.prefill_tiles(size), np.int32), query.device
                )
            attention.prefill(query, output, tables.prefill_tiles[size], *cache, places, scoring)
        return output

    def adapt(
        self,
        outputs: Mapping[str, Tensor],
        inputs: Tensor,
        is_head: bool = False,
        experts: Tensor | None = None,
    ) -> None:
        device = next(iter(outputs.values())).device
        known = self.tables_on(device).adapter_tiles
        if is_head not in known:
            known[is_head] = gpu.upload(self.adapter_tiles(is_head, device), device)
        if not len(tiles := known[is_head]):
            return
        x = inputs.to(device).reshape(-1, inputs.shape[-1]).contiguous()
        tokens = len(x) if experts is None else experts.shape[1]
        if tokens != len(self.batch.logit_rows if is_head else self.batch.token_ids):
            raise UnsupportedError(f"{min(outputs)} does not take one row for each token")
        numbered = [(self._layer_numbers[path], y.view(len(x), -1)) for path, y in outputs.items()]
        for first in range(0, len(numbered), lora.MOST_LAYERS):
            lora.apply(x, dict(numbered[first : first + lora.MOST_LAYERS]), tiles, self.most_rank, experts)

    def norm(self, norm: RmsNorm | None, x: Tensor) -> Tensor:
        if not norm or norm.over_ranks:
            return super().norm(norm, x)
        return add_and_norm(Residual(None, 1, 1, norm), x, None)[1]

    def add_and_norm(self, residual: Residual, hidden: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        return add_and_norm(residual, hidden, branch)

    def activate(self, activation: Activation | ClampedSwiglu, gate: Tensor, up: Tensor | None) -> Tensor:
        return activate(activation, gate, up)

    def grouped_linear(self, x: Tensor, stack: Tensor | Fp8, routing: Routing) -> Tensor:
        return grouped_linear(x, stack, routing)

    def convolve(self, weights: Tensor, bias: Tensor, slots: Tensor, x: Tensor) -> Tensor:
        return recurrence.convolve(self._state_spans(slots.device), weights, bias, slots, x)

    def scan(self, delta_rule: bool, slots: Tensor, *inputs: Tensor) -> Tensor:
        return recurrence.scan(self._state_spans(slots.device), delta_rule, slots, *inputs)

    def _state_spans(self, device: torch.device) -> Tensor:
        if (tables := self.tables_on(device)).state_spans is None:
            tables.state_spans = gpu.upload(recurrence.span_table(self.batch), device)
        return tables.state_spans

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

    def decoding_rows(self, every_row: bool) -> NDArray[np.int32]:
        """The decode kernel's table, for every row or for the spans of one row."""
        starts, ends = self.batch.row_starts[:-1], self.batch.row_starts[1:]
        rows = np.arange(ends[-1]) if every_row else starts[self._counts == 1]
        table = np.zeros((len(rows), attention.DECODE_COLUMNS), np.int32)
        table[:, 0] = rows
        if len(rows) > len(starts):
            table[:, 1], table[:, 2] = (
                rows - starts.repeat(self._counts),
                ends.repeat(self._counts) - 1 - rows,
            )
        return table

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
            decoding_rows = gpu.upload(self.decoding_rows(self.decodes_all), device)
            self.tables[device] = Tables(full, window_pages, decoding_rows)
        return self.tables[device]


def tiles_between(first: int, end: int, size: int) -> Sequence[tuple[int, int]]:
    return [(start, min(start + size, end)) for start in range(first, end, size)]


def _check_supported(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not query.dtype == key.dtype == value.dtype:
        raise UnsupportedError("the model's queries, keys and values differ in type")
    if max(key.shape[2], value.shape[2]) > attention.LARGEST_HEAD:
        raise UnsupportedError(f"the model's heads are wider than {attention.LARGEST_HEAD}")
