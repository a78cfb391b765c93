"""Matrix products on oneDNN, which torch ships. The operators are private to torch, so only this names them.

torch itself multiplies through MKL in float32 and in its fused attention, and MKL uses no AVX-512 on AMD.
"""

import torch
from torch import Tensor

from tokenwire_server.runners.cpu.build import cpu_features

_USUAL_ROWS = 16  # oneDNN lays a weight out for this many, and takes any number
_NO_ACTIVATION, _GELU = ("none", (), ""), ("gelu", (), "tanh")


def is_mkl_slow() -> bool:
    return "AuthenticAMD" in cpu_features()


def can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    has_type = weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    return has_type and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def packed(weight: Tensor) -> Tensor:
    """The weight in oneDNN's own layout, which `product` would otherwise make in each call."""
    blocks: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
    return blocks


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """As torch's `linear`, and then with `gelu` its tanh approximation."""
    after = _GELU if gelu else _NO_ACTIVATION
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), weight, bias, *after)
    return y
