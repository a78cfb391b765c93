"""A draft, and the interface of everything that proposes one."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from tokenwire_server.engine.sequence import Sequence

MAX_DRAFT_TOKENS = 15
# The cap on acceptance rates, since no text is predictable for ever.
BEST_CHANCE = 0.99

# Holds a sequence's KV blocks for that many draft tokens. False if too few are free.
Reserve = Callable[["Sequence", int], bool]


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # that each token is accepted, with all before it


class DraftSource(Protocol):
    """The sampler checks every draft token, so no mistake of a source can change a reply."""

    def draft(
        self, most: Mapping["Sequence", int], least_chance: float, reserve: Reserve
    ) -> dict["Sequence", Draft]:
        """Up to `most` tokens after each sequence's last, whose chances are above `least_chance`."""
