"""A linear layer on 4-bit weights. Each tile is dequantized in registers, so no dense matrix is written."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.runners.torch.kernels import launching


@dataclass(frozen=True)
class FourBit:
    """A matrix as nf4 or fp4, which have `values`, or as int4, which has `zeros`.

    See `Quantized` and `Int4` for the two layouts.
    """

    codes: Tensor  # two to a byte, row by row, under any shape and type
    scales: Tensor  # [outputs, blocks]; a block is a power of two, or the whole row
    values: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scales), 2 * self.codes.nbytes // len(self.scales)


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int


# Narrow tiles of outputs keep every SM busy without split-K. Wide ones read the inputs fewer times.
TILINGS = (Tiling(16, 32, 256, 4), Tiling(32, 32, 128, 4), Tiling(64, 64, 128, 4), Tiling(128, 128, 64, 8))


@triton.jit(do_not_specialize=["row_count"])
def _four_bit_linear(
    x: tl.tensor,
    y: tl.tensor,
    row_count: tl.tensor,
    output_count: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    """Computes the transpose of y: the weights are then the operand that tensor cores take from registers."""
    rows = tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE)
    outputs = (tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE))[:, None]
    real = outputs < output_count
    total = tl.zeros([OUTPUT_TILE, ROW_TILE], tl.float32)
    if values is not None:  # held here, since a load for each weight would be pipelined as a copy for each
        table = tl.load(values + tl.arange(0, 16))
    for tile in range((INPUTS + INPUT_TILE - 1) // INPUT_TILE):
        pairs = (tile * (INPUT_TILE // 2) + tl.arange(0, INPUT_TILE // 2))[None, :]
        packed = tl.load(codes + outputs * (INPUTS // 2) + pairs, real & (pairs < INPUTS // 2), other=0)
        blocks = (tile * INPUT_TILE // BLOCK + tl.arange(0, TILE_BLOCKS))[None, :]
        at, mask = outputs * (INPUTS // BLOCK) + blocks, real & (blocks < INPUTS // BLOCK)
        if values is not None:
            nibbles = tl.reshape(tl.join(packed >> 4, packed & 15), (OUTPUT_TILE * INPUT_TILE,))
            numbers = tl.gather(table, nibbles.to(tl.int32), 0)
        else:
            numbers = tl.join(packed & 15, packed >> 4).to(tl.float32)
        weights = tl.reshape(numbers, (OUTPUT_TILE, TILE_BLOCKS, INPUT_TILE // TILE_BLOCKS))
        if zeros is not None:
            weights -= tl.load(zeros + at, mask, other=0).to(tl.float32)[:, :, None]
        weights *= tl.load(scales + at, mask, other=0.0).to(tl.float32)[:, :, None]
        columns = (tile * INPUT_TILE + tl.arange(0, INPUT_TILE))[None, :]
        wanted = (rows < row_count)[:, None] & (columns < INPUTS)
        inputs = tl.load(x + rows[:, None] * INPUTS + columns, wanted, other=0.0)
        rounded = tl.reshape(weights, (OUTPUT_TILE, INPUT_TILE)).to(inputs.dtype)
        total = tl.dot(rounded, tl.trans(inputs), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + outputs, real, other=0.0)
    tl.store(y + rows[None, :] * output_count + outputs, total, real & (rows < row_count)[None, :])


def linear(weight: FourBit, bias: Tensor | None, tiling: Tiling, x: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    x = x.to(weight.scales.device)
    x = x.contiguous() if weight.order is None else x.index_select(-1, weight.order)
    y, rows = x.new_empty(*x.shape[:-1], outputs), x.numel() // inputs
    block = inputs // weight.scales.shape[1]
    # float32 has no tensor cores at full precision, and a large tile of it would not fit shared memory.
    input_tile = tiling.inputs if x.itemsize == 2 else 32
    launching.launch(
        _four_bit_linear,
        (triton.cdiv(rows, tiling.rows), triton.cdiv(outputs, tiling.outputs)),
        *(x, y, rows, outputs, weight.codes.data.view(torch.uint8), weight.scales),
        *(weight.values, weight.zeros, bias),
        INPUTS=inputs,
        BLOCK=block,
        TILE_BLOCKS=1 if block == inputs else max(1, input_tile // block),
        ROW_TILE=tiling.rows,
        OUTPUT_TILE=tiling.outputs,
        INPUT_TILE=input_tile,
        num_warps=tiling.warps,
        num_stages=3,
    )
    return y
