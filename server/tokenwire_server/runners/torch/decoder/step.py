"""What all sublayers share in one forward pass."""

from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from tokenwire_server.runners.torch.cache import PagedCache
from tokenwire_server.runners.torch.context import ForwardContext


@dataclass(frozen=True)
class Step:
    context: ForwardContext
    cache: PagedCache
    positions: Tensor  # for rope: [rows], or [3, rows] where images have a multimodal one
    layer_inputs: Tensor | None
    # Cosines and sines, by the id of the frequencies that they were made from.
    angles: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    query_scales: dict[tuple[float, int, torch.device], Tensor] = field(default_factory=dict)


class Operation(Protocol):
    device: torch.device

    def __call__(self, x: Tensor, hidden: Tensor, step: Step) -> Tensor:
        """A sublayer's branch. `x` is the residual stream `hidden` under the sublayer's norm."""
