"""Samples a whole batch on the logits' device. decoding/host_sampling.py is the reference.

The kernels in kernels/sampling.py draw the tokens. Rows with penalties, grammars or logprobs are edited in
torch first, and torch also draws where there are no kernels. Nothing here waits for the device. A row may be
all NaN, and an index out of range is fatal on CUDA, so every index that comes from the logits is clamped.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenwire_server.decoding.sampler_io import (
    BELOW_ONE,
    CHUNK,
    UNWARPED,
    Draws,
    Ids,
    Logits,
    SamplerInput,
    SamplerOutput,
    settings_of,
)
from tokenwire_server.models import gpu

# The kernels' `draw`: scores, the vocabulary's size, settings, the tokens to write, and `check_finite`.
Draw = Callable[[Tensor, int, Tensor, Tensor, bool], None]

# For a larger k, `topk` is no faster than a full sort.
_MOST_SELECTED = 1024


@dataclass(frozen=True, slots=True)
class DeviceLogits:
    """StepLogits that stay on their device, since they are too large to fetch at every step."""

    values: Tensor
    tokens: Tensor  # a token for each row, which the next step reads; -1 if its logits are not finite
    draws: Draws | None = None
    draw: Draw | None = None  # if given, `tokens` already follows `draws`

    @torch.inference_mode()
    def sample(
        self, rows: Sequence[int], edits: Mapping[int, SamplerInput]
    ) -> Callable[[], list[SamplerOutput]]:
        if self.draws and not self.draw:
            edits = {row: edits.get(row) or self.draws.input_of(row) for row in rows}
        edited: Callable[[], list[Any]] = list
        if edits:
            at = gpu.upload(np.array([*edits], np.int64), self.values.device)
            logits = self.values if len(edits) == len(self.values) else self.values.index_select(0, at)
            table = sample(logits, [*edits.values()], self.draw)
            self.tokens.index_copy_(0, at, table[:, 0].long())
            edited = gpu.download(table)
        drawn = gpu.download(self.tokens)  # even if it is empty, so that a fault shows in its own step

        def wait() -> list[SamplerOutput]:
            tokens, read = drawn(), dict(zip(edits, map(output_of, edited(), edits.values()), strict=True))
            return [read.get(row) or SamplerOutput(tokens[row], tokens[row] >= 0) for row in rows]

        return wait

    def fetch(self, start: int = 0, end: int | None = None) -> Logits:
        return self.values[start:end].cpu().numpy()


class DeviceSampler:
    """A runner's sampled tokens. They stay on the device for the next step, in a tensor that graphs read."""

    def __init__(self, device: torch.device) -> None:
        self.tokens = torch.zeros(1, dtype=torch.long, device=device)
        self.kernel: Draw | None = None
        self.vocabulary_size = 0
        self.is_captured = False  # whether graphs have the address of `tokens`

    def reserve(self, rows: int, device: torch.device) -> None:
        """Make room for a step's tokens. Call it with the largest step's size before graphs are captured."""
        if rows > len(self.tokens) or device != self.tokens.device:
            if self.is_captured:
                raise ValueError(
                    f"a step has {rows} rows of logits, and the graphs {len(self.tokens)} tokens"
                )
            self.tokens = torch.zeros(rows, dtype=torch.long, device=device)

    def fill_placeholders(self, token_ids: Tensor) -> Tensor:
        """Replace the placeholder ids with the last step's tokens. A row that has failed there gets a 0."""
        sampled = self.tokens.index_select(0, (-1 - token_ids).clamp_(min=0)).clamp_(min=0)
        return torch.where(token_ids < 0, sampled, token_ids)

    def draw(self, logits: Tensor, settings: Tensor) -> None:
        if self.kernel:
            self.kernel(logits, self.vocabulary_size, settings, self.tokens[: len(logits)], True)

    def logits_of(self, logits: Tensor, draws: Draws | None, is_drawn: bool) -> DeviceLogits:
        """`is_drawn` says that a graph has already called `draw`."""
        self.reserve(len(logits), logits.device)
        if draws and self.kernel and len(logits):
            if draws.size != self.vocabulary_size:
                raise ValueError(f"the kernels draw from {self.vocabulary_size} tokens, not {draws.size}")
            if not is_drawn:
                self.draw(logits.contiguous(), gpu.upload(draws.settings, logits.device))
        return DeviceLogits(logits, self.tokens[: len(logits)], draws, self.kernel)


def sample(logits: Tensor, inputs: Sequence[SamplerInput], draw: Draw | None = None) -> Tensor:
    """Sample a token from each row of float32 logits. `output_of` reads a row of the result."""
    scores = _adjusted(logits, inputs)
    best, token_ids = scores.max(dim=1, keepdim=True)
    is_greedy = all(each.greedy for each in inputs)
    if draw and not is_greedy:
        settings = np.array([settings_of(each.sampling, each.uniform) for each in inputs], np.float64)
        draw(scores, inputs[0].size, gpu.upload(settings, logits.device), token_ids[:, 0], False)
    elif not is_greedy:
        weights = _weights(scores[:, : inputs[0].size], best, inputs)
        drawn = _locate(weights, _column(inputs, lambda each: each.uniform, logits))
        token_ids = torch.where(_column(inputs, lambda each: each.greedy, logits) > 0, token_ids, drawn)
    if any(each.forced is not None for each in inputs):
        forced = _column(inputs, lambda each: -1 if each.forced is None else each.forced, logits).long()
        token_ids = torch.where(forced < 0, token_ids, forced)
    columns = [token_ids, logits.isfinite().all(dim=1, keepdim=True), best > -torch.inf]
    if any(each.top_logprobs is not None for each in inputs):
        columns += _logprobs(logits, scores, token_ids, inputs)
    return torch.cat([column.double() for column in columns], dim=1)


def _column(inputs: Sequence[SamplerInput], value: Callable[[SamplerInput], float], beside: Tensor) -> Tensor:
    return gpu.upload(np.array([[value(each)] for each in inputs], np.float64), beside.device)


def _adjusted(logits: Tensor, inputs: Sequence[SamplerInput]) -> Tensor:
    """The edited logits, with -inf for padding. They keep their width, for which the kernels are compiled."""
    size, width = inputs[0].size, logits.shape[1]
    scores = logits.clone(memory_format=torch.contiguous_format)
    scores[:, size:] = -torch.inf
    flat = scores.view(-1)

    def joined(parts: Sequence[Any]) -> Tensor:
        return gpu.upload(np.concatenate(parts), logits.device)

    def flat_indices(parts: Sequence[Ids]) -> Tensor | None:
        wanted = any(ids.size for ids in parts)
        return joined([ids + row * width for row, ids in enumerate(parts)]) if wanted else None

    if (at := flat_indices([each.biased for each in inputs])) is not None:
        flat.index_add_(0, at, joined([each.biases for each in inputs]))
    if (at := flat_indices([each.repeated for each in inputs])) is not None:
        penalties = _column(inputs, lambda each: each.sampling.repetition_penalty, logits).float()
        seen, penalty = flat.index_select(0, at), penalties.view(-1).index_select(0, at // width)
        flat.index_copy_(0, at, torch.where(seen < 0, seen * penalty, seen / penalty))
    if (at := flat_indices([each.counted for each in inputs])) is not None:
        flat.index_add_(0, at, joined([each.deductions for each in inputs]), alpha=-1)
    if (at := flat_indices([each.barred for each in inputs])) is not None:
        flat.index_fill_(0, at, -torch.inf)
    if guided := {row: each.allowed for row, each in enumerate(inputs) if each.allowed is not None}:
        rows, allowed = joined([list(guided)]), joined([mask[None] for mask in guided.values()])
        real = scores[:, :size]
        real.index_copy_(0, rows, real.index_select(0, rows).masked_fill_(~allowed, -torch.inf))
    return scores


def _weights(scores: Tensor, best: Tensor, inputs: Sequence[SamplerInput]) -> Tensor:
    """Each token's weight: 1 for the best, and 0 for any that top-k, top-p, min-p or typical-p drops."""
    size = scores.shape[1]
    temperature = _column(
        inputs, lambda each: 1 if each.greedy else each.sampling.temperature, scores
    ).float()

    def weigh(values: Tensor) -> Tensor:
        return ((values - best) / temperature).exp()

    def kept(each: SamplerInput) -> int:
        return 1 if each.greedy else min(each.sampling.top_k or size, size)

    weights = weigh(scores)
    sampled = [each for each in inputs if not each.greedy]
    if depth := max((kept(s) for s in sampled if kept(s) < size or s.sampling.top_p < 1), default=0):
        ranked = (scores.topk(depth) if depth <= _MOST_SELECTED else scores.sort(descending=True)).values
        count = _column(inputs, kept, scores).long()
        # Cut top-k by value, so that tokens that tie with the k-th stay, as in transformers.
        floor = ranked.gather(1, count.clamp(max=ranked.shape[1]) - 1).masked_fill(count == size, -torch.inf)
        weights.masked_fill_(scores < floor, 0)
        if any(each.sampling.top_p < 1 for each in sampled):
            top_p = _column(inputs, lambda each: each.sampling.top_p, scores)
            ranked = weigh(ranked.maximum(floor))
            weights.masked_fill_(_outside_nucleus(weights, ranked, top_p) & (top_p < 1), 0)
    if any(each.sampling.min_p for each in sampled):
        weights.masked_fill_(weights < _column(inputs, lambda each: each.sampling.min_p, scores).float(), 0)
    if rows := [row for row, each in enumerate(inputs) if each.sampling.typical_p < 1 and not each.greedy]:
        at = gpu.upload(np.array(rows, np.int64), scores.device)
        typical_p = _column([inputs[row] for row in rows], lambda each: each.sampling.typical_p, scores)
        weights.index_copy_(0, at, _typical(weights.index_select(0, at), typical_p))
    return weights


def _typical(weights: Tensor, typical_p: Tensor) -> Tensor:
    """The weights, with 0 for the tokens whose surprisal is too far from the entropy. Ties stay."""
    mean_log = weights.xlogy(weights).sum(dim=1, keepdim=True) / weights.sum(dim=1, keepdim=True)
    distances = (weights.log() - mean_log).abs_()
    ranked, order = distances.sort(dim=1)
    edge = ranked.gather(1, _locate(weights.gather(1, order), typical_p))
    return weights.masked_fill_(distances > edge, 0)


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


def _locate(weights: Tensor, fraction: Tensor) -> Tensor:
    """For each row, the index at which the running sum of the weights passes `fraction` of their total."""

    def passing(bounds: Tensor, target: Tensor) -> Tensor:
        return (bounds <= target).sum(dim=1, keepdim=True).clamp(max=bounds.shape[1] - 1)

    chunks = pad(weights, (0, -weights.shape[1] % CHUNK)).unflatten(1, (-1, CHUNK))
    bounds = chunks.sum(dim=2).double().cumsum(dim=1)
    target = fraction.clamp(0, BELOW_ONE) * bounds[:, -1:]
    chunk = passing(bounds, target)
    before = pad(bounds, (1, 0)).gather(1, chunk)
    fraction = ((target - before) / (bounds.gather(1, chunk) - before)).clamp(0, BELOW_ONE)
    bounds = chunks.gather(1, chunk[:, :, None].expand(-1, 1, CHUNK))[:, 0].double().cumsum(dim=1)
    return (chunk * CHUNK + passing(bounds, fraction * bounds[:, -1:])).clamp(max=weights.shape[1] - 1)


def _logprobs(
    logits: Tensor, scores: Tensor, token_ids: Tensor, inputs: Sequence[SamplerInput]
) -> list[Tensor]:
    """The sampled token's logprob, and the ids and logprobs of the likeliest real tokens."""
    size, gaps = inputs[0].size, inputs[0].gaps
    logprobs = logits.log_softmax(dim=1)
    own, real = logprobs.gather(1, token_ids), logprobs[:, :size]
    if any(each.processed_logprobs for each in inputs):
        wanted = _column(inputs, lambda each: each.processed_logprobs, logits) > 0
        processed_own, processed = _processed_logprobs(scores[:, :size], token_ids, inputs)
        own, real = torch.where(wanted, processed_own, own), torch.where(wanted, processed, real)
    if gaps.size:
        real.index_fill_(1, gpu.upload(gaps, logits.device), -torch.inf)
    top = real.topk(min(max(each.top_logprobs or 0 for each in inputs), size - gaps.size))
    return [own, top.indices, top.values]


def _processed_logprobs(
    scores: Tensor, token_ids: Tensor, inputs: Sequence[SamplerInput]
) -> tuple[Tensor, Tensor]:
    """The sampled token's logprob and every token's, under the distribution that it was sampled from."""
    inputs = [
        replace(each, sampling=each.warpers if each.processed_logprobs else UNWARPED) for each in inputs
    ]
    is_forced = _column(inputs, lambda each: each.forced is not None, scores) > 0
    scores = torch.where(is_forced, torch.full_like(scores, -torch.inf).scatter_(1, token_ids, 0), scores)
    best = scores.amax(dim=1, keepdim=True)
    weights = _weights(scores, best, inputs)
    log_total = weights.sum(dim=1, keepdim=True).log()
    # The token's comes from its score, since the kernels may keep a token at the edge that torch drops.
    temperature = _column(inputs, lambda each: each.sampling.temperature, scores).float()
    return (scores.gather(1, token_ids) - best) / temperature - log_total, weights.log_() - log_total


def output_of(row: list[float], each: SamplerInput) -> SamplerOutput:
    token_id, finite, possible, *rest = row
    logprob, *top = rest or [0.0]
    pairs = zip(map(int, top[: len(top) // 2]), top[len(top) // 2 :], strict=True)
    likely = (pair for pair in pairs if pair[1] > -np.inf)
    ranked = sorted(likely, key=lambda pair: (-pair[1], pair[0]))[: each.top_logprobs or 0]
    return SamplerOutput(int(token_id), bool(finite), bool(possible), logprob, tuple(ranked))
