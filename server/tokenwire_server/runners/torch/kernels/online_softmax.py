"""The arithmetic that the attention kernels share: online softmax over one split of a context, and merging.

A context's segments of 128 positions are dealt to the splits in turn. So the splits are even at any length,
and a key's split and tile depend on nothing but its position and the number of splits.
"""

import triton
import triton.language as tl

from tokenwire_server.runners.torch.kernels.pages import slots_at

_SEGMENT = tl.constexpr(128)
NO_SCORE = tl.constexpr(-1e30)  # finite, since a query may see no key of a tile


@triton.jit
def _tiles_before(tile: tl.tensor, split: tl.tensor, splits: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """How many of the tiles of keys before this one are the split's. A segment has `TILES`."""
    rest = tile % (splits * TILES) - split * TILES
    return tile // (splits * TILES) * TILES + tl.minimum(tl.maximum(rest, 0), TILES)


@triton.jit
def used_splits(end: tl.tensor, splits: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.cdiv(end, _SEGMENT), splits)


@triton.jit
def _sum_by_halves(terms: tl.tensor) -> tl.tensor:
    """Each row's sum. The order of `tl.sum` follows the threads' layout, which two kernels do not share."""
    for _ in tl.static_range(6):
        if terms.shape[1] > 2:
            terms = tl.sum(tl.reshape(terms, (terms.shape[0], 2, terms.shape[1] // 2)), 1)
    return tl.sum(terms, 1)


@triton.jit
def attend(
    queries: tl.tensor,
    lengths: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    INVARIANT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Online softmax over the split's positions from `first` to `end`. See `merged` for the result."""
    tiles: tl.constexpr = _SEGMENT // KEY_TILE
    columns, value_columns = tl.arange(0, queries.shape[1])[None, :], tl.arange(0, VALUE_TILE)[None, :]
    acc, row_max, row_sum = nothing(queries.shape[0], VALUE_TILE)
    first_tile = _tiles_before(first // KEY_TILE, split, splits, tiles)
    for tile in range(first_tile, _tiles_before(tl.cdiv(end, KEY_TILE), split, splits, tiles)):
        turn = tile // tiles
        start = ((turn * splits + split) * tiles + (tile - turn * tiles)) * KEY_TILE
        positions = start + tl.arange(0, KEY_TILE)
        written = (positions >= first) & (positions < end)  # other slots are given away or uninitialized
        heads = (slots_at(table, positions, written) * KV_HEADS + tl.program_id(1))[:, None]
        key = tl.load(keys + heads * HEAD + columns, written[:, None] & (columns < HEAD), other=0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP
        distance = lengths[:, None] - positions[None, :]
        scores = tl.where((distance > 0) & (distance <= window), scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        rescale = tl.exp(row_max - new_max)
        mask = written[:, None] & (value_columns < VALUE)
        value = tl.load(values + heads * VALUE + value_columns, mask, other=0.0)
        acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None], input_precision="ieee")
        row_sum = tl.fma(row_sum, rescale, _sum_by_halves(weights) if INVARIANT else tl.sum(weights, 1))
        row_max = new_max
    return acc, row_max, row_sum


@triton.jit
def nothing(COUNT: tl.constexpr, VALUE_TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    acc = tl.zeros([COUNT, VALUE_TILE], tl.float32)
    return acc, tl.full([COUNT], NO_SCORE, tl.float32), tl.zeros([COUNT], tl.float32)


@triton.jit
def merged(one: tl.tuple, other: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Attention over two sets of keys. Merging `nothing` changes no bit.

    Each is the weighted sum of the values, the largest score, and the sum of the weights relative to that.
    The `fma`s are spelt out, or two kernels might each fuse another of the products.
    """
    largest = tl.maximum(one[1], other[1])
    old, new = tl.exp(one[1] - largest), tl.exp(other[1] - largest)
    acc = tl.fma(one[0], tl.broadcast_to(old[:, None], one[0].shape), other[0] * new[:, None])
    return acc, largest, tl.fma(one[2], old, other[2] * new)


@triton.jit
def normalized(total: tl.tuple, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    acc, row_max, row_sum = total
    if sinks is not None:
        excess = tl.minimum(tl.load(sinks + heads).to(tl.float32) - row_max, 80.0)  # or padded rows overflow
        row_sum += tl.exp(excess)
    return acc / tl.where(row_sum == 0, 1.0, row_sum)[:, None]  # padding has no keys
