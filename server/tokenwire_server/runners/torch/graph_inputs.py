"""The buffers that CUDA graphs read a step from. They stay in place, and are refilled for each replay."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_server.engine.batch import Batch, Span, blocks_for
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.kernels import lora, recurrence
from tokenwire_server.runners.torch.kernels.pages import Pages
from tokenwire_server.runners.torch.kernels.step import KernelStep, Tables, tiles_between

_SPARE_ROWS = 2  # always of length 0, for the prefill tiles that are not in use to point at


@dataclass(frozen=True)
class Bucket:
    """The shape that a step is padded to."""

    tokens: int
    sequences: int  # at most; the graph has as many rows of logits
    mixed: bool = False  # whether a sequence may have several tokens, and any of them logits

    @property
    def decoding_rows(self) -> int:
        """A step launches the prefill kernel only if it has more rows than these."""
        return min(self.sequences, self.tokens - self.mixed)

    def fits(self, batch: Batch) -> bool:
        tokens, sequences, logits = len(batch.token_ids), len(batch.adapters), len(batch.logit_rows)
        if tokens > self.tokens or max(sequences, logits) > self.sequences:
            return False
        if self.mixed:
            return tokens > sequences or sequences <= self.decoding_rows
        return tokens == sequences == logits

    def most_tiles(self, rows: int) -> int:
        """For tiles of that many rows, if each sequence and the padding start one of their own."""
        return min(self.tokens, self.tokens // rows + self.sequences + 1)


class GraphInputs:
    """Zeros are padding: a row of no length, and a tile or a span of no rows."""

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
        ints, longs = (
            partial(torch.zeros, dtype=dtype, device=device) for dtype in (torch.int32, torch.long)
        )
        self._device = device
        self.token_ids, self.positions, self._logit_rows = longs(tokens), longs(tokens), longs(sequences)
        self._lengths, self._owners = ints(tokens + _SPARE_ROWS), ints(tokens + _SPARE_ROWS)
        self._row_numbers = torch.arange(len(self._lengths), dtype=torch.int32, device=device)
        self._decoding_rows = ints(sequences)
        self._block_tables = ints(sequences, blocks_for(context_tokens))
        self._window_tables = torch.zeros_like(self._block_tables) if slides else self._block_tables
        self._state_spans = ints(sequences, recurrence.SPAN_COLUMNS) if has_states else None
        self._spare_row = tokens + 1  # a tile also reads the length of the row before its end
        self._prefill_tiles = {rows: ints(largest.most_tiles(rows), 2) for rows in prefill_tile_rows}
        self._body_tiles, self._head_tiles = longs(largest.most_tiles(lora.TILE_ROWS), 3), longs(sequences, 3)

    def static_step(self, bucket: Bucket, new_step: Callable[[Batch], KernelStep]) -> KernelStep:
        """A step that reads these buffers. Of its own batch, only the numbers of rows and logits count."""
        step = new_step(Batch.of([Span([0] * bucket.tokens, 0, [0], bucket.sequences)]))
        owners, rows = (self._owners, self._decoding_rows) if bucket.mixed else (self._row_numbers,) * 2
        pages = Pages(self._lengths, owners, self._block_tables)
        step.tables[self._device] = Tables(
            pages,
            replace(pages, tables=self._window_tables),
            rows[: bucket.decoding_rows],
            {size: tiles[: bucket.most_tiles(size)] for size, tiles in self._prefill_tiles.items()},
            self._adapter_tiles(bucket),
            None if self._state_spans is None else self._state_spans[: bucket.sequences],
        )
        return step

    def kept_rows(self, bucket: Bucket) -> Tensor:
        """The rows that get logits, which in a decode step are all."""
        return (self._logit_rows if bucket.mixed else self._row_numbers)[: bucket.sequences]

    def clear(self) -> None:
        """Make every row padding, so that a step stores nothing."""
        rows, tiles = (
            (self._lengths, self._decoding_rows, self._logit_rows),
            (self._body_tiles, self._head_tiles),
        )
        for buffer in (*rows, *tiles, self._state_spans):
            if buffer is not None:
                buffer.zero_()
        for buffer in self._prefill_tiles.values():
            buffer.fill_(self._spare_row)

    def fill(self, bucket: Bucket, step: KernelStep) -> None:
        batch, tokens = step.batch, bucket.tokens
        self._fill(self.token_ids[:tokens], batch.token_ids)
        self._fill(self.positions[:tokens], batch.rope_positions)
        self._fill(self._lengths[:tokens], batch.positions + 1)
        sequences, width = batch.block_tables.shape
        self._fill(self._block_tables[:sequences, :width], batch.block_tables)
        if self._window_tables is not self._block_tables:
            self._fill(self._window_tables[:sequences, :width], batch.window_tables)
        if self._state_spans is not None:
            self._fill(self._state_spans[: bucket.sequences], recurrence.span_table(batch))
        if step.adapted_paths:
            tiles = self._adapter_tiles(bucket)
            for is_head in {False, bucket.mixed}:
                self._fill(tiles[is_head], step.adapter_tiles(is_head, self._device))
        if bucket.mixed:
            self._fill_mixed(bucket, step)

    def _fill_mixed(self, bucket: Bucket, step: KernelStep) -> None:
        batch, count = step.batch, len(step.batch.token_ids)
        self._fill(self._owners[: bucket.tokens], step.owners())
        self._fill(self._logit_rows[: bucket.sequences], batch.logit_rows)
        # Decoding any row gives its right output, so spare programs take the one with the least to read.
        cheapest = count if count < bucket.tokens else int(batch.positions.argmin())
        self._fill(self._decoding_rows[: bucket.decoding_rows], step.decoding_rows(), cheapest)
        for size, buffer in self._prefill_tiles.items():
            # The padding gets tiles too, or its output would be whatever the memory held.
            tiles = np.array(
                [*step.prefill_tiles(size), *tiles_between(count, bucket.tokens, size)], np.int32
            )
            self._fill(buffer[: bucket.most_tiles(size)], tiles.reshape(-1, 2), self._spare_row)

    def _adapter_tiles(self, bucket: Bucket) -> dict[bool, Tensor]:
        """By whether they are the LM head's, which in a decode step sees every row."""
        body = self._body_tiles[: bucket.most_tiles(lora.TILE_ROWS)]
        return {False: body, True: self._head_tiles[: bucket.sequences] if bucket.mixed else body}

    def _fill(self, buffer: Tensor, values: NDArray[Any], padding: int = 0) -> None:
        padded = np.full(buffer.shape, padding, values.dtype)
        padded[: len(values)] = values
        buffer.copy_(gpu.upload(padded, self._device))
