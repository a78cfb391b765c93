"""Speculation with a draft model, or with the served model's own multi-token head.

The draft model's cache uses the served model's block numbers, so one KVCache manages both. It runs only when
a draft is likely to pay, and so costs a busy server nothing. No mistake here can change a reply.
"""

import math
from collections.abc import Mapping
from itertools import takewhile

import numpy as np

from tokenwire_server.api.request import Sampling
from tokenwire_server.decoding.sampler_io import Draws, settings_of
from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, Runner, Span, StepLogits
from tokenwire_server.engine.sequence import Sequence
from tokenwire_server.engine.speculation.draft import Draft, Reserve

_CATCH_UP_TOKENS = 256  # in one step, so that a long prompt pauses no stream for long


def best_tokens(logits: StepLogits, rows: int, vocabulary_size: int) -> list[tuple[int, float]]:
    """Each row's likeliest token and its probability, found where the logits are."""
    greedy = Draws(vocabulary_size, np.array([settings_of(Sampling(temperature=0), 0)])).input_of(0)
    greedy.top_logprobs = 0
    outputs = logits.sample(range(rows), dict.fromkeys(range(rows), greedy))()
    return [(output.token_id, math.exp(output.logprob) if output.finite else 0) for output in outputs]


class DraftModel:
    """A runner that drafts greedily. `cost` is the time of its step, as a fraction of the served model's."""

    def __init__(
        self, runner: Runner, cost: float, vocabulary_size: int, context_tokens: int, is_head: bool = False
    ) -> None:
        self._runner = runner
        # A head reads a token at the position before it, where the served model has left a hidden state.
        self._lag = int(is_head)
        self._cost = cost
        self._vocabulary_size = vocabulary_size  # counts the ids that both models have
        self._context_tokens = context_tokens
        self._prefix_keys: dict[int, bytes] = {}  # the prefix hash of each block that it has filled

    def draft(
        self, most: Mapping[Sequence, int], least_chance: float, reserve: Reserve
    ) -> dict[Sequence, Draft]:
        """A placeholder cannot be followed, so that sequence gets only a forecast."""
        forecasts = {s: self._forecast(s, count, least_chance) for s, count in most.items() if s.awaits_token}
        wanted = {s: min(most[s], self._useful_tokens(s, least_chance)) for s in most if not s.awaits_token}
        most = {sequence: count for sequence, count in wanted.items() if count and reserve(sequence, count)}
        self._propose({sequence: most[sequence] for sequence in self._caught_up([*most])}, least_chance)
        return forecasts | {sequence: sequence.draft_state.likely(least_chance) for sequence in most}

    def _forecast(self, sequence: Sequence, most: int, least_chance: float) -> Draft:
        """What a draft would gain, less its own cost. If that pays, the engine stops running ahead."""
        rate = sequence.draft_state.begin_step(sequence.tokens[:-1])
        gains = (rate**depth - self._cost for depth in range(1, most + 1))
        chances = [*takewhile(lambda gain: gain > least_chance, gains)]
        return Draft([0] * len(chances), chances)

    def _useful_tokens(self, sequence: Sequence, least_chance: float) -> int:
        """The most draft tokens for the sequence in this step; 0 if even one is unlikely to pay."""
        if not sequence.draft_state.begin_step(sequence.tokens) > least_chance + self._cost:
            return 0
        return max(0, self._context_tokens - len(sequence.tokens)) if len(sequence.tokens) > self._lag else 0

    def _caught_up(self, sequences: list[Sequence]) -> list[Sequence]:
        """The sequences whose uncomputed tokens fit the budget. The next one is prefilled with the rest."""
        ready, budget = [], _CATCH_UP_TOKENS
        for sequence in sequences:
            self._skip_cached_prefix(sequence)
        for sequence in sorted(sequences, key=lambda each: len(each.tokens) - each.draft_state.computed):
            start = sequence.draft_state.computed
            if len(sequence.tokens) - start > budget:
                if budget:
                    self._run({sequence: sequence.tokens[start : start + budget]}, logit_count=0)
                break
            budget -= len(sequence.tokens) - start
            ready.append(sequence)
        return ready

    def _skip_cached_prefix(self, sequence: Sequence) -> None:
        state = sequence.draft_state
        state.computed = max(state.computed, self._lag)
        first = (state.computed - self._lag) // BLOCK_TOKENS
        for index in range(first, (len(sequence.tokens) - 1) // BLOCK_TOKENS):
            if self._prefix_keys.get(sequence.blocks[index]) != sequence.prefix_key(index):
                break
            state.computed = (index + 1) * BLOCK_TOKENS

    def _propose(self, most: Mapping[Sequence, int], least_chance: float) -> None:
        unread = {sequence: sequence.tokens[sequence.draft_state.computed :] for sequence in most}
        while unread:
            best = best_tokens(self._run(unread, logit_count=1), len(unread), self._vocabulary_size)
            rows, unread = zip(unread, best, strict=True), {}
            for sequence, (token_id, confidence) in rows:
                next_chance = sequence.draft_state.add(token_id, confidence)
                if (
                    next_chance > least_chance + self._cost
                    and len(sequence.draft_state.tokens) < most[sequence]
                ):
                    unread[sequence] = [token_id]
        if self._lag:  # a head reads even accepted tokens again, with the served model's hidden states
            for sequence in most:
                sequence.draft_state.computed = len(sequence.tokens)

    def _run(self, unread: Mapping[Sequence, list[int]], logit_count: int) -> StepLogits:
        spans = []
        for sequence, tokens in unread.items():
            start = sequence.draft_state.computed - self._lag
            known = [token_id if token_id < self._vocabulary_size else 0 for token_id in tokens]
            spans.append(Span(known, start, sequence.blocks, logit_count))
            for index in range(start // BLOCK_TOKENS, (start + len(tokens) - 1) // BLOCK_TOKENS + 1):
                self._prefix_keys.pop(sequence.blocks[index], None)
        logits = self._runner.run(Batch.of(spans))
        for sequence, span in zip(unread, spans, strict=True):
            sequence.draft_state.computed += len(span.token_ids)
            # A head's block ends with the token after it, which sequences that share the block may differ in.
            # The latest one's stays, and can cost the others only a draft.
            end = min(sequence.draft_state.computed, len(sequence.tokens)) - self._lag
            for index in range(span.start // BLOCK_TOKENS, end // BLOCK_TOKENS):
                self._prefix_keys[sequence.blocks[index]] = sequence.prefix_key(index)
        return logits
