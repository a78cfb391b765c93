"""The last hidden state of each cached token, which stays on the device for a multi-token head."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.context import ForwardContext


class HiddenStates:
    """A state's halves lie like a layer's keys and values, so the same kernel stores them, in a graph too."""

    def __init__(self, block_count: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self._halves = torch.zeros(2, block_count * BLOCK_TOKENS, 1, width // 2, dtype=dtype, device=device)

    def store(self, rows: Tensor, context: ForwardContext) -> None:
        """Keep the served model's state of each of the step's rows."""
        left, right = rows[:, None].chunk(2, dim=2)
        context.store(left, right, (self._halves[0], self._halves[1]), None)

    def read(self, batch: Batch) -> Tensor:
        return (
            self._halves.index_select(1, self._index(batch.slots())).transpose(0, 1).flatten(1).contiguous()
        )

    def pass_on(self, rows: Tensor, batch: Batch) -> None:
        """Put the head's own state of each row of logits where its next row reads one."""
        slots = batch.slots(ahead=1)[batch.logit_rows]
        halves = rows[: len(slots)].unflatten(1, (2, 1, -1)).transpose(0, 1)
        self._halves.index_copy_(1, self._index(slots), halves)

    def _index(self, slots: NDArray[np.int32]) -> Tensor:
        return gpu.upload(slots.astype(np.int64), self._halves.device)
