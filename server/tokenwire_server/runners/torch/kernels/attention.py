"""Paged attention.

Prefill and decode share one inner loop, FlashAttention's online softmax. Decode is flash-decoding: each row's
context is split over several programs, and a second kernel merges the splits in order. A draft's rows
are decode rows too, and neighbouring ones share a tile and so one read of the context.

Batch-invariant attention always has the most splits, and prefill then goes through them too. The keys'
positions alone then decide the order of each sum, whichever kernel a row is in.

Inputs are [rows, heads, head size] and caches [slots, KV heads, head size], all contiguous. The query heads
that share a KV head (GQA) are rows of one tile, so that each key is read once for all of them.
Values may have another size than keys. A sink is one more score in the softmax, with no value.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.online_softmax import (
    NO_SCORE,
    attend,
    merged,
    normalized,
    nothing,
    used_splits,
)
from tokenwire_server.runners.torch.kernels.pages import Pages
from tokenwire_server.runners.torch.operations import Scoring

LARGEST_HEAD = 512
# An entry of decode's table is a row, and how many rows of its span come before it and after it.
DECODE_COLUMNS = 3
_ENTRY = tl.constexpr(DECODE_COLUMNS)
# A decode row's context is split until there are about this many programs: several for each SM.
_PROGRAMS = 2048
_MAX_SPLITS = 32
_MIN_SPLITS = 4  # with fewer splits, one long context would hold up a whole batch of short ones
_MERGED_AT_ONCE = tl.constexpr(8)  # splits whose loads are in flight together
# With two tiles each of keys and values in flight, a program fits a small GPU's 99 KiB of shared memory.
_KEY_TILE_BYTES = 16 * 2**10
_MIN_TILE = 16  # the smallest that tl.dot accepts
_NO_WINDOW = 2**30


@triton.jit
def _store_heads(
    output: tl.tensor, heads: tl.tensor, acc: tl.tensor, real: tl.tensor, VALUE: tl.constexpr
) -> None:
    columns = tl.arange(0, acc.shape[1])[None, :]
    tl.store(output + heads[:, None] * VALUE + columns, acc, real[:, None] & (columns < VALUE))


@triton.jit(do_not_specialize=["table_width", "window"])
def _prefill(
    query: tl.tensor,
    output: tl.tensor,
    sinks: tl.tensor,
    tiles: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    owners: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    SPLITS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    INVARIANT: tl.constexpr,
) -> None:
    first_row = tl.load(tiles + 2 * tl.program_id(0))
    end_row = tl.load(tiles + 2 * tl.program_id(0) + 1)
    tile_rows, columns = tl.arange(0, QUERY_TILE), tl.arange(0, HEAD_TILE)
    rows, row_heads = first_row + tile_rows // GROUP, tl.program_id(1) * GROUP + tile_rows % GROUP
    heads = rows * KV_HEADS * GROUP + row_heads
    mask = (rows < end_row)[:, None] & (columns < HEAD)[None, :]
    queries = tl.load(query + heads[:, None] * HEAD + columns[None, :], mask, other=0.0)
    query_lengths = tl.load(lengths + rows, rows < end_row, other=0)
    table = tables + tl.load(owners + first_row) * table_width
    first, end = tl.maximum(tl.load(lengths + first_row) - window, 0), tl.load(lengths + end_row - 1)
    total = nothing(QUERY_TILE, VALUE_TILE)
    for split in range(used_splits(end, SPLITS) if INVARIANT else 1):
        part = attend(
            queries, query_lengths, keys, values, table, first, end, split, SPLITS, scale, window,
            SOFTCAP, KV_HEADS, HEAD, VALUE, VALUE_TILE, KEY_TILE, INVARIANT,
        )  # fmt: skip
        total = merged(total, part) if INVARIANT else part
    _store_heads(output, heads, normalized(total, sinks, row_heads), rows < end_row, VALUE)


@triton.jit(do_not_specialize=["table_width", "window", "splits"])
def _decode(
    query: tl.tensor,
    split_outputs: tl.tensor,
    split_sums: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    owners: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    INVARIANT: tl.constexpr,
) -> None:
    entry = rows + tl.program_id(0) * _ENTRY
    row, before, after = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    length, followers = tl.load(lengths + row), tl.minimum(after, QUERY_TILE // GROUP - 1)
    end = length + followers
    used = used_splits(end, splits)
    # The programs of a tile's first row compute the whole tile.
    if (tl.program_id(2) < used) & (before % (QUERY_TILE // GROUP) == 0):
        tile_rows, columns = tl.arange(0, QUERY_TILE), tl.arange(0, HEAD_TILE)
        ahead = tile_rows // GROUP
        heads, real = (ahead * KV_HEADS + tl.program_id(1)) * GROUP + tile_rows % GROUP, ahead <= followers
        offsets = (row * KV_HEADS * GROUP + heads)[:, None] * HEAD + columns[None, :]
        queries = tl.load(query + offsets, real[:, None] & (columns < HEAD)[None, :], other=0.0)
        table = tables + tl.load(owners + row) * table_width
        query_lengths, first = length + ahead, tl.maximum(length - window, 0)
        for turn in range(tl.cdiv(used - tl.program_id(2), tl.num_programs(2)) if INVARIANT else 1):
            split = turn * tl.num_programs(2) + tl.program_id(2)
            acc, row_max, row_sum = attend(
                queries, query_lengths, keys, values, table, first, end, split, splits, scale, window,
                SOFTCAP, KV_HEADS, HEAD, VALUE, VALUE_TILE, KEY_TILE, INVARIANT,
            )  # fmt: skip
            at = (tl.program_id(0) * KV_HEADS * GROUP + heads) * splits + split
            _store_heads(split_outputs, at, acc, real, VALUE)
            tl.store(split_sums + 2 * at, row_max, real)
            tl.store(split_sums + 2 * at + 1, row_sum, real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    output: tl.tensor,
    sinks: tl.tensor,
    split_outputs: tl.tensor,
    split_sums: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    splits: tl.tensor,
    VALUE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0) * _ENTRY)
    used = used_splits(tl.load(lengths + row), splits)
    head, columns = tl.program_id(1) + tl.arange(0, 1), tl.arange(0, VALUE_TILE)[None, :]
    total = nothing(1, VALUE_TILE)
    for first in range(0, used, _MERGED_AT_ONCE):
        for offset in tl.static_range(_MERGED_AT_ONCE):
            split = first + offset + tl.arange(0, 1)
            at, real = (tl.program_id(0) * tl.num_programs(1) + head) * splits + split, split < used
            acc = tl.load(
                split_outputs + at[:, None] * VALUE + columns, real[:, None] & (columns < VALUE), 0.0
            )
            row_max = tl.load(split_sums + 2 * at, real, other=NO_SCORE)
            total = merged(total, (acc, row_max, tl.load(split_sums + 2 * at + 1, real, other=0.0)))
    _store_heads(output, row * tl.num_programs(1) + head, normalized(total, sinks, head), head >= 0, VALUE)


def _tile_for(size: int) -> int:
    return max(_MIN_TILE, int(triton.next_power_of_2(size)))


def _shape(query: Tensor, values: Tensor, scoring: Scoring) -> dict[str, Any]:
    head_tile, value_tile = _tile_for(query.shape[2]), _tile_for(values.shape[2])
    key_tile = min(64, _KEY_TILE_BYTES // (max(head_tile, value_tile) * query.itemsize))
    return {
        "SOFTCAP": float(scoring.softcap or 0),
        "GROUP": query.shape[1] // values.shape[1],
        "KV_HEADS": values.shape[1],
        "HEAD": query.shape[2],
        "HEAD_TILE": head_tile,
        "VALUE": values.shape[2],
        "VALUE_TILE": value_tile,
        "KEY_TILE": max(key_tile, _MIN_TILE),
        "INVARIANT": scoring.batch_invariant,
        "num_warps": 4 if max(head_tile, value_tile) <= 128 else 8,
        "num_stages": 2 if key_tile >= _MIN_TILE else 1,
    }


def _query_tile(query: Tensor, keys: Tensor) -> int:
    # A large tile spills registers with the widest heads, and in float32, which has no tensor cores.
    large = query.itemsize == 2 and query.shape[2] <= LARGEST_HEAD // 2
    return max(64 if large else _MIN_TILE, _tile_for(query.shape[1] // keys.shape[1]))


def rows_in_a_tile(query: Tensor, keys: Tensor) -> int:
    return _query_tile(query, keys) // (query.shape[1] // keys.shape[1])


def prefill(
    query: Tensor, output: Tensor, tiles: Tensor, keys: Tensor, values: Tensor, pages: Pages, scoring: Scoring
) -> None:
    """Attention for prefill rows, written to `output`.

    A tile is the first and the end row of up to `rows_in_a_tile` rows of one sequence.
    """
    shape = _shape(query, values, scoring)
    # A key tile over 32 spills registers on Ampere, but batch invariance needs the same one as decode.
    if shape["HEAD_TILE"] >= 64 and not scoring.batch_invariant:
        shape["KEY_TILE"] = min(shape["KEY_TILE"], 32)
    launching.launch(
        _prefill,
        (len(tiles), keys.shape[1]),
        *(query, output, scoring.sinks, tiles, keys, values, *pages.arguments()),
        *(float(scoring.scale), scoring.window or _NO_WINDOW),
        SPLITS=_MAX_SPLITS if scoring.batch_invariant else 1,
        QUERY_TILE=_query_tile(query, keys),
        maxnreg=launching.ALL_REGISTERS,
        **shape,
    )


def decode(
    query: Tensor, output: Tensor, rows: Tensor, keys: Tensor, values: Tensor, pages: Pages, scoring: Scoring
) -> None:
    """Flash-decoding for a table of `rows`, written to `output`. A span's entries are adjacent and in order.

    The grid depends on the number of rows and not on their lengths, so that a CUDA graph can capture it.
    """
    count, heads, (_, kv_heads, value_size) = len(rows), query.shape[1], values.shape
    programs = min(max(_PROGRAMS // (count * kv_heads), _MIN_SPLITS), _MAX_SPLITS)
    splits = _MAX_SPLITS if scoring.batch_invariant else programs
    split_outputs = query.new_empty(count, heads, splits, value_size, dtype=torch.float32)
    split_sums = split_outputs.new_empty(count, heads, splits, 2)
    shape = _shape(query, values, scoring)
    if shape["HEAD_TILE"] == 64 and query.itemsize == 2 and not scoring.batch_invariant:
        shape["maxnreg"] = 80  # ptxas would aim for 64, and spill
    elif shape["HEAD_TILE"] > shape["VALUE_TILE"]:
        shape["maxnreg"] = launching.ALL_REGISTERS  # on Ada it would aim for 80
    launching.launch(
        _decode,
        (count, kv_heads, programs),
        *(query, split_outputs, split_sums, rows, keys, values, *pages.arguments()),
        *(float(scoring.scale), scoring.window or _NO_WINDOW, splits),
        QUERY_TILE=_tile_for(heads // kv_heads),
        **shape,
    )
    launching.launch(
        _merge,
        (count, heads),
        *(output, scoring.sinks, split_outputs, split_sums, rows, pages.lengths, splits),
        VALUE=value_size,
        VALUE_TILE=_tile_for(value_size),
        num_warps=triton.cdiv(_tile_for(value_size), 128),
    )
