"""Adds draft tokens to a step: it asks each source in turn, and keeps what pays."""

import logging
from collections import abc

from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.persistent_batch import Work
from tokenwire_server.engine.sequence import Sequence
from tokenwire_server.engine.speculation.draft import BEST_CHANCE, MAX_DRAFT_TOKENS, Draft, DraftSource
from tokenwire_server.engine.speculation.idle_cost import IdleCost
from tokenwire_server.engine.speculation.step_cost import StepCost
from tokenwire_server.engine.speculation.text.source import TextSource

log = logging.getLogger(__name__)

# With this many tokens expected of its draft, a sequence is not worth a run of a draft model.
_ENOUGH_TOKENS = 1.0


class Drafter:
    def __init__(self, cost: StepCost, *models: DraftSource) -> None:
        """The text is asked first, since it is almost free. `models` draft where it finds little."""
        self.cost = cost
        self._text, self._models = TextSource(), models
        self.idle_cost = IdleCost()

    def add_drafts(self, step: list[Work], budget: int, cache: KVCache) -> list[Work]:
        """The step with up to `budget` draft tokens, for which the sequences hold blocks."""
        least_chance = self.cost.least_chance(len(step))
        best_rate = self.cost.least_chance(len(step) + min(budget, MAX_DRAFT_TOKENS * len(step)))
        could_pay = 0 < least_chance < BEST_CHANCE and self.idle_cost.could_pay(best_rate / least_chance)
        asked = _limits(step, budget, cache) if could_pay else {}
        drafts = dict[Sequence, Draft]()
        for source in (self._text, *self._models):
            for sequence, draft in _ask(source, asked, least_chance, cache).items():
                if _expected(draft) > _expected(drafts.get(sequence)):
                    drafts[sequence] = draft
            asked = {
                sequence: most
                for sequence, most in (asked.items() if self._models else ())
                if _has_run(sequence) and _expected(drafts.get(sequence)) < _ENOUGH_TOKENS
            }
        gain = 1.0
        if drafts:
            drafts, rate = self.cost.trimmed(
                dict(_within(drafts, budget)), len(step), cache.states is not None
            )
            gain = rate / least_chance
        self.idle_cost.note_gain(gain)
        if not (drafts and self.idle_cost.drafts_pay):
            return step
        # A draft for a placeholder only shows what drafts would gain. The engine then stops running ahead.
        held = {
            s: d.tokens for s, d in drafts.items() if not s.awaits_token and cache.extend(s, len(d.tokens))
        }
        return [work.with_draft(tokens) if (tokens := held.get(work.sequence)) else work for work in step]


def _ask(
    source: DraftSource, most: dict[Sequence, int], least_chance: float, cache: KVCache
) -> dict[Sequence, Draft]:
    try:
        return source.draft(most, least_chance, cache.extend)
    except Exception as error:
        log.warning("drafting failed with %s; those calls go on without drafts", type(error).__name__)
        for sequence in most:
            sequence.may_draft = False
        return {}


def _limits(step: list[Work], budget: int, cache: KVCache) -> dict[Sequence, int]:
    """The most draft tokens for each sequence that samples a token in this step."""
    limits = {}
    for sequence, start, length, _, _ in step:
        job = sequence.generation
        if not job or job.scoring_prompt or job.has_slow_masks or sequence.search:
            continue
        if sequence.may_draft and start + length == len(sequence.tokens):
            most = min(budget, MAX_DRAFT_TOKENS, cache.room_after(sequence), job.tokens_left - 1)
            if most > 0:
                limits[sequence] = most
    return limits


def _has_run(sequence: Sequence) -> bool:
    """Whether the served model has computed all but the last token, as a head needs."""
    return sequence.tokens_to_compute == 1 + sequence.recomputed


def _expected(draft: Draft | None) -> float:
    return sum(draft.chances) if draft else 0


def _within(drafts: dict[Sequence, Draft], budget: int) -> abc.Iterator[tuple[Sequence, Draft]]:
    """The drafts' likeliest `budget` tokens."""
    chances = sorted((chance for draft in drafts.values() for chance in draft.chances), reverse=True)
    floor = chances[budget - 1] if len(chances) > budget else 0
    for sequence, draft in drafts.items():
        if count := min(budget, sum(chance >= floor for chance in draft.chances)):
            budget -= count
            yield sequence, Draft(draft.tokens[:count], draft.chances[:count])
