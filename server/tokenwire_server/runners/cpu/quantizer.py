"""int8 and int4 quantization in the native kernels, which gives the bits of the torch one far sooner."""

from ctypes import CDLL
from functools import cache

import torch
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.weights import FLOAT_TYPES, int4
from tokenwire_server.models.weights.bnb import Quantized
from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.models.weights.int4 import Int4
from tokenwire_server.models.weights.quantize import quantize as quantize_in_torch
from tokenwire_server.runners.cpu import abi, build


def quantize(weight: Tensor, kind: str) -> Quantized | Int4 | Fp8:
    """A Quantizer on this CPU's best kernels, or in torch if they cannot be built."""
    library = _best_library()
    return quantize_with(library, weight, kind) if library else quantize_in_torch(weight, kind)


def quantize_with(library: CDLL, weight: Tensor, kind: str) -> Quantized | Int4 | Fp8:
    if kind not in ("int8", int4.KIND) or weight.dtype not in FLOAT_TYPES:
        return quantize_in_torch(weight, kind)
    rows = weight.contiguous()
    outputs, inputs = rows.shape
    source = (rows.data_ptr(), abi.FORMATS[rows.dtype], torch.get_num_threads())
    if kind == "int8":
        codes, scales = torch.empty(rows.shape, dtype=torch.int8), torch.empty(outputs, 1)
        abi.check_ran(
            library.tokenwire_to_int8(*source, outputs, inputs, codes.data_ptr(), scales.data_ptr())
        )
        return Quantized(codes, scales)
    block = int4.block_size(inputs)
    codes = torch.empty(outputs, inputs // 2, dtype=torch.uint8)
    scales, zeros = (torch.empty(outputs, inputs // block, dtype=torch.bfloat16) for _ in range(2))
    results = (codes.data_ptr(), scales.data_ptr(), zeros.data_ptr())
    abi.check_ran(library.tokenwire_to_int4(*source, scales.numel(), block, *results))
    return Int4(codes, scales, zeros)


@cache
def _best_library() -> CDLL | None:
    try:
        return abi.bind(build.library_path(build.best_flags()))
    except UnsupportedError:  # choosing a runner will say why
        return None
