"""Divides a batch's rows between the encoder and the decoder, and finds what each attends to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.encoder_decoder.attention import Indices, Keys


@dataclass
class Rows:
    """The rows of one stack."""

    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # in the KV cache
    lengths: list[int] = field(default_factory=list)  # of the spans
    adapted: list[tuple[slice, PlacedAdapter]] = field(default_factory=list)

    def add(self, token_ids: list[int], positions: Sequence[int], slots: Indices, adapter: Any) -> None:
        start = len(self.token_ids)
        self.token_ids += token_ids
        self.positions += positions
        self.slots += slots.tolist()
        self.lengths.append(len(token_ids))
        if self.adapted and self.adapted[-1][1] is adapter and self.adapted[-1][0].stop == start:
            start = self.adapted.pop()[0].start
        if adapter:
            self.adapted.append((slice(start, len(self.token_ids)), adapter))


class Step:
    def __init__(self, batch: Batch) -> None:
        self.encoder, self.decoder = Rows(), Rows()
        self.own_keys, self.cross_keys = list[Keys](), list[Keys]()
        token_ids, bounds = batch.token_ids.tolist(), batch.row_starts.tolist()
        ends = (batch.positions[batch.row_starts[1:] - 1] + 1).tolist()
        tables = batch.block_tables.astype(np.int64)[..., None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)
        decoder_rows = np.zeros(len(token_ids), np.int64)

        def shape(span: int) -> tuple[int, ...]:
            return id(batch.adapters[span]), bounds[span + 1] - bounds[span], batch.encoder_lengths[span]

        # Spans of like shape become neighbours, so that they attend in one call with little padding.
        for span in sorted(range(len(ends)), key=shape):
            first, last, length = bounds[span], bounds[span + 1], batch.encoder_lengths[span]
            slots, adapter = tables[span].ravel()[: ends[span]], batch.adapters[span]
            if length and last - first == ends[span]:
                self.encoder.add(token_ids[first : first + length], range(length), slots[:length], adapter)
                first += length
            count, row = last - first, len(self.decoder.token_ids)
            positions, distances = _ancestry(batch.parents[span], ends[span] - length, count)
            decoder_rows[first:last] = range(row, row + count)
            self.decoder.add(token_ids[first:last], positions, slots[-count:], adapter)
            self.own_keys.append(Keys(count, slots[length:], distances))
            self.cross_keys.append(Keys(count, slots[: length or 1]))  # only a trial step has no input
        self.logit_rows: list[int] = decoder_rows[batch.logit_rows].tolist()


def _ancestry(parents: Sequence[int], total: int, count: int) -> tuple[Sequence[int], Indices]:
    """The positions of the decoder's last `count` tokens, and their distances to the tokens they follow."""
    if not parents:
        return range(total - count, total), np.arange(total - count, total)[:, None] - np.arange(total)
    positions, distances = [], np.full((count, total), -1)
    for token, own in enumerate(distances, total - count):
        path = [token]
        while (token := parents[token]) >= 0:
            path.append(token)
        own[path] = np.arange(len(path))
        positions.append(len(path) - 1)
    return positions, distances
