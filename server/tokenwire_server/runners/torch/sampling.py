"""A whole batch of picks on the logits' device. decoding/sampler.py is the reference.

Nothing here waits for the device but the one copy at the end. A row may be all NaN, and an index out of
range is fatal on CUDA, so every index that comes from the logits is clamped.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenwire_server.decoding.sampler_io import BELOW_ONE, STRETCH, Draw, Drawn, Ids
from tokenwire_server.models import gpu

# Beyond this, selecting the best is no faster than sorting all.
_MOST_SELECTED = 1024


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[Drawn]:
    """`logits` are float32, one row for each draw."""
    if not draws:
        logits.sum().cpu()  # so that a fault shows in its own step
        return []
    scores = _adjusted(logits, draws)
    best, token_ids = scores.max(dim=1, keepdim=True)
    if not all(draw.greedy for draw in draws):
        weights = _weights(scores, best, draws)
        drawn = _locate(weights, _column(draws, lambda draw: draw.share, logits))
        token_ids = torch.where(_column(draws, lambda draw: draw.greedy, logits) > 0, token_ids, drawn)
    if any(draw.forced is not None for draw in draws):
        forced = _column(draws, lambda draw: -1 if draw.forced is None else draw.forced, logits).long()
        token_ids = torch.where(forced < 0, token_ids, forced)
    columns = [token_ids, logits.isfinite().all(dim=1, keepdim=True), best > -torch.inf]
    if any(draw.top_logprobs is not None for draw in draws):
        columns += _logprobs(logits, token_ids, draws)
    table = torch.cat([column.double() for column in columns], dim=1).cpu().tolist()
    return [_read(row, draw) for row, draw in zip(table, draws, strict=True)]


def _column(draws: Sequence[Draw], value: Callable[[Draw], float], beside: Tensor) -> Tensor:
    return gpu.upload(np.array([[value(draw)] for draw in draws], np.float64), beside.device)


def _adjusted(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    size = draws[0].size
    scores = logits[:, :size].clone(memory_format=torch.contiguous_format)
    flat = scores.view(-1)

    def joined(parts: Sequence[Any]) -> Tensor:
        return gpu.upload(np.concatenate(parts), logits.device)

    def places(parts: Sequence[Ids]) -> Tensor | None:
        wanted = any(ids.size for ids in parts)
        return joined([ids + row * size for row, ids in enumerate(parts)]) if wanted else None

    if (at := places([draw.biased for draw in draws])) is not None:
        flat.index_add_(0, at, joined([draw.biases for draw in draws]))
    if (at := places([draw.repeated for draw in draws])) is not None:
        penalties = _column(draws, lambda draw: draw.sampling.repetition_penalty, logits).float()
        seen, penalty = flat.index_select(0, at), penalties.view(-1).index_select(0, at // size)
        flat.index_copy_(0, at, torch.where(seen < 0, seen * penalty, seen / penalty))
    if (at := places([draw.counted for draw in draws])) is not None:
        flat.index_add_(0, at, joined([draw.deductions for draw in draws]), alpha=-1)
    if (at := places([draw.barred for draw in draws])) is not None:
        flat.index_fill_(0, at, -torch.inf)
    if guided := {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}:
        rows, allowed = joined([list(guided)]), joined([mask[None] for mask in guided.values()])
        scores.index_copy_(0, rows, scores.index_select(0, rows).masked_fill_(~allowed, -torch.inf))
    return scores


def _weights(scores: Tensor, best: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Each token's weight, where the best has 1, and 0 for those that top-k, top-p or min-p drop."""
    size = scores.shape[1]
    temperature = _column(draws, lambda draw: 1 if draw.greedy else draw.sampling.temperature, scores).float()

    def weigh(values: Tensor) -> Tensor:
        return ((values - best) / temperature).exp()

    def kept(draw: Draw) -> int:
        return 1 if draw.greedy else min(draw.sampling.top_k or size, size)

    weights = weigh(scores)
    sampled = [draw for draw in draws if not draw.greedy]
    if depth := max((kept(d) for d in sampled if kept(d) < size or d.sampling.top_p < 1), default=0):
        ranked = (scores.topk(depth) if depth <= _MOST_SELECTED else scores.sort(descending=True)).values
        count = _column(draws, kept, scores).long()
        # By value, so that a tie with the last one stays, as in transformers.
        floor = ranked.gather(1, count.clamp(max=ranked.shape[1]) - 1).masked_fill(count == size, -torch.inf)
        weights.masked_fill_(scores < floor, 0)
        if any(draw.sampling.top_p < 1 for draw in sampled):
            top_p = _column(draws, lambda draw: draw.sampling.top_p, scores)
            ranked = weigh(ranked.maximum(floor))
            weights.masked_fill_(_outside_nucleus(weights, ranked, top_p) & (top_p < 1), 0)
    if any(draw.sampling.min_p for draw in sampled):
        weights.masked_fill_(weights < _column(draws, lambda draw: draw.sampling.min_p, scores).float(), 0)
    return weights


def _outside_nucleus(weights: Tensor, ranked: Tensor, top_p: Tensor) -> Tensor:
    """`ranked` has the greatest weights in order. Of those that tie at the edge, the lowest ids stay."""
    wanted = top_p * weights.sum(dim=1, keepdim=True)
    edge = ranked.gather(1, _locate(ranked, wanted / ranked.sum(dim=1, keepdim=True)))
    above = torch.where(weights > edge, weights, 0).sum(dim=1, keepdim=True)
    ties = weights == edge
    tie_count = ties.sum(dim=1, keepdim=True)
    needed = ((wanted - above) / edge).ceil().maximum(above == 0)
    last = _locate(ties.float(), (needed - 0.5) / tie_count).masked_fill(needed == 0, -1)
    return (weights < edge) | (ties & (torch.arange(weights.shape[1], device=weights.device) > last))


def _locate(weights: Tensor, share: Tensor) -> Tensor:
    """For each row, the index at which the running sum of the weights passes `share` of their total."""

    def passing(bounds: Tensor, target: Tensor) -> Tensor:
        return (bounds <= target).sum(dim=1, keepdim=True).clamp(max=bounds.shape[1] - 1)

    stretches = pad(weights, (0, -weights.shape[1] % STRETCH)).unflatten(1, (-1, STRETCH))
    bounds = stretches.sum(dim=2).double().cumsum(dim=1)
    target = share.clamp(0, BELOW_ONE) * bounds[:, -1:]
    stretch = passing(bounds, target)
    before = pad(bounds, (1, 0)).gather(1, stretch)
    share = ((target - before) / (bounds.gather(1, stretch) - before)).clamp(0, BELOW_ONE)
    bounds = stretches.gather(1, stretch[:, :, None].expand(-1, 1, STRETCH))[:, 0].double().cumsum(dim=1)
    return (stretch * STRETCH + passing(bounds, share * bounds[:, -1:])).clamp(max=weights.shape[1] - 1)


def _logprobs(logits: Tensor, token_ids: Tensor, draws: Sequence[Draw]) -> list[Tensor]:
    """The picked token's, and the ids and the logprobs of the likeliest real tokens."""
    size, gaps = draws[0].size, draws[0].gaps
    logprobs = logits.log_softmax(dim=1)
    picked, real = logprobs.gather(1, token_ids), logprobs[:, :size]
    if gaps.size:
        real.index_fill_(1, gpu.upload(gaps, logits.device), -torch.inf)
    top = real.topk(min(max(draw.top_logprobs or 0 for draw in draws), size - gaps.size))
    return [picked, top.indices, top.values]


def _read(row: list[float], draw: Draw) -> Drawn:
    token_id, finite, possible, *rest = row
    logprob, *top = rest or [0.0]
    pairs = zip(map(int, top[: len(top) // 2]), top[len(top) // 2 :], strict=True)
    ranked = sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[: draw.top_logprobs or 0]
    return Drawn(int(token_id), bool(finite), bool(possible), logprob, tuple(ranked))
