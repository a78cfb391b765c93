"""One step's view of the recurrent state: its sequences in padded groups, and their slots."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_server.engine.batch import Batch
from tokenwire_server.models import gpu


class Group:
    """Sequences of similar length. A shorter one is padded with its own last row."""

    def __init__(self, batch: Batch, spans: NDArray[np.intp], device: torch.device) -> None:
        first = batch.row_starts[spans].astype(np.int64)
        counts = batch.row_starts[spans + 1] - first
        steps = np.arange(counts.max())
        real = steps < counts[:, None]
        rows = first[:, None] + np.minimum(steps, counts[:, None] - 1)
        self.counts = gpu.upload(counts, device)  # [sequences]
        self.real = gpu.upload(real, device)  # [sequences, tokens]; false for padding
        self.rows = gpu.upload(rows, device)
        self.real_rows, self.real_places = (
            gpu.upload(rows[real], device),
            gpu.upload(np.flatnonzero(real), device),
        )
        self.fresh = gpu.upload(batch.positions[first] == 0, device)
        self.before, self.after = gpu.upload(batch.state_slots[spans].T.astype(np.int64, order="C"), device)


# Takes a group, its states and its inputs as [sequences, tokens, ...]. Gives its outputs and its new states.
Advance = Callable[..., tuple[Tensor, Tensor]]


class StateGroups:
    """All decoding sequences form one group, so the work in Python does not grow with their number."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._groups: dict[torch.device, list[Group]] = {}

    def run(self, advance: Advance, slots: Tensor, *inputs: Tensor) -> Tensor:
        """Advance each sequence from one of its `slots` into the other. Gives rows like the first input's."""
        if slots.device not in self._groups:
            self._groups[slots.device] = [Group(self._batch, spans, slots.device) for spans in self._spans]
        output = torch.empty_like(inputs[0])
        for group in self._groups[slots.device]:
            # Zero fresh states by a fill, not a product: a slot that was never written may hold NaN.
            states = slots[group.before].masked_fill_(group.fresh.view(-1, *[1] * (slots.ndim - 1)), 0)
            padded, slots[group.after] = advance(group, states, *(rows[group.rows] for rows in inputs))
            output[group.real_rows] = padded.flatten(0, 1)[group.real_places]
        return output

    @cached_property
    def _spans(self) -> list[NDArray[np.intp]]:
        sizes = np.ceil(np.log2(np.diff(self._batch.row_starts)))
        return [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
