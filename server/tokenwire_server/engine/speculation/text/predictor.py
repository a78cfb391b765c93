"""Weighs the guesses of prompt lookup and of earlier replies, by how often such guesses were right."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from tokenwire_server.engine.speculation.draft import BEST_CHANCE
from tokenwire_server.engine.speculation.text.earlier_replies import ReplyContext
from tokenwire_server.engine.speculation.text.prompt_lookup import PromptLookup
from tokenwire_server.engine.speculation.text.tally import Tally
from tokenwire_server.prompts.vocabulary import Vocabulary

# By the bit length of prompt lookup's match in tokens, the acceptance rate that a scope starts with.
_COPY_CHANCES = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9)
_RECORD_GRADES = 5


class Guess(NamedTuple):
    chance: float
    token_id: int
    kinds: tuple[int, ...] = ()  # the keys of the rates behind `chance`, from general to specific


class Predictor(NamedTuple):
    """One position of a reply. It is immutable, so a draft can run ahead of it."""

    tally: Tally
    lookup: PromptLookup
    context: ReplyContext
    guesses: list[Guess]  # for the next token

    @classmethod
    def of(cls, tally: Tally, scope: int, vocabulary: Vocabulary, token_ids: Sequence[int]) -> Self:
        lookup, context = PromptLookup.of(vocabulary, token_ids), ReplyContext.of(scope, token_ids)
        return cls(tally, lookup, context, _guesses(tally, lookup, context))

    def after(self, token_id: int) -> Self:
        tally = self.tally
        lookup, context = self.lookup.after(token_id), self.context.after(token_id, tally)
        return type(self)(tally, lookup, context, _guesses(tally, lookup, context))

    def learn(self, token_id: int) -> None:
        """Count the token that the sampler chose here, whether or not it was drafted."""
        for guess in self.guesses:
            for kind in guess.kinds:
                self.tally.trial(kind, guess.token_id == token_id)
        for key in self.context.keys:
            self.tally.vote(key, token_id)


def _guesses(tally: Tally, lookup: PromptLookup, context: ReplyContext) -> list[Guess]:
    copied, usual = lookup.guess(), context.usual(tally)
    match = min(lookup.matched.bit_length(), len(_COPY_CHANCES) - 1)
    priors = {} if copied is None else {copied: _COPY_CHANCES[match]}
    record = None
    if usual:
        record = int(_RECORD_GRADES * usual.chance), usual.is_repeated
        prior = usual.chance if usual.is_repeated else usual.chance / 2
        priors[usual.token_id] = 1 - (1 - prior) * (1 - priors.get(usual.token_id, 0))
    guesses = []
    for token_id, chance in priors.items():
        origin = context.scope, token_id == copied, len(priors)
        # The token's own rate tells where a copy ends: a name is copied, and the " from" after it is not.
        kinds = (
            hash((origin, match, record or ())),
            hash((origin, token_id)),
            hash((origin, token_id, -1, context.landmarks[-2:])),
        )
        for kind in kinds:
            chance = tally.rate(kind, chance)
        guesses.append(Guess(min(chance, BEST_CHANCE), token_id, kinds))
    return guesses
