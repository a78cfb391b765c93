"""The one form in which LoRA, rsLoRA and DoRA are applied. Nothing is ever merged into the base."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear


@dataclass(frozen=True)
class LowRank:
    """One linear layer's LoRA, in float32. Its output y for x becomes (y + x down' up') * gain + shift."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the adapter's scaling folded in
    gain: Tensor | None = None
    shift: Tensor | None = None

    @property
    def size_bytes(self) -> int:
        return sum(part.nbytes for part in (self.down, self.up, self.gain, self.shift) if part is not None)

    def to(self, device: torch.device) -> "LowRank":
        parts = (self.down, self.up, self.gain, self.shift)
        return LowRank(*(None if part is None else part.to(device).contiguous() for part in parts))  # type: ignore[arg-type]

    def apply(self, x: Tensor, y: Tensor) -> None:
        """Add the update to `y`, the layer's output for `x`, in place."""
        result = y + linear(linear(x.to(self.down), self.down), self.up).to(y.device)
        if self.gain is not None:
            result *= self.gain.to(y.device)
        if self.shift is not None:
            result += self.shift.to(y.device)
        y.copy_(result)


# By the path of the layer in the base model.
Updates = Mapping[str, LowRank]


@dataclass(frozen=True)
class BaseLayer:
    """What an adapter needs to know about a linear layer."""

    shape: tuple[int, int]  # outputs, inputs
    bias: Tensor | None
    weight: Callable[[], Tensor]  # float32, on the CPU; costly, so only asked for when needed


def low_rank(
    base: BaseLayer, a: Tensor, b: Tensor, scaling: float, b_bias: Tensor | None, magnitude: Tensor | None
) -> LowRank:
    """Build a LowRank from peft's tensors. It copies them, so a file that changes later does no harm."""
    down, up = a.to("cpu", torch.float32, copy=True), b.float().cpu() * scaling
    if magnitude is None:
        return LowRank(down, up, shift=None if b_bias is None else b_bias.float().cpu() * scaling)
    gain = magnitude.float().cpu() / torch.addmm(base.weight(), up, down).norm(dim=1)
    # DoRA rescales the weights and leaves the bias as it was.
    return LowRank(down, up, gain, None if base.bias is None else base.bias.float().cpu() * (1 - gain))
