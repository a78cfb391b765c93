"""Follows a reply's thinking token by token: it bounds the thought, and holds a grammar back until its end.

The sampler may be ahead of the text, so this cannot ask the reply parser.
"""

import copy
from collections import deque
from collections.abc import Callable, Collection
from enum import Enum, auto
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.decoding.constraints.either import AnswerGuide
from tokenwire_server.prompts.forms.thinking import Thinking
from tokenwire_server.prompts.vocabulary import Vocabulary

Mask = NDArray[np.bool_]
_LONGEST_INDENT = 8  # bytes of whitespace before the opening tag, as the reply parser allows


class Phase(Enum):
    START = auto()  # a thought may open
    THOUGHT = auto()
    ANSWER = auto()


class ThoughtTokens:
    """One model's thinking tags as tokens."""

    def __init__(
        self, thinking: Thinking, vocabulary: Vocabulary, encode: Callable[[str], list[int]]
    ) -> None:
        self.vocabulary = vocabulary
        self.opening, self.closing = (tag.encode() for tag in thinking.tags)
        self.opening_ids = encode(thinking.opening.rstrip())
        self.closing_ids, self.gap_ids = encode(thinking.closing), encode(thinking.gap)

    @cached_property
    def inner_ends(self) -> dict[int, bytes]:
        """The tokens in which the closing tag could end before the token does."""
        pieces = (
            (i, self.vocabulary.bytes_of(i)) for i in range(self.vocabulary.size) if i in self.vocabulary
        )
        return {token_id: piece for token_id, piece in pieces if self.closing[-1:] in piece[:-1]}


class ThoughtGuide:
    """A guide for the sampler. It masks nothing while the model is free to think."""

    def __init__(
        self,
        tokens: ThoughtTokens,
        phase: Phase,
        budget: int | None,
        answer: AnswerGuide | None,
        skipped: Collection[int],
    ) -> None:
        """`skipped` are the special tokens that the text leaves out, so that a tag can run across one."""
        self._skipped = skipped
        self._tokens, self._phase, self._budget, self._answer = tokens, phase, budget, answer
        self._inner_ends = tokens.inner_ends if answer else {}
        self._start: list[int] = []  # the reply, while it may be the opening tag
        self._is_answer = True  # whether the grammar has allowed every token of `_start`
        self._tail = b""  # as much of the text as could be the start of a tag
        self._forced: deque[int] = deque()
        self._thought = 0  # tokens between the tags
        self.reasoning_tokens = 0
        self.steers = bool(answer) or budget is not None  # whether it can ever mask a token
        self._close_if_spent()

    @property
    def is_slow(self) -> bool:
        return bool(self._answer and self._answer.is_slow)

    def allowed(self) -> Mask | None:
        if self._forced:
            return self._only(self._forced[0])
        if not self._answer:
            return None
        if self._phase is Phase.THOUGHT:
            return self._while_thinking(self._answer)
        count, opening = len(self._start), self._tokens.opening_ids
        if self._phase is Phase.START and count < len(opening) and self._start == opening[:count]:
            opens = self._only(opening[count])
            return opens | self._answer.allowed() if self._is_answer else opens
        return self._answer.allowed()

    def advance(self, token_id: int) -> None:
        if self._forced:
            self._forced.popleft()
            self.reasoning_tokens += 1
        elif self._phase is Phase.START:
            self._advance_start(token_id)
        elif self._phase is Phase.THOUGHT:
            self._advance_thought(token_id)
        elif self._answer:
            self._answer.advance(token_id)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._start, other._forced = self._start.copy(), self._forced.copy()
        other._answer = self._answer and self._answer.fork()
        return other

    def dead_end(self) -> Exception:
        if self._answer and not self._forced:
            return self._answer.dead_end()
        return InvalidRequestError(
            "sampling.max_reasoning_tokens", "the tokens that close a thought are barred"
        )

    def _advance_start(self, token_id: int) -> None:
        self._start.append(token_id)
        self._tail += self._bytes_of(token_id)
        text, opening = self._tail.lstrip(), self._tokens.opening
        if len(self._tail) - len(text) > _LONGEST_INDENT or not opening.startswith(text[: len(opening)]):
            self._phase = Phase.ANSWER
        elif text.startswith(opening):
            self._phase, self._tail, self.reasoning_tokens = Phase.THOUGHT, b"", len(self._start)
            if self._answer:
                self._answer.restart()
            return self._close_if_spent()
        if self._answer and self._is_answer:
            self._is_answer = bool(self._answer.allowed()[token_id])
            if self._is_answer:
                self._answer.advance(token_id)
        return None

    def _advance_thought(self, token_id: int) -> None:
        closing = self._tokens.closing
        self._tail = self._tail[-len(closing) :] + self._bytes_of(token_id)
        self._thought += 1
        self.reasoning_tokens += 1
        if closing in self._tail:
            self._phase = Phase.ANSWER
            # The parser takes this whitespace off the text, so the grammar must not be the one to write it.
            self._forced += self._tokens.gap_ids if self._answer else ()
        elif not self._started_closing():
            self._close_if_spent()

    def _close_if_spent(self) -> None:
        if self._phase is Phase.THOUGHT and self._budget is not None and self._thought >= self._budget:
            self._phase = Phase.ANSWER
            self._forced += self._tokens.closing_ids

    def _started_closing(self) -> bool:
        """Whether the text ends inside the closing tag. The budget waits for that, but not for ever."""
        closing = self._tokens.closing
        within = self._budget is None or self._thought < self._budget + len(closing)
        return within and any(self._tail.endswith(closing[:count]) for count in range(1, len(closing)))

    def _while_thinking(self, answer: AnswerGuide) -> Mask:
        """The mask within a thought: no end token, and no token that runs past the closing tag."""
        mask = np.ones(self._tokens.vocabulary.size, np.bool_)
        mask[answer.end_ids] = False
        closing = self._tokens.closing
        if closing[:1] in self._tail[-len(closing) :]:
            mask[[i for i, piece in self._inner_ends.items() if closing in self._tail + piece[:-1]]] = False
        return mask

    def _bytes_of(self, token_id: int) -> bytes:
        return b"" if token_id in self._skipped else self._tokens.vocabulary.bytes_of(token_id)

    def _only(self, token_id: int) -> Mask:
        mask = np.zeros(self._tokens.vocabulary.size, np.bool_)
        mask[token_id] = True
        return mask
