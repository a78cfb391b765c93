"""The gated activation of an MLP, activation(gate) * up, as one kernel."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import gelu, silu

from tokenwire_server.models.spec import Activation
from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.tolerance import check_close, random_tensors

PLAIN = {Activation.SILU: partial(silu), Activation.GELU_TANH: partial(gelu, approximate="tanh")}
_TILE = tl.constexpr(2048)


@triton.jit(do_not_specialize=["row_count"])
def _gated(
    gate: tl.tensor,
    up: tl.tensor,
    output: tl.tensor,
    row_count: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    offsets = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    rows, columns = offsets // WIDTH, offsets % WIDTH
    real = rows < row_count
    x = tl.load(gate + rows * gate_stride + columns, real, other=0.0).to(tl.float32)
    # GELU's (1 + tanh(y)) / 2 is sigmoid(2 y).
    opening = tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x) if GELU else x)
    tl.store(output + offsets, x * opening * tl.load(up + rows * up_stride + columns, real, other=0.0), real)


def gated(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """Both are [rows, width], and may be column ranges of a wider tensor."""
    output = gate.new_empty(gate.shape)
    launching.launch(
        _gated,
        (triton.cdiv(gate.numel(), _TILE.value),),
        *(gate, up, output, len(gate), gate.stride(0), up.stride(0)),
        WIDTH=gate.shape[1],
        GELU=activation is Activation.GELU_TANH,
    )
    return output


def self_test(activation: Activation, width: int, dtype: torch.dtype, device: torch.device) -> None:
    gate, up = (2 * random_tensors(device, dtype)(3, 2 * width)).chunk(2, dim=1)
    check_close("activation", gated(activation, gate, up), PLAIN[activation](gate.float()) * up)
