"""Batched multi-LoRA: a shrink and an expand kernel add each row's adapter to a linear layer's output.

That is two launches however many adapters there are, and for up to three layers that share their input. The
kernels find an adapter's weights through a pointer table, so adapters of any rank load and unload without
being copied into a stacked tensor, and a CUDA graph can serve an adapter that was loaded after its capture.

A graph's table has room for a tile a row, and most of it is padding. So the grid is bounded, and each program
takes pieces of work in turn until it comes to the padding.

On a stack of experts each row has an expert of its own, so a program takes one row of its tile (BGMV).
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.runners.torch.kernels import launching

TILE_ROWS = 16
_ROWS, _RANKS = tl.constexpr(TILE_ROWS), tl.constexpr(16)
# Split-K, since one row is too little work to fill a GPU. The layer's width alone decides the splits,
# so a row's result does not depend on its batch.
_MAX_SPLITS = tl.constexpr(16)
_INPUT_TILE, _OUTPUT_TILE = tl.constexpr(128), tl.constexpr(128)
_PROGRAMS = 1024  # several for each SM
MOST_LAYERS = 3  # in one launch
_RANK, _DOWN, _UP, _GAIN, _SHIFT, _ENTRY = map(tl.constexpr, range(6))


def directory(updates: Sequence[LowRank | None]) -> NDArray[np.int64]:
    """An adapter's pointer table: each layer's rank and addresses, or 0. The updates must outlive it."""
    entries = np.zeros((len(updates), _ENTRY.value), np.int64)
    for entry, update in zip(entries, updates, strict=True):
        if update:
            parts = (update.down, update.up, update.gain, update.shift)
            entry[:] = update.rank, *(0 if part is None else part.data_ptr() for part in parts)
    return entries


@triton.jit
def _is_used(tiles: tl.tensor, index: tl.tensor, tile_count: tl.tensor) -> tl.tensor:
    return tl.load(tiles + 3 * index + 1, index < tile_count, other=0) > 0


@triton.jit
def _tile(
    tile: tl.tensor, layer: tl.tensor, experts: tl.tensor, tokens: tl.tensor, STACKED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows, their mask, their adapter's table entry for the layer, its rank, their expert."""
    first, end = tl.load(tile).to(tl.int32), tl.load(tile + 1).to(tl.int32)
    entry = tl.load(tile + 2).to(tl.pointer_type(tl.int64)) + layer * _ENTRY
    expert = 0
    if STACKED:
        start = tl.program_id(1) // _ROWS * tokens  # the first row of this top-k choice
        first += start + tl.program_id(1) % _ROWS
        end = tl.minimum(start + end, first + 1)
        expert = tl.load(experts + first, first < end, other=0).to(tl.int32)
    rows = first + tl.arange(0, _ROWS)
    return rows, rows < end, entry, tl.load(entry + _RANK, first < end, other=0).to(tl.int32), expert


@triton.jit
def _own(first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    """Of three arguments, one for each layer in the launch, the one for this program's layer."""
    return tl.where(tl.program_id(2) == 0, first, tl.where(tl.program_id(2) == 1, second, third))


@triton.jit
def _parts_of(rows: tl.tensor, splits: tl.tensor, max_rank: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """Offsets into the partial sums, which are [rows, layers, splits, rank]."""
    return ((rows * tl.num_programs(2) + tl.program_id(2)) * SPLITS + splits) * max_rank


@triton.jit
def _floats(address: tl.tensor) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)


@triton.jit(do_not_specialize=["tile_count", "layer_0", "layer_1", "layer_2", "tokens"])
def _shrink(
    x: tl.tensor,
    parts: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    layer_0: tl.tensor,
    layer_1: tl.tensor,
    layer_2: tl.tensor,
    max_rank: tl.tensor,
    experts: tl.tensor,
    tokens: tl.tensor,
    STACKED: tl.constexpr,
    SPLITS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLIT_INPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    work, layer = tl.program_id(0), _own(layer_0, layer_1, layer_2)
    while _is_used(tiles, work // SPLITS, tile_count):
        rows, real, entry, rank, expert = _tile(tiles + 3 * (work // SPLITS), layer, experts, tokens, STACKED)
        part = _parts_of(rows, work % SPLITS, max_rank, SPLITS)
        down = _floats(tl.load(entry + _DOWN, rank > 0, other=0)) + expert * rank * INPUTS
        for first_rank in range(0, rank, _RANKS):
            ranks = first_rank + tl.arange(0, _RANKS)
            total = tl.zeros([_ROWS, _RANKS], tl.float32)
            for offset in range(0, SPLIT_INPUTS, _INPUT_TILE):
                columns = (work % SPLITS * SPLIT_INPUTS + offset + tl.arange(0, _INPUT_TILE))[None, :]
                inputs = tl.load(
                    x + rows[:, None] * INPUTS + columns, real[:, None] & (columns < INPUTS), 0.0
                )
                mask = (ranks < rank)[:, None] & (columns < INPUTS)
                weights = tl.load(down + ranks[:, None] * INPUTS + columns, mask, other=0.0)
                total += tl.dot(inputs.to(tl.float32), tl.trans(weights), input_precision=PRECISION)
            tl.store(parts + part[:, None] + ranks[None, :], total, real[:, None])
        work += tl.num_programs(0)


@triton.jit(do_not_specialize=["tile_count", "layer_0", "layer_1", "layer_2", "tokens"])
def _expand(
    y_0: tl.tensor,
    y_1: tl.tensor,
    y_2: tl.tensor,
    width_0: tl.tensor,
    width_1: tl.tensor,
    width_2: tl.tensor,
    y_stride: tl.tensor,
    parts: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    layer_0: tl.tensor,
    layer_1: tl.tensor,
    layer_2: tl.tensor,
    max_rank: tl.tensor,
    experts: tl.tensor,
    tokens: tl.tensor,
    STACKED: tl.constexpr,
    SPLITS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    y, width, layer = _own(y_0, y_1, y_2), _own(width_0, width_1, width_2), _own(layer_0, layer_1, layer_2)
    work, strips = tl.program_id(0), tl.cdiv(width, _OUTPUT_TILE)
    while _is_used(tiles, work // strips, tile_count):
        rows, real, entry, rank, expert = _tile(tiles + 3 * (work // strips), layer, experts, tokens, STACKED)
        if rank > 0:
            columns = work % strips * _OUTPUT_TILE + tl.arange(0, _OUTPUT_TILE)
            up = _floats(tl.load(entry + _UP)) + expert * width * rank
            splits = tl.arange(0, _MAX_SPLITS)[:, None, None]
            part = parts + _parts_of(rows[None, :, None], splits, max_rank, SPLITS)
            written = (splits < SPLITS) & real[None, :, None]
            update = tl.zeros([_ROWS, _OUTPUT_TILE], tl.float32)
            for first_rank in range(0, rank, _RANKS):
                ranks = (first_rank + tl.arange(0, _RANKS))[None, :]
                low = tl.sum(tl.load(part + ranks[None, :, :], written, other=0.0), 0)
                mask = (columns < width)[:, None] & (ranks < rank)
                weights = tl.load(up + columns[:, None] * rank + ranks, mask, other=0.0)
                update += tl.dot(low, tl.trans(weights), input_precision=PRECISION)
            outputs = y + rows[:, None].to(tl.int64) * y_stride + columns[None, :]
            mask = real[:, None] & (columns < width)[None, :]
            result = tl.load(outputs, mask, other=0.0).to(tl.float32) + update
            gain, shift = tl.load(entry + _GAIN), tl.load(entry + _SHIFT)
            if gain != 0:
                result *= tl.load(_floats(gain) + columns, columns < width)[None, :]
            if shift != 0:
                result += tl.load(_floats(shift) + columns, columns < width)[None, :]
            tl.store(outputs, result, mask)
        work += tl.num_programs(0)


def apply(
    x: Tensor, outputs: Mapping[int, Tensor], tiles: Tensor, max_rank: int, experts: Tensor | None
) -> None:
    """Add the adapters to up to MOST_LAYERS outputs, by layer number. They are column ranges of one tensor.

    A tile is a first row, an end row and the address of their adapter's `directory`. Tiles of zeros may
    follow. On a stack, `experts` is [top k, tokens] with a row for each, and the tiles are of the tokens.
    """
    layers = [
        *outputs,
        *[min(outputs)] * (MOST_LAYERS - len(outputs)),
    ]  # one compiled kernel serves any count
    y, *_ = ys = [outputs[layer] for layer in layers]
    widths = [each.shape[1] for each in ys]
    max_rank, inputs = triton.cdiv(max_rank, _RANKS.value) * _RANKS.value, x.shape[1]
    split_inputs = triton.cdiv(inputs, _MAX_SPLITS.value * _INPUT_TILE.value) * _INPUT_TILE.value
    splits = triton.cdiv(inputs, split_inputs)
    parts = x.new_empty(len(x), len(outputs), splits, max_rank, dtype=torch.float32)
    routing = (tiles, 0) if experts is None else (experts, experts.shape[1])  # unread without a stack
    shared = (parts, tiles, len(tiles), *layers, max_rank, *routing)
    per_tile = 1 if experts is None else len(experts) * TILE_ROWS
    precision = "ieee" if y.dtype == torch.float32 else "tf32"  # tf32 is as precise as a 16-bit output
    options = {"STACKED": experts is not None, "SPLITS": splits, "PRECISION": precision}
    grid = (min(len(tiles) * splits, _PROGRAMS), per_tile, len(outputs))
    launching.launch(_shrink, grid, x, *shared, INPUTS=inputs, SPLIT_INPUTS=split_inputs, **options)
    grid = (min(len(tiles) * triton.cdiv(max(widths), _OUTPUT_TILE.value), _PROGRAMS), per_tile, len(outputs))
    # No pipelining: the loop mostly runs once, and prefetching the partial sums would fill shared memory.
    launching.launch(_expand, grid, *ys, *widths, y.stride(0), *shared, num_stages=1, **options)
