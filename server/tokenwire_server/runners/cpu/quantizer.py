"""int8 quantization in the native kernels, which gives the bits of the torch one far sooner."""

from ctypes import CDLL
from functools import cache

import torch
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.weights import FLOAT_TYPES
from tokenwire_server.models.weights.bnb import Quantized
from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.models.weights.int4 import Int4
from tokenwire_server.models.weights.quantize import quantize as quantize_in_torch
from tokenwire_server.runners.cpu import abi, build


def quantize(weight: Tensor, kind: str, importance: Tensor | None = None) -> Quantized | Int4 | Fp8:
    """A Quantizer on this CPU's best kernels, or in torch if they cannot be built."""
    if library := _best_library():
        return quantize_with(library, weight, kind, importance)
    return quantize_in_torch(weight, kind, importance)


def quantize_with(
    library: CDLL, weight: Tensor, kind: str, importance: Tensor | None = None
) -> Quantized | Int4 | Fp8:
    if kind != "int8" or weight.dtype not in FLOAT_TYPES:
        return quantize_in_torch(weight, kind, importance)
    rows = weight.contiguous()
    source = (rows.data_ptr(), abi.FORMATS[rows.dtype], torch.get_num_threads(), *rows.shape)
    codes, scales = torch.empty(rows.shape, dtype=torch.int8), torch.empty(len(rows), 1)
    abi.check_ran(library.tokenwire_to_int8(*source, codes.data_ptr(), scales.data_ptr()))
    return Quantized(codes, scales)


@cache
def _best_library() -> CDLL | None:
    try:
        return abi.bind(build.library_path(build.best_flags()))
    except UnsupportedError:  # choosing a runner will say why
        return None
