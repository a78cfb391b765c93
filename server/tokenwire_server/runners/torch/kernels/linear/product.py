"""A linear layer on quantized or dense weights, whose result for a row does not depend on the other rows.

The inputs are cut into splits by the matrix's shape alone. Each split is summed from zero in the order of its
inputs, and the splits are then added in order. With few rows each split has a program, and the last one to
finish adds them up. With many rows one program takes them in turn.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.models import gpu
from tokenwire_server.models.weights import Weight
from tokenwire_server.models.weights.bnb import Quantized
from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.models.weights.int4 import Int4
from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.linear import fp8
from tokenwire_server.runners.torch.kernels.linear.four_bit import (
    FourBit,
    block_of,
    inside,
    load_table,
    repacked_tile,
    saved_tile,
)


class Tiling(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int
    spread: bool = True  # whether each split has a program
    inputs: int = 128  # the K tile of repacked weights. At 256, Triton 3.6 waits for each Hopper product


# Tilings, by the fewest rows that each serves. Each tile of outputs reads all rows from L2, so more rows want
# wider tiles. Only Hopper has the shared memory for a tile of 128 rows.
TILINGS = {
    1: Tiling(16, 64, 4, 6),
    17: Tiling(32, 128, 4, 4),
    33: Tiling(64, 128, 8, 3),
    257: Tiling(64, 128, 8, 3, spread=False),
}
HOPPER_TILINGS = TILINGS | {
    33: Tiling(64, 128, 8, 4),
    65: Tiling(128, 128, 8, 3),
    257: Tiling(128, 128, 8, 3, spread=False),
}
PROGRAMS = 256  # split-K aims at this many programs with the smallest tiles: two for each SM of an H100
_SMALLEST = TILINGS[1]
_SPLIT_STEP, _SHORTEST_SPLIT = 256, 512  # in inputs; every tile's width divides the step
_OTHER_TILE_BYTES = 128  # a tile's bytes of each row of x, where weights are not repacked and take more room


@triton.jit
def _finish(
    total: tl.tensor,
    y: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    at: tl.tensor,
    real: tl.tensor,
) -> None:
    if gains is not None:
        total *= tl.load(gains + outputs)[:, None]
    if bias is not None:
        total += tl.load(bias + outputs).to(tl.float32)[:, None]
    tl.store(y + at, total, real)


@triton.jit(do_not_specialize=["row_count"])
def _product(
    x: tl.tensor,
    y: tl.tensor,
    row_count: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    zeros: tl.tensor,
    gains: tl.tensor,
    fp8_scales: tl.tensor,
    input_scales: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_INPUTS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes the transpose of y: the weights are then the operand that tensor cores take from registers."""
    rows = tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE)
    first_output = tl.program_id(1) * OUTPUT_TILE
    places = first_output + tl.arange(0, OUTPUT_TILE)
    outputs = tl.minimum(places, OUTPUTS - 1)  # so that loads need no mask for them
    table = None if values is None else load_table(values, GROUP)
    turns: tl.constexpr = SPLITS if partials is None else 1
    total = tl.zeros([OUTPUT_TILE, ROW_TILE], tl.float32)
    for turn in range(turns):
        first = (tl.program_id(2) + turn) * SPLIT_INPUTS
        part = tl.zeros([OUTPUT_TILE, ROW_TILE], tl.float32)
        for start in tl.range(first, tl.minimum(first + SPLIT_INPUTS, INPUTS), INPUT_TILE, num_stages=STAGES):
            columns = (start + tl.arange(0, INPUT_TILE))[None, :]
            wanted = inside(columns, INPUTS, INPUT_TILE)
            if scales is None:
                tile = tl.load(weights + outputs[:, None].to(tl.int64) * INPUTS + columns, wanted, other=0)
            elif GROUP:
                tile = repacked_tile(
                    weights, scales, zeros, table, first_output, start,
                    OUTPUTS, INPUTS, BLOCK, GROUP, OUTPUT_TILE, INPUT_TILE, WARPS,
                )  # fmt: skip
            else:
                tile = saved_tile(weights, scales, zeros, table, outputs, start, INPUTS, BLOCK, INPUT_TILE)
            inputs = tl.load(x + rows[:, None] * INPUTS + columns, wanted & (rows < row_count)[:, None], 0.0)
            if fp8_scales is None:
                part = tl.dot(tile.to(inputs.dtype), tl.trans(inputs), part, input_precision="ieee")
            else:
                factors = tl.load(fp8_scales + start // BLOCK * OUTPUTS + outputs)[:, None]
                if input_scales is not None:
                    scale_places = fp8.scale_places(start // INPUT_TILE, rows, row_count)
                    factors *= tl.load(input_scales + scale_places)[None, :]
                part += fp8.tile_product(tile, tl.trans(inputs), factors)
        total = part if turns == 1 else total + part
    origin = (tl.program_id(0) * ROW_TILE).to(tl.int64) * OUTPUTS
    at = tl.arange(0, ROW_TILE)[None, :] * OUTPUTS + places[:, None]
    real = (places < OUTPUTS)[:, None] & (rows < row_count)[None, :]
    if partials is None:
        _finish(total, y + origin, gains, bias, outputs, at, real)
    else:
        partials += origin
        tl.store(partials + tl.program_id(2) * row_count * OUTPUTS + at, total, real)
        tl.debug_barrier()  # one thread announces the stores of all
        counter = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(counter, 1, sem="acq_rel") == SPLITS - 1:
            tl.store(counter, 0)
            total = tl.zeros([OUTPUT_TILE, ROW_TILE], tl.float32)
            for split in tl.range(SPLITS, loop_unroll_factor=max(1, 64 // ROW_TILE)):
                total += tl.load(partials + split * row_count * OUTPUTS + at, real, 0.0, cache_modifier=".cg")
            _finish(total, y + origin, gains, bias, outputs, at, real)


class Product:
    """x times the transpose of a weight, plus a bias. Its launches must not overlap: they share counters."""

    def __init__(
        self,
        weight: Tensor | Quantized | Int4 | Fp8,
        bias: Tensor | None,
        dtype: torch.dtype,
        programs: int = PROGRAMS,
    ) -> None:
        """`dtype` is that of the rows that it will be given."""
        self.bias, self._order = bias, weight.order if isinstance(weight, Int4) else None
        self._block, self._group, self._input_tile = 0, 0, _OTHER_TILE_BYTES // dtype.itemsize
        self._fp8_scales: Tensor | None = None  # [blocks, outputs], so that a tile's lie side by side
        self.rounded_inputs = 0  # if inputs are rounded to FP8, how many of a row share a scale
        self.matrix: Callable[[], Weight]
        # The kernel's weights, scales, values, zeros and gains.
        self._parts: tuple[Tensor | None, ...]
        if isinstance(weight, Tensor):
            codes, self.matrix = weight.contiguous(), lambda: weight
            self._parts, self.shape = (codes, None, None, None, None), codes.shape
        elif isinstance(weight, Quantized) and weight.values is None:
            codes, self.matrix = weight.codes.contiguous(), lambda: weight
            self._parts, self.shape = (codes, None, None, None, weight.scales.contiguous()), codes.shape
        elif isinstance(weight, Fp8):
            codes, self._fp8_scales = weight.codes.contiguous(), weight.scales.T.contiguous()
            weight = replace(weight, scales=self._fp8_scales.T)
            self._parts, self.shape, self.matrix = (
                (codes, None, None, None, None),
                codes.shape,
                lambda: weight,
            )
            self._block, self._input_tile = weight.block, min(weight.block, self._input_tile)
            if weight.rounds_inputs and dtype.itemsize == 2 and gpu.has_fp8(codes.device):
                self.rounded_inputs = self._input_tile = min(weight.block, _OTHER_TILE_BYTES)
        else:
            four_bit = FourBit.of(weight, dtype)
            matrix, self.matrix = four_bit.matrix, four_bit.saved
            codes = matrix.codes.view(torch.int32) if four_bit.group else matrix.codes
            self._parts = (codes, matrix.scales, four_bit.table, getattr(matrix, "zeros", None), None)
            self.shape = torch.Size([len(codes), 2 * matrix.codes.shape[1]])
            self._block, self._group = block_of(matrix), four_bit.group
        self.device = codes.device
        self.tilings = HOPPER_TILINGS if gpu.is_hopper(self.device) else TILINGS
        outputs, inputs = self.shape
        tiles = triton.cdiv(outputs, _SMALLEST.outputs)
        splits = max(1, min(triton.next_power_of_2(triton.cdiv(programs, tiles)), inputs // _SHORTEST_SPLIT))
        self._split_inputs = triton.cdiv(inputs, splits * _SPLIT_STEP) * _SPLIT_STEP
        self.splits: int = triton.cdiv(inputs, self._split_inputs)
        # For each tile of y, the splits that have finished. The last of them puts it back to 0.
        most_tiles = tiles * triton.cdiv(max(TILINGS), _SMALLEST.rows)
        self._arrivals = torch.zeros(most_tiles, dtype=torch.int32, device=self.device)

    def __call__(self, x: Tensor) -> Tensor:
        return self.run(self.tiling_for(x.numel() // x.shape[-1]), x)

    def tiling_for(self, rows: int) -> Tiling:
        return self.tilings[max((fewest for fewest in self.tilings if fewest <= rows), default=1)]

    def run(self, tiling: Tiling, x: Tensor) -> Tensor:
        (outputs, inputs), parts, block, group = self.shape, self._parts, self._block, self._group
        y, rows = x.new_empty(*x.shape[:-1], outputs), x.numel() // inputs
        x = x if self._order is None else x.index_select(-1, self._order)
        spread = self.splits if tiling.spread else 1
        partials = x.new_empty(spread, rows, outputs, dtype=torch.float32) if spread > 1 else None
        x, input_scales = x.contiguous(), None
        if self.rounded_inputs:
            x, input_scales = fp8.round_inputs(x.view(rows, inputs), self.rounded_inputs)
        launching.launch(
            _product,
            (triton.cdiv(rows, tiling.rows), triton.cdiv(outputs, tiling.outputs), spread),
            *(x, y, rows, *parts, self._fp8_scales, input_scales, self.bias, partials, self._arrivals),
            OUTPUTS=outputs,
            INPUTS=inputs,
            BLOCK=block,
            GROUP=group,
            SPLITS=self.splits,
            SPLIT_INPUTS=self._split_inputs,
            ROW_TILE=tiling.rows,
            OUTPUT_TILE=tiling.outputs,
            INPUT_TILE=tiling.inputs if group else self._input_tile,
            WARPS=tiling.warps,
            # With a loop's own stages, Triton also prefetches what goes to no tensor core.
            STAGES=None if self._fp8_scales is None else tiling.stages,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return y
