"""The buffer that CUDA graphs read a step from. It stays in place, and one upload refills it."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_server.decoding.sampler_io import SETTINGS
from tokenwire_server.engine.batch import Batch, Span, blocks_for
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.kernels import attention, recurrence
from tokenwire_server.runners.torch.kernels.context import KernelContext, Tables, tiles_between
from tokenwire_server.runners.torch.kernels.linear import lora
from tokenwire_server.runners.torch.kernels.pages import Pages

_SPARE_ROWS = 2  # rows that always have length 0, for unused prefill tiles to point at
_ALIGNMENT = 16  # bytes; Triton compiles a kernel anew for a pointer that is less aligned


@dataclass(frozen=True)
class Bucket:
    """The shape that a step is padded to."""

    tokens: int
    sequences: int  # at most; the graph has as many rows of logits
    mixed: bool = False  # whether it has the prefill kernel; if not, every row decodes and may have logits

    @property
    def decoding_rows(self) -> int:
        """A step launches the prefill kernel only if it has more rows than these."""
        return min(self.sequences, self.tokens - self.mixed)

    def fits(self, batch: Batch) -> bool:
        tokens, sequences, logits = len(batch.token_ids), len(batch.adapters), len(batch.logit_rows)
        if tokens > self.tokens or max(sequences, logits) > self.sequences:
            return False
        return tokens > sequences or sequences <= self.decoding_rows

    def most_tiles(self, rows: int) -> int:
        """The most tiles of `rows` rows in a step, where each sequence and the padding start a new tile."""
        return min(self.tokens, self.tokens // rows + self.sequences + 1)


class _Arrays:
    """Named arrays in one block of bytes, on the host and on the device alike."""

    def __init__(self, shapes: dict[str, tuple[type, tuple[int, ...]]], device: torch.device) -> None:
        self._slices: dict[str, slice] = {}
        end = 0
        for name, (kind, shape) in shapes.items():
            start = end + -end % _ALIGNMENT
            self._slices[name] = slice(start, end := start + np.dtype(kind).itemsize * math.prod(shape))
        self._host, self._device = np.zeros(end, np.uint8), torch.zeros(end, dtype=torch.uint8, device=device)
        self.host: dict[str, NDArray[Any]] = {}
        self.device: dict[str, Tensor] = {}
        for name, (kind, shape) in shapes.items():
            self.host[name] = self._host[self._slices[name]].view(kind).reshape(shape)
            self.device[name] = (
                self._device[self._slices[name]].view(getattr(torch, kind.__name__)).view(shape)
            )

    def put(self, name: str, values: Any, length: int, padding: Any = 0) -> None:
        """Fill the first `length` rows on the host."""
        array = self.host[name]
        array[: len(values)] = values
        array[len(values) : length] = padding

    def upload(self, last: str, used: int) -> None:
        """Copy all to the device, up to the first `used` values of the array `last`."""
        end = self._slices[last].start + used * self.host[last].itemsize
        gpu.upload_into(self._device[:end], self._host[:end])


class GraphInputs:
    """The static inputs of all CUDA graphs.

    Zeros are padding: a row of no length, a tile or a span of no rows, and greedy settings.

    The block tables come last and are packed to the step's own width, so that a short context uploads little.
    The kernels therefore get them with a row stride of 1, and each row's owner as an offset.
    """

    def __init__(
        self,
        largest: Bucket,
        context_tokens: int,
        prefill_tile_rows: Collection[int],
        slides: bool,
        has_states: bool,
        device: torch.device,
    ) -> None:
        tokens, sequences = largest.tokens, largest.sequences
        self._device, self._slides, self._has_states = device, slides, has_states
        self._prefill_tiles = {rows: f"prefill tiles of {rows}" for rows in prefill_tile_rows}
        self._spare_row = tokens + 1  # a tile also reads the length of the row before its end
        shapes: dict[str, tuple[type, tuple[int, ...]]] = {
            "token ids": (np.int64, (tokens,)),
            "positions": (np.int64, (tokens,)),
            "logit rows": (np.int64, (sequences,)),
            "settings": (np.float64, (sequences, len(SETTINGS))),
            **dict.fromkeys(["lengths", "owners", "window owners"], (np.int32, (tokens + _SPARE_ROWS,))),
            "decoding rows": (np.int32, (sequences, attention.DECODE_COLUMNS)),
            "state spans": (np.int32, (sequences, recurrence.SPAN_COLUMNS)),
            **{name: (np.int32, (largest.most_tiles(rows), 2)) for rows, name in self._prefill_tiles.items()},
            "body tiles": (np.int64, (largest.most_tiles(lora.TILE_ROWS), 3)),
            "head tiles": (np.int64, (sequences, 3)),
            "tables": (np.int32, ((1 + slides) * sequences * blocks_for(context_tokens),)),
        }
        self._arrays = _Arrays(shapes, device)

    def token_ids(self, bucket: Bucket) -> Tensor:
        return self._arrays.device["token ids"][: bucket.tokens]

    def positions(self, bucket: Bucket) -> Tensor:
        return self._arrays.device["positions"][: bucket.tokens]

    def settings(self, bucket: Bucket) -> Tensor:
        return self._arrays.device["settings"][: bucket.sequences]

    def kept_rows(self, bucket: Bucket) -> Tensor:
        return self._arrays.device["logit rows"][: bucket.sequences]

    def static_step(self, bucket: Bucket, new_context: Callable[[Batch], KernelContext]) -> KernelContext:
        """A step that reads this buffer. Of its own batch, only the numbers of rows and logits count."""
        step, on = (
            new_context(Batch.of([Span([0] * bucket.tokens, 0, [0], bucket.sequences)])),
            self._arrays.device,
        )
        tables, body = on["tables"][:, None], on["body tiles"][: bucket.most_tiles(lora.TILE_ROWS)]
        step.tables[self._device] = Tables(
            Pages(on["lengths"], on["owners"], tables),
            Pages(on["lengths"], on["window owners" if self._slides else "owners"], tables),
            on["decoding rows"][: bucket.decoding_rows],
            {rows: on[name][: bucket.most_tiles(rows)] for rows, name in self._prefill_tiles.items()},
            {False: body, True: on["head tiles"][: bucket.sequences]},
            on["state spans"][: bucket.sequences] if self._has_states else None,
        )
        return step

    def clear(self) -> None:
        """Make every row padding, so that a step stores nothing."""
        for name, array in self._arrays.host.items():
            array.fill(self._spare_row if name in self._prefill_tiles.values() else 0)
        self._arrays.upload("tables", 0)

    def fill(self, bucket: Bucket, step: KernelContext) -> None:
        batch, tokens, put = step.batch, bucket.tokens, self._arrays.put
        put("token ids", batch.token_ids, tokens)
        put("positions", batch.rope_positions, tokens)
        put("lengths", batch.positions + 1, tokens)
        put("settings", batch.draws.settings if batch.draws else np.zeros((0, 1)), bucket.sequences)
        if self._has_states:
            put("state spans", recurrence.span_table(batch), bucket.sequences)
        put("logit rows", batch.logit_rows, bucket.sequences)
        if step.adapted_paths:
            tiles = step.adapter_tiles(False, self._device)
            put("body tiles", tiles, bucket.most_tiles(lora.TILE_ROWS))
            if len(batch.logit_rows) < len(batch.token_ids):
                tiles = step.adapter_tiles(True, self._device)
            put("head tiles", tiles, bucket.sequences)
        if bucket.mixed:
            self._fill_mixed(bucket, step)
        else:
            put("decoding rows", step.decoding_rows(every_row=True), tokens)
            self._arrays.host["decoding rows"][:tokens, 0] = np.arange(tokens)  # padding needs an output too
        tables, size = self._arrays.host["tables"], batch.block_tables.size
        put("owners", owners := step.owners() * batch.block_tables.shape[1], tokens)
        tables[:size] = batch.block_tables.ravel()
        if self._slides:
            put("window owners", owners + size, tokens)
            tables[size : 2 * size] = batch.window_tables.ravel()
        self._arrays.upload("tables", (1 + self._slides) * size)

    def _fill_mixed(self, bucket: Bucket, step: KernelContext) -> None:
        batch, count, put = step.batch, len(step.batch.token_ids), self._arrays.put
        # Decoding any row gives its right output, so spare programs take the one with the least to read.
        cheapest = count if count < bucket.tokens else int(batch.positions.argmin())
        put("decoding rows", step.decoding_rows(every_row=False), bucket.decoding_rows, (cheapest, 0, 0))
        for rows, name in self._prefill_tiles.items():
            # The padding gets tiles too, or its output would be whatever the memory held.
            tiles = np.array(
                [*step.prefill_tiles(rows), *tiles_between(count, bucket.tokens, rows)], np.int32
            )
            put(name, tiles.reshape(-1, 2), bucket.most_tiles(rows), self._spare_row)
