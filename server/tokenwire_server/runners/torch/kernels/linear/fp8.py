"""FP8 weights in a product: on FP8 tensor cores with inputs rounded to match, or else widened in registers.

A tile's inputs lie in one block of the weights, so its sums are scaled after the tensor cores have made them.
That also moves them into float32 often enough: Hopper adds FP8 products with about 14 bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from tokenwire_server.models.weights import fp8
from tokenwire_server.runners.torch.kernels import launching

WIDENED_UNIT = tl.constexpr(256.0)
_PER_LARGEST, _LEAST_PEAK = tl.constexpr(1 / fp8.LARGEST), tl.constexpr(fp8.LEAST_PEAK)
_ROUNDED_ROWS = tl.constexpr(8)  # of a program
# The inputs' scales are padded to the tallest tile, so their loads need no mask.
_ROW_STEP = tl.constexpr(128)


def _widening(kind: str) -> str:
    """PTX from four codes in $2 to two pairs of 16-bit floats, in WIDENED_UNIT. Ampere has no such cast."""
    lines = [".reg .b32 pair, bias, nought;", "mov.b32 bias, 0x77807780;", "mov.b32 nought, 0x80008000;"]
    for output, selectors in enumerate((0x9180, 0xB3A2)):
        lines.append(f"prmt.b32 pair, $2, $2, {selectors:#x};")  # each code with its sign spread to 16 bits
        if kind == "f16":
            lines += ["shl.b32 pair, pair, 7;", f"and.b32 ${output}, pair, 0xbf80bf80;"]
        else:  # bfloat16's exponent has a larger bias, by 112
            lines += ["shl.b32 pair, pair, 4;", "and.b32 pair, pair, 0x87f087f0;"]
            lines.append(f"fma.rn.bf16x2 ${output}, pair, bias, nought;")
    return "\n".join(["{", *lines, "}"])


_TO_BF16, _TO_F16 = (tl.constexpr(_widening(kind)) for kind in ("bf16", "f16"))


@triton.jit
def widened(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The codes' exact values, in WIDENED_UNIT."""
    if dtype == tl.bfloat16:
        values = tl.inline_asm_elementwise(_TO_BF16, "=r,=r,r", [codes], tl.bfloat16, True, 4)
    else:
        values = tl.inline_asm_elementwise(_TO_F16, "=r,=r,r", [codes], tl.float16, True, 4).to(dtype)
    return values


@triton.jit
def tile_product(codes: tl.tensor, inputs: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Codes of [outputs, inputs] times [inputs, rows], and then times the scales."""
    if inputs.dtype.is_fp8():
        sums = tl.dot(codes.to(inputs.dtype, bitcast=True), inputs)
    else:
        sums = tl.dot(widened(codes, inputs.dtype), inputs, input_precision="ieee")
        factors *= WIDENED_UNIT
    return sums * factors


@triton.jit
def scale_places(group: tl.tensor, rows: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    """Where the scales of those rows' inputs lie."""
    return group * (tl.cdiv(row_count, _ROW_STEP) * _ROW_STEP) + rows


@triton.jit(do_not_specialize=["row_count"])
def _round_inputs(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_count: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * _ROUNDED_ROWS + tl.arange(0, _ROUNDED_ROWS)
    columns = (tl.program_id(1) * GROUP + tl.arange(0, GROUP))[None, :]
    at, real = rows[:, None] * INPUTS + columns, (rows < row_count)[:, None] & (columns < INPUTS)
    values = tl.load(x + at, real, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), axis=1), _LEAST_PEAK) * _PER_LARGEST
    # The division is exact, as torch's is: 16-bit inputs often fall just between two codes.
    tl.store(codes + at, tl.div_rn(values, scale[:, None]).to(codes.dtype.element_ty), real)
    tl.store(scales + scale_places(tl.program_id(1), rows, row_count), scale)


def round_inputs(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """[rows, inputs] as FP8, and a scale for each `group` of a row. No row changes another's rounding."""
    (rows, inputs), step = x.shape, _ROW_STEP.value
    codes, groups = torch.empty_like(x, dtype=torch.float8_e4m3fn), triton.cdiv(inputs, group)
    scales = x.new_empty(groups, triton.cdiv(rows, step) * step, dtype=torch.float32)
    grid = (triton.cdiv(rows, _ROUNDED_ROWS.value), groups)
    launching.launch(_round_inputs, grid, x, codes, scales, rows, INPUTS=inputs, GROUP=group)
    return codes, scales


def plain_rounded(x: Tensor, group: int) -> Tensor:
    """The float32 values that `round_inputs` stands for, in plain torch."""
    padded = pad(x, (0, -x.shape[1] % group))
    return fp8.quantize(padded.reshape(-1, group)).dense().view(padded.shape)[:, : x.shape[1]]
