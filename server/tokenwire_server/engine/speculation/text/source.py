"""The draft source that needs no model. Each token is the likeliest guess that the grammar allows."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b

from tokenwire_server.api.errors import RequestError
from tokenwire_server.decoding.generation_job import GenerationJob
from tokenwire_server.decoding.sampler import Guide, ending_ids
from tokenwire_server.engine.sequence import Sequence
from tokenwire_server.engine.speculation.draft import BEST_CHANCE, MAX_DRAFT_TOKENS, Draft, Reserve
from tokenwire_server.engine.speculation.text.forced import forced_token
from tokenwire_server.engine.speculation.text.predictor import Guess, Predictor
from tokenwire_server.engine.speculation.text.tally import Tally
from tokenwire_server.prompts.vocabulary import Vocabulary

# Forced text can be split in several ways. A guess from the text is preferred, unless it is unlikely.
_FORCED_CHANCE, _OVERRULES_FORCED = 0.85, 0.5
# Guessing costs about 20 µs a token, which shows in a large step. There, a scope that gets drafts for under
# this share of its steps has only one sequence in `_SAMPLED` followed, to notice a change.
_LARGE_STEP, _LEAST_YIELD, _SAMPLED = 8, 0.15, 8


@dataclass(slots=True)
class _Reply:
    scope: int
    ending_ids: frozenset[int]
    predictor: Predictor | None = None
    length: int = 0  # the sequence's tokens that the predictor has seen


class TextSource:
    """All that it learns is kept by the prefix cache's scope, so one key's replies never help another's."""

    def __init__(self) -> None:
        self._tally = Tally()
        self._secret = secrets.token_bytes(16)  # so that no caller can aim a context at another's keys
        self._replies: dict[Sequence, _Reply] = {}

    def draft(
        self, most: Mapping[Sequence, int], least_chance: float, reserve: Reserve
    ) -> dict[Sequence, Draft]:
        """A placeholder token is not followed, so that sequence's draft starts with a guess at it."""
        for sequence in [sequence for sequence in self._replies if sequence.job.over]:
            _follow(sequence, self._replies.pop(sequence))
        drafts, tally = {}, self._tally
        for sequence, count in most.items():
            job = sequence.generation
            assert job
            reply = self._replies.get(sequence) or self._add(sequence, job)
            is_sampled = len(most) < _LARGE_STEP or sequence.number % _SAMPLED == 0
            if is_sampled or tally.rate(reply.scope, 1.0) > _LEAST_YIELD:
                if not (predictor := _follow(sequence, reply)):
                    tokens = _known(sequence)
                    predictor = Predictor.of(tally, reply.scope, job.vocabulary, sequence.tokens[:tokens])
                    reply.predictor, reply.length = predictor, tokens
                drafts[sequence] = _draft(predictor, job, reply.ending_ids, count, least_chance)
                tally.trial(reply.scope, bool(drafts[sequence].tokens))
        return drafts

    def _add(self, sequence: Sequence, job: GenerationJob) -> _Reply:
        scope = int.from_bytes(blake2b(sequence.root_key, key=self._secret, digest_size=7).digest())
        reply = self._replies[sequence] = _Reply(scope, ending_ids(job.request.sampling, job.vocabulary))
        return reply


def _known(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.awaits_token


def _follow(sequence: Sequence, reply: _Reply) -> Predictor | None:
    """Learn from the sequence's new tokens. None if there is no predictor, or it has fallen far behind."""
    predictor, end = reply.predictor, _known(sequence)
    if not predictor or end - reply.length > 1 + MAX_DRAFT_TOKENS:
        return None
    for token_id in sequence.tokens[reply.length : end]:
        predictor.learn(token_id)
        predictor = predictor.after(token_id)
    reply.predictor, reply.length = predictor, end
    return predictor


def _draft(
    predictor: Predictor, job: GenerationJob, last_ids: frozenset[int], most: int, least_chance: float
) -> Draft:
    """A token of `last_ids` ends the reply, and so needs no row."""
    draft, guide, chance = Draft([], []), job.guide, 1.0
    with suppress(RequestError):  # a grammar that fails is reported when the reply gets there
        while guess := _best(predictor, guide, job.vocabulary):
            if (chance := chance * guess.chance) <= least_chance or guess.token_id in last_ids:
                break
            draft.tokens.append(guess.token_id)
            draft.chances.append(chance)
            if len(draft.tokens) == most or job.has_slow_masks:
                break
            predictor = predictor.after(guess.token_id)
            if guide:
                guide = guide.fork() if guide is job.guide else guide
                guide.advance(guess.token_id)
    return draft


def _best(predictor: Predictor, guide: Guide | None, vocabulary: Vocabulary) -> Guess | None:
    guesses = [guess for guess in predictor.guesses if guess.token_id in vocabulary]
    if not guide or (allowed := guide.allowed()) is None:
        return max(guesses, default=None)
    best = max((guess for guess in guesses if allowed[guess.token_id]), default=None)
    if (forced := forced_token(allowed, vocabulary)) is None:
        return best
    token_id, is_only = forced
    if best and best.chance > (_FORCED_CHANCE if best.token_id == token_id else _OVERRULES_FORCED):
        return best
    return Guess(BEST_CHANCE if is_only else _FORCED_CHANCE, token_id)
