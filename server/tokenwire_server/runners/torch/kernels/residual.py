"""One kernel for all that lies between two sublayers: the residual addition and the RMS norms around it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import rms_norm

from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.tolerance import check_close, random_tensors

_TILE_VALUES = 4096  # a program takes whole rows, and about this many values


@dataclass(frozen=True)
class RmsNorm:
    weight: Tensor  # float32, with any offset added
    epsilon: float

    def plain(self, x: Tensor) -> Tensor:
        return rms_norm(x.float(), self.weight.shape, self.weight, self.epsilon)


def norm_arguments(norm: RmsNorm | None) -> tuple[Tensor | None, float]:
    return (norm.weight, float(norm.epsilon)) if norm else (None, 0.0)


@triton.jit
def _normed(x: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, x.shape[1])[None, :]
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
    return x * inverse_rms * tl.load(weight + columns, columns < WIDTH, other=0.0)


@triton.jit(do_not_specialize=["row_count"])
def _add_and_norm(
    hidden: tl.tensor,
    branch: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    row_count: tl.tensor,
    scale: tl.tensor,
    branch_weight: tl.tensor,
    branch_epsilon: tl.tensor,
    next_weight: tl.tensor,
    next_epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE))[:, None]
    columns = tl.arange(0, WIDTH_TILE)[None, :]
    offsets, mask = rows * WIDTH + columns, (rows < row_count) & (columns < WIDTH)
    added = tl.load(branch + offsets, mask, other=0.0).to(tl.float32)
    if branch_weight is not None:
        added = _normed(added, branch_weight, branch_epsilon, WIDTH)
    result = (tl.load(hidden + offsets, mask, other=0.0) + added * scale).to(total.dtype.element_ty)
    tl.store(total + offsets, result, mask)
    if next_weight is not None:
        tl.store(normed + offsets, _normed(result.to(tl.float32), next_weight, next_epsilon, WIDTH), mask)


@dataclass(frozen=True)
class Residual:
    """hidden + branch_norm(branch) * scale, and `next_norm` of that sum. Either norm may be absent."""

    branch_norm: RmsNorm | None
    scale: float
    next_norm: RmsNorm | None

    def __call__(self, hidden: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        hidden, width = hidden.contiguous(), hidden.shape[-1]
        total, rows = torch.empty_like(hidden), hidden.numel() // width
        normed = torch.empty_like(hidden) if self.next_norm else total
        width_tile = triton.next_power_of_2(width)
        row_tile = max(1, _TILE_VALUES // width_tile)
        launching.launch(
            _add_and_norm,
            (triton.cdiv(rows, row_tile),),
            *(hidden, branch.contiguous(), total, normed, rows, float(self.scale)),
            *(*norm_arguments(self.branch_norm), *norm_arguments(self.next_norm)),
            WIDTH=width,
            WIDTH_TILE=width_tile,
            ROW_TILE=row_tile,
            num_warps=8,
            maxnreg=launching.ALL_REGISTERS,
        )
        return total, normed

    def self_test(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        hidden, branch = random_tensors(device, dtype)(2, 3, width)
        added = self.branch_norm.plain(branch) if self.branch_norm else branch.float()
        total = hidden + added * self.scale
        expected = total, self.next_norm.plain(total) if self.next_norm else total
        check_close("residual", torch.cat(self(hidden, branch)), torch.cat(expected))
