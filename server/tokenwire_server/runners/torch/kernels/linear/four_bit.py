"""4-bit weights: their layout for the tensor cores, and how a tile of them is dequantized in registers.

An H100 has time for about five instructions on each weight that its memory delivers. So a 16-bit model
dequantizes in PTX, from codes that are repacked so that a thread reads just those that the tensor cores take
from it. float32, and blocks of under 32 weights, take plain Triton on the codes as they were saved.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.models.weights.bnb import Quantized
from tokenwire_server.models.weights.int4 import Int4, pack_nibbles, unpack_nibbles
from tokenwire_server.runners.torch.kernels.linear import four_bit_ptx as ptx

# Four threads share a row. Of a run of 32 inputs, thread t takes 2t and 2t + 1 of each 8: a word of codes.
_RUN = 32
_GROUP = 128  # inputs that are shuffled together, so that a thread's four words lie side by side
_LARGEST_BLOCK = 64  # so that a group has 4 bytes of scales, the least that an asynchronous copy takes
_SLICE_BYTES = 2**25  # of codes that are shuffled at once, which bounds the temporaries
_LOOKUP_BF16, _LOOKUP_F16 = (tl.constexpr(ptx.lookup(kind)) for kind in ("bf16", "f16"))
_UNIFORM_BF16, _UNIFORM_F16 = (tl.constexpr(ptx.uniform(kind)) for kind in ("bf16", "f16"))
_LOOKUP_OPERANDS, _UNIFORM_OPERANDS = tl.constexpr(ptx.LOOKUP_OPERANDS), tl.constexpr(ptx.UNIFORM_OPERANDS)


@dataclass(frozen=True)
class FourBit:
    """A 4-bit matrix as the kernel reads it: repacked, if the PTX covers it in the model's dtype."""

    matrix: Quantized | Int4  # a block is a power of two, or the whole row
    # nf4's or fp4's values. Once repacked, their low bytes and then their high bytes, twice over.
    table: Tensor | None
    group: int = 0  # the inputs that are shuffled together; 0 unless it is repacked

    @classmethod
    def of(cls, saved: Quantized | Int4, dtype: torch.dtype) -> Self:
        block, table = block_of(saved), saved.values if isinstance(saved, Quantized) else None
        by_block = {
            name: getattr(saved, name).contiguous() for name in ("scales", "zeros") if hasattr(saved, name)
        }
        if dtype.itemsize != 2 or block % _RUN:
            return cls(replace(saved, codes=saved.codes.contiguous(), **by_block), table)
        repeats, group = block // math.gcd(block, _LARGEST_BLOCK), math.gcd(2 * saved.codes.shape[1], _GROUP)
        by_block = {name: part.to(dtype).repeat_interleave(repeats, 1) for name, part in by_block.items()}
        if table is not None:
            table = table.to(dtype).view(torch.uint8).view(16, 2).T.flatten().repeat(2).view(torch.int32)
        return cls(
            replace(saved, codes=_shuffled(saved, group, lambda order: order), **by_block), table, group
        )

    def saved(self) -> Quantized | Int4:
        """The matrix with its codes back in the checkpoint's order. Its scales stay rounded."""
        matrix = self.matrix
        return replace(matrix, codes=_shuffled(matrix, self.group, torch.argsort)) if self.group else matrix


def block_of(matrix: Quantized | Int4) -> int:
    return 2 * matrix.codes.shape[1] // matrix.scales.shape[1]


def _shuffled(matrix: Quantized | Int4, group: int, direction: Callable[[Tensor], Tensor]) -> Tensor:
    inputs, codes = (
        torch.arange(group).view(-1, 4, 4, 2),
        matrix.codes,
    )  # by run, pair, thread, place in the pair
    # For each repacked nibble, the saved one. bitsandbytes saves a byte's high nibble first.
    sources = inputs.permute(2, 0, 3, 1) if isinstance(matrix, Int4) else inputs.permute(2, 0, 1, 3) ^ 1
    index = direction(sources.flatten()).to(codes.device)
    result, rows = codes.new_empty(codes.shape), max(1, _SLICE_BYTES // codes.shape[1])
    for old, new in zip(codes.split(rows), result.split(rows), strict=True):
        new.copy_(pack_nibbles(unpack_nibbles(old).view(-1, group)[:, index]).view_as(new))
    return result


@triton.jit
def load_table(values: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, ...]:
    """nf4's or fp4's values, to be held through the loop."""
    if GROUP:
        # Odd threads read the second copy. A table that ptxas knows to be uniform goes to registers that
        # `prmt` cannot read, and is then moved out again for each weight.
        at = values + tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1) % 2 * 8
        table = (
            tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3),
            tl.load(at + 4), tl.load(at + 5), tl.load(at + 6), tl.load(at + 7),
        )  # fmt: skip
    else:
        table = (tl.load(values + tl.arange(0, 16)),)  # type: ignore[assignment]
    return table


@triton.jit
def inside(positions: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The mask of a tile's positions in a row. It costs nothing if the row is of whole tiles."""
    return (positions < COUNT) | (COUNT % TILE == 0)


@triton.jit
def _per_block(
    part: tl.tensor,
    outputs: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    COPIES: tl.constexpr,
) -> tl.tensor:
    """A tile's scales or zeros, as [outputs, copies x blocks]."""
    blocks = (start // BLOCK + tl.arange(0, COPIES * TILE_BLOCKS) % TILE_BLOCKS)[None, :]
    mask = inside(blocks, INPUTS // BLOCK, TILE_BLOCKS)
    return tl.load(part + outputs[:, None] * (INPUTS // BLOCK) + blocks, mask, other=0)


@triton.jit
def saved_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    table: tl.tuple,
    outputs: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> tl.tensor:
    """The weights of those outputs for the inputs from `start`, in float32."""
    height: tl.constexpr = outputs.shape[0]
    blocks: tl.constexpr = 1 if BLOCK == INPUTS else (INPUT_TILE + BLOCK - 1) // BLOCK
    pairs = (start // 2 + tl.arange(0, INPUT_TILE // 2))[None, :]
    packed = tl.load(codes + outputs[:, None] * (INPUTS // 2) + pairs, pairs < INPUTS // 2, other=0)
    if zeros is None:
        nibbles = tl.reshape(tl.join(packed >> 4, packed & 15), (height * INPUT_TILE,))
        numbers = tl.gather(table[0], nibbles.to(tl.int32), 0)
    else:
        numbers = tl.join(packed & 15, packed >> 4).to(tl.float32)
    weights = tl.reshape(numbers, (height, blocks, INPUT_TILE // blocks))
    if zeros is not None:
        weights -= _per_block(zeros, outputs, start, INPUTS, BLOCK, blocks, 1).to(tl.float32)[:, :, None]
    weights *= _per_block(scales, outputs, start, INPUTS, BLOCK, blocks, 1).to(tl.float32)[:, :, None]
    return tl.reshape(weights, (height, INPUT_TILE))


@triton.jit
def _dealt(lines: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """The output that each line of a load is for. A load deals 8 lines to a warp, and a product 16."""
    return (
        lines // (16 * WARPS) * (16 * WARPS)
        + lines // 8 % WARPS * 16
        + lines // (8 * WARPS) % 2 * 8
        + lines % 8
    )


@triton.jit
def _per_word(
    part: tl.tensor,
    outputs: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """A tile's scales or zeros, in the shape of its words."""
    height: tl.constexpr = outputs.shape[0]
    groups: tl.constexpr = INPUT_TILE // GROUP
    # Triton prefetches a load only if each thread has 4 bytes of it.
    copies: tl.constexpr = 2 if height * (INPUT_TILE // BLOCK) < 64 * WARPS else 1
    tile = _per_block(part, outputs, start, INPUTS, BLOCK, INPUT_TILE // BLOCK, copies)
    tile = tl.permute(tl.reshape(tile, (height, copies, groups, GROUP // BLOCK)), (2, 0, 1, 3))
    tile = tile[:, :, :, None, :, None]  # a reshape would hand this load's layout on to the words
    tile = tl.broadcast_to(tile, (groups, height, copies, 4 // copies, GROUP // BLOCK, BLOCK // 32))
    return tl.reshape(tile, (groups * height, GROUP // 8))


@triton.jit
def repacked_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    table: tl.tuple,
    first_output: tl.tensor,
    start: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """The weights of a tile, in the type of the scales.

    Triton would carry them to the tensor cores through shared memory. The words are loaded in such a shape
    that each weight is in the right thread already, and the permutation at the end moves nothing.
    """
    groups: tl.constexpr = INPUT_TILE // GROUP
    lines = tl.arange(0, groups * OUTPUT_TILE)[:, None]
    line_outputs = tl.minimum(first_output + _dealt(lines % OUTPUT_TILE, WARPS), OUTPUTS - 1)
    line_groups = start // GROUP + lines // OUTPUT_TILE
    at = (
        codes
        + (line_outputs * (INPUTS // GROUP) + line_groups) * (GROUP // 8)
        + tl.arange(0, GROUP // 8)[None, :]
    )
    words = tl.load(at, inside(line_groups, INPUTS // GROUP, groups), other=0)
    outputs = tl.minimum(first_output + _dealt(tl.arange(0, OUTPUT_TILE), WARPS), OUTPUTS - 1)
    scale = _per_word(scales, outputs, start, INPUTS, BLOCK, GROUP, INPUT_TILE, WARPS)
    kind: tl.constexpr = scales.dtype.element_ty
    if zeros is None:
        a, b, c, d, e, f, g, h = tl.inline_asm_elementwise(
            _LOOKUP_BF16 if kind == tl.bfloat16 else _LOOKUP_F16, _LOOKUP_OPERANDS,
            [words, scale, table[0], table[1], table[2], table[3], table[4], table[5], table[6], table[7]],
            [tl.int16] * 8, True, 1,
        )  # fmt: skip
    else:
        zero = _per_word(zeros, outputs, start, INPUTS, BLOCK, GROUP, INPUT_TILE, WARPS)
        a, b, c, d, e, f, g, h = tl.inline_asm_elementwise(
            _UNIFORM_BF16 if kind == tl.bfloat16 else _UNIFORM_F16, _UNIFORM_OPERANDS,
            [words, scale, zero], [tl.int16] * 8, True, 1,
        )  # fmt: skip
    weights = tl.join(tl.join(tl.join(a, e), tl.join(c, g)), tl.join(tl.join(b, f), tl.join(d, h)))
    # By group; by the four parts of a line that `_dealt` swaps; by thread, run, pair and place in the pair.
    weights = tl.reshape(weights, (groups, OUTPUT_TILE // (16 * WARPS), 2, WARPS, 8, 4, GROUP // 32, 4, 2))
    weights = tl.reshape(tl.permute(weights, (1, 3, 2, 4, 0, 6, 7, 5, 8)), (OUTPUT_TILE, INPUT_TILE))
    # A copy that hides the joins. For Ampere, Triton 3.6 would take them for a sign of 8-bit weights, and
    # deal the inputs to threads in fours.
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [weights], scales.dtype.element_ty, False, 2)
