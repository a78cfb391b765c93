"""Paged attention, and the kernel that writes keys and values to the KV cache.

Prefill and decode share one inner loop, FlashAttention's online softmax. Decode is flash-decoding: each row's
context is split over several programs, and a second kernel merges their outputs by log-sum-exp.

Inputs are [rows, heads, head size] and caches [slots, KV heads, head size], all contiguous. The query heads
that share a KV head (GQA) are rows of one tile, so that each key is read once for all of them.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.engine.batch import BLOCK_TOKENS
from tokenwire_server.runners.torch.attention import Scoring
from tokenwire_server.runners.torch.kernels import launching

LARGEST_HEAD = 256
_PAGE = tl.constexpr(BLOCK_TOKENS)
_WRITTEN_ROWS, _WRITTEN_COLUMNS = tl.constexpr(16), tl.constexpr(128)
# A decode row's context is split until there are about this many programs: several for each SM.
_PROGRAMS = 2048
_MAX_SPLITS = 32
_MIN_SPLITS = 4  # or one long context would hold up a whole batch of short ones
_MIN_SPLIT_KEYS = tl.constexpr(128)
# With two tiles each of keys and values in flight, a program fits a small GPU's 99 KiB of shared memory.
_KEY_TILE_BYTES = 16 * 2**10
_MIN_TILE = 16  # the smallest that tl.dot accepts
_NO_WINDOW = 2**30


@dataclass(frozen=True)
class Pages:
    """The block tables, and each row's position in them. All are int32."""

    lengths: Tensor  # [rows]; a row's position plus 1, and 0 for padding, which reads and writes nothing
    owners: Tensor  # [rows]; the row's sequence, as an index into `tables`
    tables: Tensor  # [sequences, most blocks]


@triton.jit
def _slots(table: tl.tensor, positions: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    blocks = tl.load(table + positions // _PAGE, mask=wanted, other=0)
    return blocks.to(tl.int64) * _PAGE + positions % _PAGE


@triton.jit(do_not_specialize=["row_count", "table_width"])
def _write(
    key: tl.tensor,
    value: tl.tensor,
    row_count: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    owners: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * _WRITTEN_ROWS + tl.arange(0, _WRITTEN_ROWS)
    columns = (tl.program_id(1) * _WRITTEN_COLUMNS + tl.arange(0, _WRITTEN_COLUMNS))[None, :]
    length = tl.load(lengths + rows, rows < row_count, other=0)
    real = length > 0
    slots = _slots(tables + tl.load(owners + rows, real, other=0) * table_width, length - 1, real)
    source, target = rows[:, None] * WIDTH + columns, slots[:, None] * WIDTH + columns
    mask = real[:, None] & (columns < WIDTH)
    tl.store(keys + target, tl.load(key + source, mask), mask)
    tl.store(values + target, tl.load(value + source, mask), mask)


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
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Online softmax attention over positions `first` to `end`: each query's output and its log-sum-exp."""
    columns = tl.arange(0, HEAD_TILE)
    row_max = tl.full([QUERY_TILE], -1e30, tl.float32)  # finite, since a query may see no key of a tile
    row_sum = tl.zeros([QUERY_TILE], tl.float32)
    acc = tl.zeros([QUERY_TILE, HEAD_TILE], tl.float32)
    for start in range(first, end, KEY_TILE):
        positions = start + tl.arange(0, KEY_TILE)
        written = positions < end  # later slots are uninitialized
        heads = _slots(table, positions, written) * KV_HEADS + tl.program_id(1)
        offsets = heads[:, None] * HEAD + columns[None, :]
        mask = written[:, None] & (columns < HEAD)[None, :]
        key = tl.load(keys + offsets, mask, other=0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP
        distance = lengths[:, None] - positions[None, :]
        scores = tl.where(written[None, :] & (distance > 0) & (distance <= window), scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        rescale = tl.exp(row_max - new_max)
        value = tl.load(values + offsets, mask, other=0.0)
        acc = acc * rescale[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # the tile's padding rows
    return acc / row_sum[:, None], row_max + tl.log(row_sum)


@triton.jit(do_not_specialize=["table_width", "window"])
def _prefill(
    query: tl.tensor,
    output: tl.tensor,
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
    acc, _ = _attend(
        queries, query_lengths, keys, values, table, first, end, scale, window,
        SOFTCAP, KV_HEADS, HEAD, HEAD_TILE, QUERY_TILE, KEY_TILE,
    )  # fmt: skip
    tl.store(output + offsets, acc, mask)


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
            SOFTCAP, KV_HEADS, HEAD, HEAD_TILE, QUERY_TILE, KEY_TILE,
        )  # fmt: skip
        split_index = (tl.program_id(0) * KV_HEADS * GROUP + heads) * tl.num_programs(2) + tl.program_id(2)
        tl.store(split_outputs + split_index[:, None] * HEAD + columns[None, :], acc, mask)
        tl.store(split_lse + split_index, lse, tile_rows < GROUP)


@triton.jit(do_not_specialize=["window", "splits"])
def _merge(
    output: tl.tensor,
    split_outputs: tl.tensor,
    split_lse: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    HEAD: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
) -> None:
    """Combine the splits' outputs, each weighted by the softmax of their log-sum-exps."""
    row = tl.load(rows + tl.program_id(0))
    length = tl.load(lengths + row)
    first, split_keys = _split(length, window, splits)
    split_ids, columns = tl.arange(0, SPLIT_TILE), tl.arange(0, HEAD_TILE)
    used = first + split_ids * split_keys < length
    split_index = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * splits + split_ids
    lses = tl.load(split_lse + split_index, used, other=-1e30)
    weights = tl.exp(lses - tl.max(lses, 0))
    mask = used[:, None] & (columns < HEAD)[None, :]
    acc = tl.load(split_outputs + split_index[:, None] * HEAD + columns[None, :], mask, other=0.0)
    merged = tl.sum(acc * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + (row * tl.num_programs(1) + tl.program_id(1)) * HEAD + columns, merged, columns < HEAD)


def _page_arguments(pages: Pages) -> tuple[Any, ...]:
    return pages.lengths, pages.owners, pages.tables, pages.tables.stride(0)


def _tile_for(size: int) -> int:
    return max(_MIN_TILE, int(triton.next_power_of_2(size)))


def _shape(query: Tensor, keys: Tensor, scoring: Scoring) -> dict[str, Any]:
    head_tile = _tile_for(query.shape[2])
    return {
        "SOFTCAP": float(scoring.softcap or 0),
        "GROUP": query.shape[1] // keys.shape[1],
        "KV_HEADS": keys.shape[1],
        "HEAD": query.shape[2],
        "HEAD_TILE": head_tile,
        "KEY_TILE": min(64, _KEY_TILE_BYTES // (head_tile * query.itemsize)),
        "num_warps": 4 if head_tile <= 128 else 8,
        "num_stages": 2,
    }


def _query_tile(query: Tensor, keys: Tensor) -> int:
    # float32 has no tensor cores at full precision, and a large tile of it spills registers.
    return max(64 if query.itemsize == 2 else _MIN_TILE, _tile_for(query.shape[1] // keys.shape[1]))


def rows_in_a_tile(query: Tensor, keys: Tensor) -> int:
    return _query_tile(query, keys) // (query.shape[1] // keys.shape[1])


def write(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, pages: Pages) -> None:
    width = key.shape[1] * key.shape[2]
    grid = (triton.cdiv(len(key), _WRITTEN_ROWS.value), triton.cdiv(width, _WRITTEN_COLUMNS.value))
    launching.launch(_write, grid, key, value, len(key), keys, values, *_page_arguments(pages), WIDTH=width)


def prefill(
    query: Tensor, output: Tensor, tiles: Tensor, keys: Tensor, values: Tensor, pages: Pages, scoring: Scoring
) -> None:
    """Attention for prefill rows, written to `output`.

    A tile is the first and the end row of up to `rows_in_a_tile` rows of one sequence.
    """
    launching.launch(
        _prefill,
        (len(tiles), keys.shape[1]),
        *(query, output, tiles, keys, values, *_page_arguments(pages)),
        *(float(scoring.scale), scoring.window or _NO_WINDOW),
        QUERY_TILE=_query_tile(query, keys),
        **_shape(query, keys, scoring),
    )


def decode(
    query: Tensor, output: Tensor, rows: Tensor, keys: Tensor, values: Tensor, pages: Pages, scoring: Scoring
) -> None:
    """Flash-decoding for the decode `rows`, written to `output`.

    The grid depends on the number of rows and not on their lengths, so that a CUDA graph can capture it.
    """
    count, (_, heads, head), kv_heads = len(rows), query.shape, keys.shape[1]
    splits = min(max(_PROGRAMS // (count * kv_heads), _MIN_SPLITS), _MAX_SPLITS)
    split_outputs = query.new_empty(count, heads, splits, head, dtype=torch.float32)
    split_lse = split_outputs.new_empty(count, heads, splits)
    window = scoring.window or _NO_WINDOW
    launching.launch(
        _decode,
        (count, kv_heads, splits),
        *(query, split_outputs, split_lse, rows, keys, values, *_page_arguments(pages)),
        *(float(scoring.scale), window),
        QUERY_TILE=_tile_for(heads // kv_heads),
        **_shape(query, keys, scoring),
    )
    launching.launch(
        _merge,
        (count, heads),
        *(output, split_outputs, split_lse, rows, pages.lengths, window, splits),
        HEAD=head,
        HEAD_TILE=_tile_for(head),
        SPLIT_TILE=_MAX_SPLITS,
    )
