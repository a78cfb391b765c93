"""Attention over the paged cache, and the write that fills it.

Rows are [rows, heads, head size] and caches [slots, KV heads, head size], all contiguous. The heads that
share a KV head are rows of one tile, so that each key is read once for all of them.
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
# A decoding row's context is split until there are about this many programs: several for each processor.
_PROGRAMS = 2048
_MOST_SPLITS = 32
_LEAST_SPLITS = 4  # or one long context would hold up a whole batch of short ones
_LEAST_SPLIT_KEYS = tl.constexpr(128)
# With two tiles each of keys and values in flight, a program fits the 99 KiB of the smaller cards.
_KEY_TILE_BYTES = 16 * 2**10
_LEAST_TILE = 16  # what tl.dot takes
_NO_WINDOW = 2**30


@dataclass(frozen=True)
class Pages:
    """Where each row's sequence is in the cache. All are int32."""

    lengths: Tensor  # [rows]; a row's position plus 1, and 0 for padding, which reads and writes nothing
    owners: Tensor  # [rows]; a row of `tables`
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
    inside = real[:, None] & (columns < WIDTH)
    tl.store(keys + target, tl.load(key + source, inside), inside)
    tl.store(values + target, tl.load(value + source, inside), inside)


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
    """Each query's mix of the values at positions `first` to `end`, and the log of its weights' sum."""
    columns = tl.arange(0, HEAD_TILE)
    best = tl.full([QUERY_TILE], -1e30, tl.float32)  # finite, since a query may see no key of a tile
    total = tl.zeros([QUERY_TILE], tl.float32)
    mixed = tl.zeros([QUERY_TILE, HEAD_TILE], tl.float32)
    for start in range(first, end, KEY_TILE):
        positions = start + tl.arange(0, KEY_TILE)
        written = positions < end  # what follows may hold anything
        heads = _slots(table, positions, written) * KV_HEADS + tl.program_id(1)
        offsets = heads[:, None] * HEAD + columns[None, :]
        inside = written[:, None] & (columns < HEAD)[None, :]
        key = tl.load(keys + offsets, inside, other=0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP
        behind = lengths[:, None] - positions[None, :]
        scores = tl.where(written[None, :] & (behind > 0) & (behind <= window), scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp(scores - new_best[:, None])
        fading = tl.exp(best - new_best)
        value = tl.load(values + offsets, inside, other=0.0)
        mixed = mixed * fading[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        total = total * fading + tl.sum(weights, 1)
        best = new_best
    total = tl.where(total == 0, 1.0, total)  # the tile's spare rows
    return mixed / total[:, None], best + tl.log(total)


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
    places, columns = tl.arange(0, QUERY_TILE), tl.arange(0, HEAD_TILE)
    rows = first_row + places // GROUP
    heads = (rows * KV_HEADS + tl.program_id(1)) * GROUP + places % GROUP
    offsets = heads[:, None] * HEAD + columns[None, :]
    inside = (rows < end_row)[:, None] & (columns < HEAD)[None, :]
    queries = tl.load(query + offsets, inside, other=0.0)
    seen = tl.load(lengths + rows, rows < end_row, other=0)
    table = tables + tl.load(owners + first_row) * table_width
    first, end = tl.maximum(tl.load(lengths + first_row) - window, 0), tl.load(lengths + end_row - 1)
    mixed, _ = _attend(
        queries, seen, keys, values, table, first, end, scale, window,
        SOFTCAP, KV_HEADS, HEAD, HEAD_TILE, QUERY_TILE, KEY_TILE,
    )  # fmt: skip
    tl.store(output + offsets, mixed, inside)


@triton.jit
def _split(length: tl.tensor, window: tl.tensor, splits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first position that a decoding row sees, and how many of them each split takes."""
    first = tl.maximum(length - window, 0)
    return first, tl.maximum(tl.cdiv(length - first, splits * _LEAST_SPLIT_KEYS), 1) * _LEAST_SPLIT_KEYS


@triton.jit(do_not_specialize=["table_width", "window"])
def _decode(
    query: tl.tensor,
    parts: tl.tensor,
    part_weights: tl.tensor,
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
    first, share = _split(length, window, tl.num_programs(2))
    first += tl.program_id(2) * share
    if first < length:
        places, columns = tl.arange(0, QUERY_TILE), tl.arange(0, HEAD_TILE)
        heads = tl.program_id(1) * GROUP + places
        inside = (places < GROUP)[:, None] & (columns < HEAD)[None, :]
        offsets = (row * KV_HEADS * GROUP + heads)[:, None] * HEAD + columns[None, :]
        queries = tl.load(query + offsets, inside, other=0.0)
        table = tables + tl.load(owners + row) * table_width
        seen, end = tl.zeros([QUERY_TILE], tl.int32) + length, tl.minimum(first + share, length)
        mixed, weight = _attend(
            queries, seen, keys, values, table, first, end, scale, window,
            SOFTCAP, KV_HEADS, HEAD, HEAD_TILE, QUERY_TILE, KEY_TILE,
        )  # fmt: skip
        part = (tl.program_id(0) * KV_HEADS * GROUP + heads) * tl.num_programs(2) + tl.program_id(2)
        tl.store(parts + part[:, None] * HEAD + columns[None, :], mixed, inside)
        tl.store(part_weights + part, weight, places < GROUP)


@triton.jit(do_not_specialize=["window", "splits"])
def _merge(
    output: tl.tensor,
    parts: tl.tensor,
    part_weights: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    HEAD: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0))
    length = tl.load(lengths + row)
    first, share = _split(length, window, splits)
    places, columns = tl.arange(0, SPLIT_TILE), tl.arange(0, HEAD_TILE)
    used = first + places * share < length
    part = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * splits + places
    logs = tl.load(part_weights + part, used, other=-1e30)
    weights = tl.exp(logs - tl.max(logs, 0))
    inside = used[:, None] & (columns < HEAD)[None, :]
    mixed = tl.load(parts + part[:, None] * HEAD + columns[None, :], inside, other=0.0)
    merged = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + (row * tl.num_programs(1) + tl.program_id(1)) * HEAD + columns, merged, columns < HEAD)


def _page_arguments(pages: Pages) -> tuple[Any, ...]:
    return pages.lengths, pages.owners, pages.tables, pages.tables.stride(0)


def _tile_for(size: int) -> int:
    return max(_LEAST_TILE, int(triton.next_power_of_2(size)))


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
    return max(64 if query.itemsize == 2 else _LEAST_TILE, _tile_for(query.shape[1] // keys.shape[1]))


def rows_in_a_tile(query: Tensor, keys: Tensor) -> int:
    return _query_tile(query, keys) // (query.shape[1] // keys.shape[1])


def write(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, pages: Pages) -> None:
    width = key.shape[1] * key.shape[2]
    grid = (triton.cdiv(len(key), _WRITTEN_ROWS.value), triton.cdiv(width, _WRITTEN_COLUMNS.value))
    launching.launch(_write, grid, key, value, len(key), keys, values, *_page_arguments(pages), WIDTH=width)


def prefill(
    query: Tensor, output: Tensor, tiles: Tensor, keys: Tensor, values: Tensor, pages: Pages, scoring: Scoring
) -> None:
    """`tiles` holds the first and the end row of up to `rows_in_a_tile` rows of one sequence."""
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
    """The grid follows the number of `rows` and not their lengths, so that a graph can hold it."""
    count, (_, heads, head), kv_heads = len(rows), query.shape, keys.shape[1]
    splits = min(max(_PROGRAMS // (count * kv_heads), _LEAST_SPLITS), _MOST_SPLITS)
    parts = query.new_empty(count, heads, splits, head, dtype=torch.float32)
    part_weights = parts.new_empty(count, heads, splits)
    window = scoring.window or _NO_WINDOW
    launching.launch(
        _decode,
        (count, kv_heads, splits),
        *(query, parts, part_weights, rows, keys, values, *_page_arguments(pages)),
        *(float(scoring.scale), window),
        QUERY_TILE=_tile_for(heads // kv_heads),
        **_shape(query, keys, scoring),
    )
    launching.launch(
        _merge,
        (count, heads),
        *(output, parts, part_weights, rows, pages.lengths, window, splits),
        HEAD=head,
        HEAD_TILE=_tile_for(head),
        SPLIT_TILE=_MOST_SPLITS,
    )
