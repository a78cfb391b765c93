"""--quantize in plain torch. The native kernels give the same bits for int8."""

from collections.abc import Callable

from torch import Tensor

from tokenwire_server.models.weights import bnb, fp8, int4

# Takes [outputs, inputs] weights; int8, int4, nf4 or fp8; and the inputs' importance, which int4 reads.
Quantizer = Callable[[Tensor, str, Tensor | None], bnb.Quantized | int4.Int4 | fp8.Fp8]


def quantize(
    weight: Tensor, kind: str, importance: Tensor | None = None
) -> bnb.Quantized | int4.Int4 | fp8.Fp8:
    if kind == fp8.KIND:
        return fp8.quantize(weight)
    if kind == int4.KIND:
        return int4.quantize(weight, importance)
    return bnb.to_int8(weight) if kind == "int8" else bnb.to_nf4(weight)
