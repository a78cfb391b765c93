"""--quantize in plain torch. The native kernels give the same bits."""

from collections.abc import Callable

from torch import Tensor

from tokenwire_server.models.weights import bnb, fp8, int4

# Takes [outputs, inputs] weights, and int8, int4, nf4 or fp8.
Quantizer = Callable[[Tensor, str], bnb.Quantized | int4.Int4 | fp8.Fp8]


def quantize(weight: Tensor, kind: str) -> bnb.Quantized | int4.Int4 | fp8.Fp8:
    if kind == fp8.KIND:
        return fp8.quantize(weight)
    if kind == int4.KIND:
        return int4.quantize(weight)
    return bnb.to_int8(weight) if kind == "int8" else bnb.to_nf4(weight)
