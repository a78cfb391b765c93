"""activation(gate) * up as one kernel, for MLPs and for the sigmoid gates of attention and experts."""

import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.models.spec import Activation, ClampedSwiglu
from tokenwire_server.runners.torch.kernels import launching

_TILE = tl.constexpr(2048)
_GELU, _RELU_SQUARED, _SIGMOID = (
    tl.constexpr(kind.value) for kind in (Activation.GELU_TANH, Activation.RELU_SQUARED, Activation.SIGMOID)
)


@triton.jit(do_not_specialize=["row_count"])
def _gated(
    gate: tl.tensor,
    up: tl.tensor,
    output: tl.tensor,
    row_count: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GATE_GROUP_STRIDE: tl.constexpr,
    GATE_COLUMN_STRIDE: tl.constexpr,
    UP_GROUP_STRIDE: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    offsets = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    rows, columns = offsets // WIDTH, offsets % GROUP
    groups, real = 0 if GROUP == WIDTH else offsets % WIDTH // GROUP, rows < row_count
    at = gate + rows * gate_stride + groups * GATE_GROUP_STRIDE + columns * GATE_COLUMN_STRIDE
    x = tl.load(at, real, other=0.0).to(tl.float32)
    if LIMIT > 0:  # Triton takes no float as a condition
        x = tl.where(x > LIMIT, LIMIT, x)  # unlike `minimum`, it keeps a NaN
    if KIND == _RELU_SQUARED:
        x = tl.where(x < 0, 0.0, x * x)
    elif KIND == _SIGMOID:
        x = tl.sigmoid(x)
    else:  # GELU's (1 + tanh(y)) / 2 is sigmoid(2 y)
        x *= tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x) if KIND == _GELU else ALPHA * x)
    if up is not None:
        factor = tl.load(up + rows * up_stride + groups * UP_GROUP_STRIDE + columns, real, 0.0).to(tl.float32)
        if LIMIT > 0:
            factor = tl.where(factor > LIMIT, LIMIT, tl.where(factor < -LIMIT, -LIMIT, factor)) + 1
        x *= factor
    tl.store(output + offsets, x, real)


def activate(activation: Activation | ClampedSwiglu, gate: Tensor, up: Tensor | None) -> Tensor:
    """operations.activate as a kernel. `gate` and `up` may be views, and `gate` may be expanded."""
    gate, other = (part[:, None] if part.ndim == 2 else part for part in (gate, gate if up is None else up))
    output = gate.new_empty(len(gate), gate.shape[1] * gate.shape[2])
    clamped = activation if isinstance(activation, ClampedSwiglu) else ClampedSwiglu(alpha=1, limit=0)
    has_groups = gate.shape[1] > 1  # the stride of a dimension of 1 may be anything, and would recompile
    launching.launch(
        _gated,
        (triton.cdiv(output.numel(), _TILE.value),),
        *(gate, up, output, len(gate), gate.stride(0), other.stride(0)),
        WIDTH=output.shape[1],
        GROUP=gate.shape[2],
        GATE_GROUP_STRIDE=gate.stride(1) if has_groups else 0,
        GATE_COLUMN_STRIDE=gate.stride(2),
        UP_GROUP_STRIDE=other.stride(1) if has_groups else 0,
        KIND=(activation if isinstance(activation, Activation) else Activation.SILU).value,
        ALPHA=float(clamped.alpha),
        LIMIT=float(clamped.limit),
    )
    return output
