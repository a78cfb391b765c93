"""Paged attention.

Prefill and decode share one inner loop, FlashAttention's online softmax. Decode is flash-decoding: each row's
context is split over several programs, and a second kernel merges their outputs by log-sum-exp.

Inputs are [rows, heads, head size] and caches [slots, KV heads, head size], all contiguous. The query heads
that share a KV head (GQA) are rows of one tile, so that each key is read once for all of them.
Values may have another size than keys. A sink is one more score in the softmax, with no value.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.runners.torch.attention import Scoring
from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.pages import Pages, slots_at

LARGEST_HEAD = 512
# A decode row's context is split until there are about this many programs: several for each SM.
_PROGRAMS = 2048
_MAX_SPLITS = 32
_MIN_SPLITS = 4  # or one long context would hold up a whole batch of short ones
_MIN_SPLIT_KEYS = tl.constexpr(128)
# With two tiles each of keys and values in flight, a program fits a small GPU's 99 KiB of shared memory.
_KEY_TILE_BYTES = 16 * 2**10
_MIN_TILE = 16  # the smallest that tl.dot accepts
_NO_WINDOW = 2**30


@triton.jit
def _attend(
    queries: tl.tensor,
    lengths: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Online softmax attention over positions `first` to `end`: each query's output and its log-sum-exp."""
    columns, value_columns = tl.arange(0, HEAD_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    row_max = tl.full([QUERY_TILE], -1e30, tl.float32)  # finite, since a query may see no key of a tile
    row_sum = tl.zeros([QUERY_TILE], tl.float32)
    acc = tl.zeros([QUERY_TILE, VALUE_TILE], tl.float32)
    for start in range(first, end, KEY_TILE):
        positions = start + tl.arange(0, KEY_TILE)
        written = positions < end  # later slots are uninitialized
        heads = (slots_at(table, positions, written) * KV_HEADS + tl.program_id(1))[:, None]
        key = tl.load(keys + heads * HEAD + columns, written[:, None] & (columns < HEAD), other=0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP
        distance = lengths[:, None] - positions[None, :]
        scores = tl.where(written[None, :] & (distance > 0) & (distance <= window), scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        rescale = tl.exp(row_max - new_max)
        mask = written[:, None] & (value_columns < VALUE)
        value = tl.load(values + heads * VALUE + value_columns, mask, other=0.0)
        acc = acc * rescale[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # the tile's padding rows
    return acc / row_sum[:, None], row_max + tl.log(row_sum)


@triton.jit
def _beside_sink(lse: tl.tensor, sink: tl.tensor) -> tl.tensor:
    """The share of the attention that a sink leaves to the keys."""
    return tl.sigmoid(tl.maximum(lse - sink.to(tl.float32), -80.0))  # padding's would overflow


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
    SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    first_row = tl.load(tiles + 2 * tl.program_id(0))
    end_row = tl.load(tiles + 2 * tl.program_id(0) + 1)
    tile_rows, columns = tl.arange(0, QUERY_TILE), tl.arange(0, HEAD_TILE)
    rows = first_row + tile_rows // GROUP
    heads = (rows * KV_HEADS + tl.program_id(1)) * GROUP + tile_rows % GROUP
    offsets = heads[:, None] * HEAD + columns[None, :]
    mask = (rows < end_row)[:, None] & (columns < HEAD)[None, :]
    queries = tl.load(query + offsets, mask, other=0.0)
    query_lengths = tl.load(lengths + rows, rows < end_row, other=0)
    table = tables + tl.load(owners + first_row) * table_width
    first, end = tl.maximum(tl.load(lengths + first_row) - window, 0), tl.load(lengths + end_row - 1)
    acc, lse = _attend(
        queries, query_lengths, keys, values, table, first, end, scale, window,
        SOFTCAP, KV_HEADS, HEAD, HEAD_TILE, VALUE, VALUE_TILE, QUERY_TILE, KEY_TILE,
    )  # fmt: skip
    if sinks is not None:
        acc *= _beside_sink(lse, tl.load(sinks + tl.program_id(1) * GROUP + tile_rows % GROUP))[:, None]
    _store_heads(output, heads, acc, rows < end_row, VALUE)


@triton.jit
def _split(length: tl.tensor, window: tl.tensor, splits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A decode row's first visible position, and the number of keys in each flash-decoding split."""
    first = tl.maximum(length - window, 0)
    return first, tl.maximum(tl.cdiv(length - first, splits * _MIN_SPLIT_KEYS), 1) * _MIN_SPLIT_KEYS


@triton.jit(do_not_specialize=["table_width", "window"])
def _decode(
    query: tl.tensor,
    split_outputs: tl.tensor,
    split_lse: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    owners: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0))
    length = tl.load(lengths + row)
    first, split_keys = _split(length, window, tl.num_programs(2))
    first += tl.program_id(2) * split_keys
    if first < length:
        tile_rows, columns = tl.arange(0, QUERY_TILE), tl.arange(0, HEAD_TILE)
        heads = tl.program_id(1) * GROUP + tile_rows
        mask = (tile_rows < GROUP)[:, None] & (columns < HEAD)[None, :]
        offsets = (row * KV_HEADS * GROUP + heads)[:, None] * HEAD + columns[None, :]
        queries = tl.load(query + offsets, mask, other=0.0)
        table = tables + tl.load(owners + row) * table_width
        query_lengths, end = tl.zeros([QUERY_TILE], tl.int32) + length, tl.minimum(first + split_keys, length)
        acc, lse = _attend(
            queries, query_lengths, keys, values, table, first, end, scale, window,
            SOFTCAP, KV_HEADS, HEAD, HEAD_TILE, VALUE, VALUE_TILE, QUERY_TILE, KEY_TILE,
        )  # fmt: skip
        split_index = (tl.program_id(0) * KV_HEADS * GROUP + heads) * tl.num_programs(2) + tl.program_id(2)
        _store_heads(split_outputs, split_index, acc, tile_rows < GROUP, VALUE)
        tl.store(split_lse + split_index, lse, tile_rows < GROUP)


@triton.jit(do_not_specialize=["window", "splits"])
def _merge(
    output: tl.tensor,
    sinks: tl.tensor,
    split_outputs: tl.tensor,
    split_lse: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    VALUE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
) -> None:
    """Combine the splits' outputs, each weighted by the softmax of their log-sum-exps."""
    row = tl.load(rows + tl.program_id(0))
    length = tl.load(lengths + row)
    first, split_keys = _split(length, window, splits)
    split_ids, columns = tl.arange(0, SPLIT_TILE), tl.arange(0, VALUE_TILE)
    used = first + split_ids * split_keys < length
    split_index = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * splits + split_ids
    lses = tl.load(split_lse + split_index, used, other=-1e30)
    largest = tl.max(lses, 0)
    weights = tl.exp(lses - largest)
    total = tl.sum(weights, 0)
    mask = used[:, None] & (columns < VALUE)[None, :]
    acc = tl.load(split_outputs + split_index[:, None] * VALUE + columns[None, :], mask, other=0.0)
    merged = tl.sum(acc * weights[:, None], 0) / total
    if sinks is not None:
        merged *= _beside_sink(largest + tl.log(total), tl.load(sinks + tl.program_id(1)))
    tl.store(
        output + (row * tl.num_programs(1) + tl.program_id(1)) * VALUE + columns, merged, columns < VALUE
    )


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
    if shape["HEAD_TILE"] >= 64:  # beside a full tile of queries, more keys spill registers on Ampere
        shape["KEY_TILE"] = min(shape["KEY_TILE"], 32)
    launching.launch(
        _prefill,
        (len(tiles), keys.shape[1]),
        *(query, output, scoring.sinks, tiles, keys, values, *pages.arguments()),
        *(float(scoring.scale), scoring.window or _NO_WINDOW),
        QUERY_TILE=_query_tile(query, keys),
        **shape,
    )


def decode(
    query: Tensor, output: Tensor, rows: Tensor, keys: Tensor, values: Tensor, pages: Pages, scoring: Scoring
) -> None:
    """Flash-decoding for the decode `rows`, written to `output`.

    The grid depends on the number of rows and not on their lengths, so that a CUDA graph can capture it.
    """
    count, heads, (_, kv_heads, value_size) = len(rows), query.shape[1], values.shape
    splits = min(max(_PROGRAMS // (count * kv_heads), _MIN_SPLITS), _MAX_SPLITS)
    split_outputs = query.new_empty(count, heads, splits, value_size, dtype=torch.float32)
    split_lse = split_outputs.new_empty(count, heads, splits)
    window = scoring.window or _NO_WINDOW
    launching.launch(
        _decode,
        (count, kv_heads, splits),
        *(query, split_outputs, split_lse, rows, keys, values, *pages.arguments()),
        *(float(scoring.scale), window),
        QUERY_TILE=_tile_for(heads // kv_heads),
        **_shape(query, values, scoring),
    )
    launching.launch(
        _merge,
        (count, heads),
        *(output, scoring.sinks, split_outputs, split_lse, rows, pages.lengths, window, splits),
        VALUE=value_size,
        VALUE_TILE=_tile_for(value_size),
        SPLIT_TILE=_MAX_SPLITS,
    )
