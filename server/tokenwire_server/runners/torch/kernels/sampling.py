"""Draws a token from each row of scores, in two launches that a graph can hold, and without a sort.

Many programs find the maxima of a row's groups of columns. One program then applies the row's settings, and
reads only the groups that can hold a kept token. decoding/host_sampling.py is the reference.
"""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.api.request import Sampling
from tokenwire_server.decoding import host_sampling
from tokenwire_server.decoding.sampler_io import GREEDY_BELOW
from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.sampling_passes import (
    TINY,
    TOP_K,
    TOP_P,
    TYPICAL_P,
    Shape,
    find_edge,
    list_live,
    locate,
    lower_bound,
    totals,
)
from tokenwire_server.runners.torch.kernels.tolerance import random_tensors

_LEAST_GROUP = 32  # columns: one cache line
_MOST_GROUPS = 4096  # a program holds all of a row's maxima in registers
_TILE = 4096  # columns for each program that finds maxima
_WARP_LANES = 32 * 4  # a thread loads 4 columns at once
_LANES = 16 * _WARP_LANES
_DEPTH = 4  # how many 4-column loads a thread has in flight
_THRESHOLDS = 8  # for each pass of a search; more would cost more instructions than the passes they save

_GREEDY_BELOW = tl.constexpr(GREEDY_BELOW)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _real(values: tl.tensor, ids: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The values, with -inf for padding and for NaN."""
    return tl.where((ids < SIZE) & (values > -float("inf")), values, -float("inf"))


@triton.jit(do_not_specialize=["check_finite"])
def _group_maxima(
    scores: tl.tensor,
    maxima: tl.tensor,
    stride: tl.tensor,
    check_finite: tl.tensor,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> None:
    """With `check_finite`, a group that is not all finite gets +inf."""
    row = tl.program_id(1).to(tl.int64)
    groups = tl.program_id(0) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(scores + row * stride + ids, ids < COLUMNS, other=0.0)
    passes = (tl.abs(values) < float("inf")) | (check_finite == 0)
    values = tl.where(passes, _real(values, ids, SIZE), float("inf"))
    tl.store(maxima + row * GROUPS + groups, tl.max(values, 1))


@triton.jit
def _sample(row: tl.tuple, settings: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    top_k, top_p = tl.load(settings + 1).to(tl.float32), tl.load(settings + 2)
    min_p, typical_p = tl.load(settings + 3).to(tl.float32), tl.load(settings + 4)
    floor, last = tl.full((), TINY, tl.float32), tl.full((), SHAPE.size, tl.int32)
    has_top_k = (top_k > 0) & (top_k < SHAPE.size)
    if has_top_k:
        floor = lower_bound(row, top_k, 0.0, TOP_K, SHAPE)
    length = list_live(row, floor, SHAPE)
    if has_top_k:
        floor = find_edge(row, length, (floor,), top_k, TOP_K, SHAPE)[0]
    if top_p < 1:
        total = totals(row, length, (floor,), SHAPE)[0]
        wanted = (top_p * total).to(tl.float32)
        floor = tl.maximum(floor, lower_bound(row, wanted, total - wanted, TOP_P, SHAPE))
        length = list_live(row, floor, SHAPE)
        floor, above = find_edge(row, length, (floor,), wanted, TOP_P, SHAPE)
        # Of the tokens that tie at the edge, the lowest ids stay, until there is enough.
        last = locate(row, length, (floor,), tl.ceil((wanted - above) / floor) - 0.5, True, SHAPE)
    if min_p > floor:
        floor, last = min_p, tl.full((), SHAPE.size, tl.int32)
        length = list_live(row, floor, SHAPE)
    mean_gap = tl.full((), 0, tl.float32)
    least_typical = mean_gap
    if typical_p < 1:
        total, mean_gap = totals(row, length, (floor, last), SHAPE)
        wanted = (typical_p * total).to(tl.float32)
        least_typical = find_edge(row, length, (floor, last, mean_gap), wanted, TYPICAL_P, SHAPE)[0]
    uniform = tl.load(settings + 5).to(tl.float32)
    return locate(row, length, (floor, last, mean_gap, least_typical), uniform, False, SHAPE)


@triton.jit(do_not_specialize=["settings", "tokens", "check_finite"])
def _draw(
    scores: tl.tensor,
    maxima: tl.tensor,
    live: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    check_finite: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores += row * stride
    maxima += row * SHAPE.groups
    settings += row * 6
    group_maxima = tl.load(maxima + tl.arange(0, SHAPE.groups))
    best = tl.max(group_maxima)
    temperature = tl.load(settings)
    # Without a finite best score there are no weights, and the row is taken as greedy.
    if (temperature >= tl.full((), _GREEDY_BELOW, tl.float64)) & (tl.abs(best) < float("inf")):
        scale = _LOG2_E / temperature.to(tl.float32)
        token = _sample((scores, maxima, live + row * SHAPE.groups, best, scale), settings, SHAPE)
    else:
        group = tl.min(tl.where(group_maxima == best, tl.arange(0, SHAPE.groups), SHAPE.groups))
        ids = group * SHAPE.group + tl.arange(0, SHAPE.group)
        values = tl.load(scores + ids, ids < SHAPE.size, other=-float("inf"))
        token = tl.min(tl.where(values == best, ids, SHAPE.size))
    token = tl.minimum(token, SHAPE.size - 1)
    tl.store(tokens + row, tl.where((check_finite != 0) & (best == float("inf")), -1, token))


def draw(scores: Tensor, size: int, settings: Tensor, tokens: Tensor, check_finite: bool) -> None:
    """Write a token below `size` for each row of float32 `scores`, whatever the row holds.

    A row of float64 `settings` has the temperature, top-k, top-p, min-p, typical-p and a uniform number in
    [0, 1). With `check_finite`, a row with a NaN or an infinity in any column gets -1.
    """
    rows, columns = scores.shape
    padded = max(triton.next_power_of_2(columns), _WARP_LANES)
    group = max(_LEAST_GROUP, padded // _MOST_GROUPS)
    groups, tile, lanes = padded // group, min(padded, _TILE), min(padded, _LANES)
    maxima = scores.new_empty(rows, groups)
    launching.launch(
        _group_maxima,
        (padded // tile, rows),
        *(scores, maxima, scores.stride(0), int(check_finite)),
        COLUMNS=columns,
        SIZE=size,
        GROUP=group,
        GROUPS=groups,
        TILE_GROUPS=tile // group,
    )
    # Unaligned rows need an address for each column, and the full depth would spill registers.
    depth = _DEPTH // 2 if columns % 16 else _DEPTH
    live = torch.empty_like(maxima, dtype=torch.int32)
    launching.launch(
        _draw,
        (rows,),
        *(scores, maxima, live, settings, tokens, scores.stride(0), int(check_finite)),
        SHAPE=Shape(columns, size, group, groups, lanes, min(padded, depth * lanes), _THRESHOLDS),
        num_warps=lanes // _WARP_LANES,
    )


def self_test(columns: int, size: int, device: torch.device) -> None:
    """Raise UnsupportedError unless each filter keeps what the host's sampler keeps."""
    # Whole numbers tie, as 16-bit logits do. The temperature is high, so each filter drops most of the mass.
    scores = (3 * random_tensors(torch.device("cpu"))(columns)).round()
    scores[size:] = 100
    plain = Sampling(temperature=4, top_k=0)
    expected, table = [-1, int(scores[:size].argmax())], [[0.0] * 6] * 2
    for each in (
        replace(plain, top_k=8),
        replace(plain, top_p=0.1013),
        replace(plain, min_p=0.4),
        replace(plain, typical_p=0.1013),
    ):
        ids, weights = host_sampling.candidates(scores[:size].numpy(), each)
        # Aim at the middle of a heavy token, which rounding cannot miss.
        pick = len(ids) // 2 + int(weights[len(ids) // 2 :].argmax())
        uniform = float((weights[:pick].sum() + weights[pick] / 2) / weights.sum())
        expected.append(int(ids[pick]))
        table.append([each.temperature, each.top_k, each.top_p, each.min_p, each.typical_p, uniform])
    scores = scores.repeat(len(table), 1)
    scores[0, -1] = torch.nan
    tokens = torch.empty(len(table), dtype=torch.int64, device=device)
    draw(scores.to(device), size, torch.tensor(table, dtype=torch.float64, device=device), tokens, True)
    if (drawn := tokens.tolist()) != expected:
        raise UnsupportedError(f"the sampling kernels drew {drawn}, and the host {expected}")
