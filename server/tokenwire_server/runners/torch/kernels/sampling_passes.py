"""The passes that one program makes over a row of scores, to filter it and to draw from it without a sort.

A token's gap is its score less the best score, and its weight is exp(gap / temperature). A group is a run of
adjacent columns. A pass reads only the live groups, whose maxima may still be kept. The passes share tuples:

    row: (scores, maxima, the list of live groups, best score, log2(e) / temperature)
    cut: (least weight, last id that may have just that weight, mean gap, least typicality), or a prefix of it

Weights are never negative, so their bits order as they do, and a search over bits ends on an exact value.
"""

from typing import NamedTuple

import triton
import triton.language as tl

TINY = tl.constexpr(2.0**-126)  # the least normal float32; a lower weight counts as 0
_ONE = tl.constexpr(0x3F800000)  # the bits of the greatest weight
_BOUND_BITS = tl.constexpr(16)  # 7 of the exponent and 9 of the fraction

TOP_K, TOP_P, TYPICAL_P = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Shape(NamedTuple):
    columns: int
    size: int  # the vocabulary's size; the columns beyond it are padding
    group: int  # columns in a group
    groups: int  # rounded up to a power of 2
    lanes: int  # columns that a program's threads load at once
    block: int  # columns in each turn of a loop over the row
    thresholds: int  # for each pass of a search


@triton.jit
def _group_weights(row: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    _, maxima, _, best, scale = row
    return tl.exp2((tl.load(maxima + tl.arange(0, SHAPE.groups)) - best) * scale)


@triton.jit
def lower_bound(
    row: tl.tuple, wanted: tl.tensor, spare: tl.tensor, FILTER: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """A weight that the filter's edge is not below, from the groups' maxima alone.

    The maxima at or above it have the `wanted` mass. For top-p, it is also enough if the tokens under it
    cannot weigh more than `spare`, which gives a bound where the maxima are too small a share of the total.
    """
    bound = tl.full((), 0, tl.int32)
    if SHAPE.size > SHAPE.block:  # a row of one block has nothing to skip
        weights = _group_weights(row, SHAPE)
        for step in range(_BOUND_BITS):
            bits = bound | (1 << 29 >> step)
            trial = bits.to(tl.float32, bitcast=True)
            if FILTER == TOP_K:
                holds = tl.sum((weights >= trial).to(tl.float32)) >= wanted
            else:
                holds = tl.sum(tl.where(weights >= trial, weights, 0.0)) >= wanted
                holds |= tl.sum(tl.minimum(weights, trial)) * SHAPE.group <= spare
            bound = tl.where(holds, bits, bound)
    return tl.maximum(tl.minimum(bound, _ONE).to(tl.float32, bitcast=True), TINY)


@triton.jit
def list_live(row: tl.tuple, floor: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """List the groups that hold a weight of at least `floor`, in order, and return their count of columns."""
    is_live = _group_weights(row, SHAPE) >= floor
    ranks = tl.cumsum(is_live.to(tl.int32), 0)
    tl.debug_barrier()  # other warps may still read the last list
    tl.store(row[2] + ranks - 1, tl.arange(0, SHAPE.groups), is_live)
    tl.debug_barrier()
    return tl.max(ranks) * SHAPE.group


@triton.jit
def _ids(row: tl.tuple, length: tl.tensor, places: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The ids at these places in the live groups. Past their end, an id lies beyond the row."""
    groups = tl.load(row[2] + places // SHAPE.group, places < length, other=SHAPE.groups)
    return groups * SHAPE.group + places % SHAPE.group


@triton.jit
def _read(
    row: tl.tuple, length: tl.tensor, places: tl.tensor, cut: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    """The weights at these places in the live groups, and their gaps. Both are 0 for a token that is cut."""
    scores, _, _, best, scale = row
    ids = _ids(row, length, places, SHAPE)
    values = tl.load(scores + ids, ids < SHAPE.columns, other=-float("inf"))
    if SHAPE.size < SHAPE.columns:  # as the load's mask, an odd size would rule out wide loads
        values = tl.where(ids < SHAPE.size, values, -float("inf"))
    gaps = values - best
    weights = tl.exp2(gaps * scale)
    kept = weights >= cut[0]  # false for NaN
    if len(cut) > 1:
        kept &= (weights > cut[0]) | (ids <= cut[1])
    if len(cut) > 3:
        kept &= _typicality(row, gaps, cut[2]) >= cut[3]
    return tl.where(kept, weights, 0.0), tl.where(kept, gaps, 0.0)


@triton.jit
def _typicality(row: tl.tuple, gaps: tl.tensor, mean_gap: tl.tensor) -> tl.tensor:
    """1 where the surprisal equals the entropy, and less the further it is."""
    # No sum follows a product, or the compiler could fuse them in one pass and round them apart in another.
    return tl.exp2(-tl.abs(gaps - mean_gap) * row[4])


@triton.jit
def totals(row: tl.tuple, length: tl.tensor, cut: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """The sum of the kept weights, and the mean of their gaps under those weights."""
    places = tl.arange(0, SHAPE.block)
    sums = tl.full(places.shape, 0, tl.float32)
    gap_sums = sums
    start = 0
    while start < length:
        weights, gaps = _read(row, length, start + places, cut, SHAPE)
        sums += weights
        gap_sums += weights * gaps
        start += SHAPE.block
    total = tl.sum(sums)
    return total, tl.sum(gap_sums) / total


@triton.jit
def find_edge(
    row: tl.tuple,
    length: tl.tensor,
    cut: tl.tuple,
    wanted: tl.tensor,
    FILTER: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """The greatest key such that the tokens at or above it have the `wanted` mass, and the mass above it.

    The key is the weight, or for typical-p the typicality. The mass is the weight, or for top-k 1. If all
    the kept tokens fall short, the edge is their least key.

    Each pass weighs the row against several thresholds, and keeps the interval between two of them. It also
    shrinks the interval to the keys that are in it, which ends the search once they are all equal.
    """
    PARTS: tl.constexpr = SHAPE.block // SHAPE.lanes
    lanes, steps = tl.arange(0, SHAPE.lanes), tl.arange(1, SHAPE.thresholds + 1)
    wanted = tl.maximum(wanted, TINY)
    low = tl.full((), 0, tl.int32) if FILTER == TYPICAL_P else cut[0].to(tl.int32, bitcast=True)
    high = tl.full((), _ONE, tl.int32)
    above = tl.full((), 0, tl.float32)
    while low < high:
        thresholds = low + steps * ((high - low) // (SHAPE.thresholds + 1) + 1)
        levels = thresholds.to(tl.float32, bitcast=True)[:, None]
        # A thread sums its own lanes, so the loop over the row needs no exchange between threads.
        sums = tl.full((SHAPE.thresholds, SHAPE.lanes), 0, tl.float32)
        # Unsigned, the distance to a key beyond that end of the interval wraps around and is never least.
        from_low = tl.full((SHAPE.lanes,), _ONE, tl.uint32)
        from_high = from_low
        start = 0
        while start < length:
            for part in tl.static_range(PARTS):
                weights, gaps = _read(row, length, start + part * SHAPE.lanes + lanes, cut, SHAPE)
                keys = weights
                if FILTER == TYPICAL_P:
                    keys = tl.where(weights > 0, _typicality(row, gaps, cut[2]), 0.0)
                reached = (tl.reshape(keys, (1, SHAPE.lanes)) >= levels).to(tl.float32)
                sums += reached if FILTER == TOP_K else reached * tl.reshape(weights, (1, SHAPE.lanes))
                bits = keys.to(tl.int32, bitcast=True)
                from_low = tl.minimum(from_low, (bits - low).to(tl.uint32))
                from_high = tl.minimum(from_high, (high - bits).to(tl.uint32))
            start += SHAPE.block
        low += tl.min(from_low).to(tl.int32)
        high -= tl.min(from_high).to(tl.int32)
        mass = tl.sum(sums, 1)
        enough = (mass >= wanted) | (thresholds <= low)
        low = tl.maximum(low, tl.max(tl.where(enough, thresholds, 0)))
        high = tl.min(tl.where(enough, high, tl.minimum(thresholds - 1, high)))
        above = tl.max(tl.where(enough, above, tl.maximum(mass, above)))
    return low.to(tl.float32, bitcast=True), above


@triton.jit
def _passing(masses: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The index at which the running sum passes `target`. Whatever the rounding, it is one with a mass."""
    indices = tl.arange(0, masses.shape[0])
    last = tl.max(tl.where(masses > 0, indices, 0))
    return tl.min(tl.where((masses > 0) & (tl.cumsum(masses, 0) > target), indices, last))


@triton.jit
def _masses(
    row: tl.tuple, length: tl.tensor, block: tl.tensor, cut: tl.tuple, TIES: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    weights, _ = _read(row, length, block * SHAPE.block + tl.arange(0, SHAPE.block), cut, SHAPE)
    return (weights == cut[0]).to(tl.float32) if TIES else weights


@triton.jit
def locate(
    row: tl.tuple,
    length: tl.tensor,
    cut: tl.tuple,
    target: tl.tensor,
    TIES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """The id at which the running sum of the kept weights passes the fraction `target` of their total.

    With TIES, the id at which the count of weights that equal the floor passes `target`.
    """
    blocks = tl.arange(0, SHAPE.groups * SHAPE.group // SHAPE.block)
    sums = tl.full(blocks.shape, 0, tl.float32)
    block = 0
    while block * SHAPE.block < length:
        sums = tl.where(blocks == block, tl.sum(_masses(row, length, block, cut, TIES, SHAPE)), sums)
        block += 1
    if not TIES:
        target *= tl.sum(sums)
    block = _passing(sums, target)
    target -= tl.sum(tl.where(blocks < block, sums, 0.0))
    place = _passing(_masses(row, length, block, cut, TIES, SHAPE), target)
    return _ids(row, length, block * SHAPE.block + place, SHAPE)
