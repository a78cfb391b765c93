"""Lets a reply follow any one of several grammars, as when a model may call a tool or fill in a schema."""

import copy
from collections.abc import Sequence
from functools import reduce
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.decoding.constraints.guide import Guide


class EitherGuide:
    """Allows what any guide allows, and drops each guide at the first token that it bars.

    One grammar with alternatives would not do: its lexer never backtracks, and a call may start as JSON does.
    """

    def __init__(self, guides: Sequence[Guide]) -> None:
        self._guides = self._live = list(guides)
        self.end_ids = guides[0].end_ids

    @property
    def is_slow(self) -> bool:
        return any(guide.is_slow for guide in self._live)

    def allowed(self) -> NDArray[np.bool_]:
        return reduce(np.logical_or, (guide.allowed() for guide in self._live))

    def advance(self, token_id: int) -> None:
        if len(self._live) > 1:
            self._live = [guide for guide in self._live if guide.allowed()[token_id]] or self._live
        for guide in self._live:
            guide.advance(token_id)

    def fork(self) -> Self:
        other, forks = copy.copy(self), {guide: guide.fork() for guide in self._guides}
        other._guides, other._live = [*forks.values()], [forks[guide] for guide in self._live]
        return other

    def restart(self) -> None:
        self._live = self._guides
        for guide in self._guides:
            guide.restart()

    def dead_end(self) -> Exception:
        return self._live[0].dead_end()


AnswerGuide = Guide | EitherGuide


def any_of(guides: Sequence[Guide]) -> AnswerGuide:
    return EitherGuide(guides) if len(guides) > 1 else guides[0]
