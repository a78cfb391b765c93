"""A decoder's small operations in plain torch, with the settings that their kernels take too.

Each computes in float32, and gives the dtype of its input.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, silu

from tokenwire_server.models.spec import Activation, ClampedSwiglu


@dataclass(frozen=True)
class RmsNorm:
    weight: Tensor  # float32, with any offset added
    epsilon: float
    over_ranks: Callable[[Tensor], Tensor] | None = None  # averages mean squares, if ranks share a row

    def __call__(self, x: Tensor) -> Tensor:
        if self.over_ranks:
            squares = self.over_ranks(x.float().square().mean(-1, keepdim=True))
            return (x * (squares + self.epsilon).rsqrt() * self.weight).to(x.dtype)
        return rms_norm(x.float(), self.weight.shape, self.weight, self.epsilon).to(x.dtype)


@dataclass(frozen=True)
class Residual:
    """Between two sublayers: (hidden + branch_norm(branch) * scale) * stream_scale, and its norm."""

    branch_norm: RmsNorm | None
    scale: float
    stream_scale: float
    next_norm: RmsNorm | None

    def __call__(self, hidden: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        added = self.branch_norm(branch.float()) if self.branch_norm else branch.float()
        total = hidden.add(added, alpha=self.scale).mul_(self.stream_scale).to(hidden.dtype)
        return total, self.next_norm(total) if self.next_norm else total


@dataclass(frozen=True)
class Scoring:
    """How one attention layer weighs its keys."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    batch_invariant: bool = False  # whether a position's bits must be the same in any step


@dataclass(frozen=True)
class Rotation:
    """What is done to each head before attention: any norm, and for queries and keys then rope."""

    query_norm: RmsNorm | None
    key_norm: RmsNorm | None
    value_norm: RmsNorm | None
    interleaved: bool = False  # a head's first values pair with their neighbours, and not by halves
    angles: tuple[Tensor, Tensor] | None = None  # a step's cosines and sines, [rows, pairs]
    query_scales: Tensor | None = None  # [rows]

    def queries(self, heads: Tensor) -> Tensor:
        rotated = self._rotated(heads, self.query_norm)
        return (rotated if self.query_scales is None else rotated * self.query_scales[:, None, None]).to(
            heads.dtype
        )

    def keys_and_values(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._rotated(key, self.key_norm).to(key.dtype), self.value_norm(
            value
        ) if self.value_norm else value

    def _rotated(self, heads: Tensor, norm: RmsNorm | None) -> Tensor:
        heads = norm(heads.float()) if norm else heads.to(torch.float32, copy=True)
        if self.angles:
            cos, sin = (part[:, None] for part in self.angles)
            paired = heads[..., : 2 * cos.shape[-1]]
            x, y = (paired[..., ::2], paired[..., 1::2]) if self.interleaved else paired.chunk(2, dim=-1)
            x[:], y[:] = x * cos - y * sin, y * cos + x * sin
        return heads


def activate(activation: Activation | ClampedSwiglu, gate: Tensor, up: Tensor | None) -> Tensor:
    """activation(gate) * up, as [rows, width]. Both are [rows, width] or [rows, groups, width of one]."""
    x = gate.float()
    match activation:
        case ClampedSwiglu(alpha, limit):
            assert up is not None
            x, up = x.clamp(max=limit), up.float().clamp(-limit, limit) + 1
            x = x * (alpha * x).sigmoid()
        case Activation.SILU:
            x = silu(x)
        case Activation.GELU_TANH:
            x = gelu(x, approximate="tanh")
        case Activation.RELU_SQUARED:
            x = x.relu().square()
        case Activation.SIGMOID:
            x = x.sigmoid()
    return (x if up is None else x * up).flatten(1).to(gate.dtype)


@dataclass(frozen=True)
class Routing:
    """Which expert each row goes to."""

    experts: Tensor  # [rows]
    order: Tensor  # the rows, sorted by expert
    ends: Tensor  # [experts]; where each one's rows end in that order

    @classmethod
    def of(cls, experts: Tensor, count: int) -> Self:
        ascending, order = experts.sort()
        numbers = torch.arange(count, device=experts.device)
        return cls(experts, order, torch.searchsorted(ascending, numbers, right=True, out_int32=True))
