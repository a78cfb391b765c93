"""A grouped matrix product for a stack of experts.

A program takes one expert and loops over the rows that were routed to it. So the grid does not depend on the
routing, the host never reads it, and no expert is copied. An expert gets few rows and so waits for memory:
FP8 ones are widened on every card, and their inputs are not rounded.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.linear import fp8
from tokenwire_server.runners.torch.operations import Routing

_FEW_ROWS, MANY_ROWS = 16, 64  # in a tile, by how many an expert gets on average
_OUTPUT_TILE, _STAGES = tl.constexpr(64), tl.constexpr(3)
_INPUT_TILE_BYTES = 256


@triton.jit
def _grouped_linear(
    x: tl.tensor,
    y: tl.tensor,
    stack: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROW_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    first, end = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
    outputs = (tl.program_id(0) * _OUTPUT_TILE + tl.arange(0, _OUTPUT_TILE))[None, :]
    matrix = stack + expert.to(tl.int64) * EXPERT_STRIDE + outputs * OUTPUT_STRIDE
    for start in range(first, end, ROW_TILE):
        places = (start + tl.arange(0, ROW_TILE))[:, None]
        real = places < end
        rows = tl.load(order + places, real, other=0).to(tl.int32)
        source = x + rows * INPUTS
        total = tl.zeros([ROW_TILE, _OUTPUT_TILE], tl.float32)
        for offset in tl.range(0, INPUTS, INPUT_TILE, num_stages=_STAGES):  # so that scales are prefetched
            columns = offset + tl.arange(0, INPUT_TILE)
            inputs = tl.load(source + columns[None, :], real & (columns < INPUTS)[None, :], other=0.0)
            mask = (columns < INPUTS)[:, None] & (outputs < OUTPUTS)
            weights = tl.load(matrix + columns[:, None] * INPUT_STRIDE, mask, other=0)
            if scales is None:
                total = tl.dot(inputs, weights, total, input_precision="ieee")
            else:
                at = (expert * OUTPUTS + outputs) * ((INPUTS + BLOCK - 1) // BLOCK) + offset // BLOCK
                factors = tl.load(scales + at, outputs < OUTPUTS, other=0.0) * fp8.WIDENED_UNIT
                total += tl.dot(inputs, fp8.widened(weights, inputs.dtype), input_precision="ieee") * factors
        tl.store(y + rows * OUTPUTS + outputs, total, real & (outputs < OUTPUTS))


def grouped_linear(x: Tensor, stack: Tensor | Fp8, routing: Routing) -> Tensor:
    """Each row of `x` times its expert's matrix. `stack` is [experts, outputs, inputs], with any strides."""
    input_tile = block = _INPUT_TILE_BYTES // x.itemsize
    scales = None
    if isinstance(stack, Fp8):
        scales, block, stack = stack.scales.contiguous(), stack.block, stack.codes
    (experts, outputs, inputs), rows = stack.shape, len(x)
    y, row_tile = x.new_empty(rows, outputs), _FEW_ROWS if rows <= experts * _FEW_ROWS else MANY_ROWS
    # Widening a tall tile needs more registers.
    is_tight = scales is not None and row_tile == MANY_ROWS
    options = {"num_warps": 8, "maxnreg": launching.ALL_REGISTERS} if is_tight else {"num_warps": 4}
    launching.launch(
        _grouped_linear,
        (triton.cdiv(outputs, _OUTPUT_TILE.value), experts),
        *(x.contiguous(), y, stack, scales, routing.order, routing.ends),
        INPUTS=inputs,
        OUTPUTS=outputs,
        **dict(zip(("EXPERT_STRIDE", "OUTPUT_STRIDE", "INPUT_STRIDE"), stack.stride(), strict=True)),
        BLOCK=block,
        ROW_TILE=row_tile,
        INPUT_TILE=min(input_tile, block),
        **options,
    )
    return y
