"""Adapters as the torch runner holds them, and which rows of a batch each has."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import torch

from tokenwire_server.api.errors import LoadError
from tokenwire_server.engine.batch import Batch
from tokenwire_server.models.lora.low_rank import Updates


@dataclass(eq=False)
class PlacedAdapter:
    updates: Updates  # each on its layer's device
    directories: dict[torch.device, torch.Tensor] = field(default_factory=dict)  # LoRA pointer tables

    @cached_property
    def rank(self) -> int:
        return max(update.rank for update in self.updates.values())


class AdapterRoom:
    """Keeps adapters out of the memory that steps need, which looks free between steps."""

    def __init__(self, size_bytes: float = math.inf) -> None:
        self._size = size_bytes
        self._held = weakref.WeakKeyDictionary[PlacedAdapter, int]()

    def place(self, updates: Updates, move: Callable[[Updates], Updates]) -> PlacedAdapter:
        size, left = (
            sum(update.size_bytes for update in updates.values()),
            self._size - sum(self._held.values()),
        )
        if size > left:
            raise LoadError(
                f"the adapter needs {size} bytes of GPU memory, and {max(left, 0):.0f} are left for it; "
                "unload one, or lower --kv-cache-bytes"
            )
        adapter = PlacedAdapter(move(updates))
        self._held[adapter] = size
        return adapter


def adapted_paths(batch: Batch) -> set[str]:
    """The layers that any of the batch's adapters changes."""
    return set().union(*(adapter.updates for adapter in set(filter(None, batch.adapters))))


def lora_segments(batch: Batch, is_head: bool) -> list[tuple[slice, PlacedAdapter]]:
    """Neighbouring spans with one adapter, as one slice. The head sees only the rows that want logits."""
    starts = (batch.logit_rows.searchsorted(batch.row_starts) if is_head else batch.row_starts).tolist()
    found = []
    for adapter, group in groupby(range(len(batch.adapters)), key=batch.adapters.__getitem__):
        spans = list(group)
        if adapter:
            found.append((slice(starts[spans[0]], starts[spans[-1] + 1]), adapter))
    return found
