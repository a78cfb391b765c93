"""One kernel for all that lies between two sublayers: the residual addition and the RMS norms around it."""

import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.operations import Residual, RmsNorm

_TILE_VALUES = 4096  # a program takes whole rows, and about this many values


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
    hidden_stride: tl.tensor,
    scale: tl.tensor,
    stream_scale: tl.tensor,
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
    result = tl.load(hidden + rows * hidden_stride + columns, mask, other=0.0)
    if branch is not None:
        added = tl.load(branch + offsets, mask, other=0.0).to(tl.float32)
        if branch_weight is not None:
            added = _normed(added, branch_weight, branch_epsilon, WIDTH)
        result = ((result + added * scale) * stream_scale).to(total.dtype.element_ty)
        tl.store(total + offsets, result, mask)
    if next_weight is not None:
        tl.store(normed + offsets, _normed(result.to(tl.float32), next_weight, next_epsilon, WIDTH), mask)


def add_and_norm(residual: Residual, hidden: Tensor, branch: Tensor | None) -> tuple[Tensor, Tensor]:
    """Add `branch`, if any, to `hidden` and norm it. `hidden` may be columns of a wider tensor."""
    rows, width = hidden.shape
    total = hidden if branch is None else hidden.new_empty(rows, width)
    normed = hidden.new_empty(rows, width) if residual.next_norm else total
    width_tile = triton.next_power_of_2(width)
    row_tile = max(1, _TILE_VALUES // width_tile)
    launching.launch(
        _add_and_norm,
        (triton.cdiv(rows, row_tile),),
        *(hidden, None if branch is None else branch.contiguous(), total, normed, rows, hidden.stride(0)),
        *(float(residual.scale), float(residual.stream_scale)),
        *(*norm_arguments(residual.branch_norm), *norm_arguments(residual.next_norm)),
        WIDTH=width,
        WIDTH_TILE=width_tile,
        ROW_TILE=row_tile,
        num_warps=8,
        maxnreg=launching.ALL_REGISTERS,
    )
    return total, normed
