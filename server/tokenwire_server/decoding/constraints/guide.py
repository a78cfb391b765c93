"""Compiles grammars, and computes the token mask for each step of a constrained reply."""

import copy
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.request import Sampling
from tokenwire_server.decoding.constraints.depth import Depth, tokens_that_open_nothing
from tokenwire_server.decoding.constraints.grammar import Grammar
from tokenwire_server.decoding.constraints.sandbox import problem_with
from tokenwire_server.prompts.vocabulary import Vocabulary

_MAX_QUOTED = 500  # an error has to fit in gRPC metadata
DEAD_END = "none of the tokens that may come next can continue it"
_REWORDINGS = {
    "\n<non-verbose/>": "",
    "NoExtensionBias": DEAD_END,
    "Enable 'coerce_one_of' option": 'Add "x-guidance": {"coerce_one_of": true}',
}
# llguidance reports its limits in its parser's terms. These are their causes, by a pattern of its message.
_LIMITS = {
    r"Current row has \d+ items|Too many items \(limit": (
        "it has too many ways to go on at one point, as an object with about 500 optional properties has; "
        "make some of them required, or group them in inner objects"
    ),
    "schema too large|grammar size .* too big": "it is too large once references and repeats are expanded",
    "lexer config.* too big|too many (states:|expressions)|fuel exhausted|lexer_fuel|if regex is empty": (
        "its patterns, lengths or choices are too complex to match; use fewer or simpler ones"
    ),
}
# All streams wait for a mask that is computed in a step, so slower ones move to another thread.
# The limits are in CPU seconds, so a busy machine does not inflate them.
QUICK_SECONDS, _QUICK_RESERVE_SECONDS = 0.0005, 0.02
# An ambiguous grammar gets slower with each token, and has to be stopped.
MASK_SECONDS = 0.02
MASK_RESERVE_SECONDS = 1.0


def _refusal(field: str, problem: str) -> InvalidRequestError:
    problem = next((cause for limit, cause in _LIMITS.items() if re.search(limit, problem)), problem)
    for theirs, ours in _REWORDINGS.items():
        problem = problem.replace(theirs, ours)
    return InvalidRequestError(field, f"cannot be enforced: {problem.strip()[:_MAX_QUOTED]}")


class Guide:
    """One reply's state in its grammar, which gives the mask for the next token."""

    def __init__(
        self, field: str, matcher: LLMatcher, size: int, end_ids: Collection[int], depth: Depth | None
    ) -> None:
        self.field = field
        self._matcher = matcher
        self._size = size
        self.end_ids = sorted(end_ids)
        self._depth = depth
        self._budget_seconds = MASK_RESERVE_SECONDS
        self._quick_seconds = [_QUICK_RESERVE_SECONDS]  # shared with forks, so that slow drafts count too
        self._has_begun = False  # the first mask is much slower than the rest, and so does not count
        self._allowed: NDArray[np.bool_] | None = None

    @property
    def is_slow(self) -> bool:
        return self._quick_seconds[0] < 0

    def allowed(self) -> NDArray[np.bool_]:
        """The token mask. End tokens are allowed only where the text is a complete match."""
        if self._allowed is None:
            bits = np.frombuffer(self._bitmask(), np.uint8)
            flags = np.unpackbits(bits, count=self._size + 1, bitorder="little").view(np.bool_)
            flags[self.end_ids] = flags[-1]
            self._allowed = self._depth.narrowed(flags[:-1]) if self._depth else flags[:-1]
        return self._allowed

    def advance(self, token_id: int) -> None:
        self._allowed, self._has_begun = None, True
        if token_id not in self.end_ids:
            self._matcher.consume_token(token_id)  # a failure shows in the next mask
            if self._depth:
                self._depth.advance(token_id)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._matcher, other._depth = self._matcher.deep_copy(), copy.copy(self._depth)
        return other

    def restart(self) -> None:
        """Forget the tokens so far, which turned out to open a thought."""
        self._allowed = None
        self._matcher.reset()

    def dead_end(self) -> Exception:
        return _refusal(self.field, DEAD_END)

    def _bitmask(self) -> bytes:
        started = time.thread_time()
        bits = self._matcher.compute_bitmask()
        spent = time.thread_time() - started
        self._budget_seconds = min(self._budget_seconds + MASK_SECONDS, MASK_RESERVE_SECONDS) - spent
        if self._has_begun:
            left = min(self._quick_seconds[0] + QUICK_SECONDS, _QUICK_RESERVE_SECONDS) - spent
            self._quick_seconds[0] = max(left, -_QUICK_RESERVE_SECONDS)
        if self._matcher.is_error():
            raise _refusal(self.field, self._matcher.get_error())
        if self._budget_seconds < 0:
            raise _refusal(
                self.field, f"it takes more than {MASK_SECONDS * 1000:g} ms a token; is it ambiguous?"
            )
        return bits


@dataclass
class _Tokens:
    """The tokenizer interface that llguidance needs."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        raise NotImplementedError("only forcing encodes text, and our grammars switch it off")


class GrammarCompiler:
    """Compiles grammars for one vocabulary, which adapters share.

    It is built at start-up, since that holds the GIL for up to a second.
    """

    def __init__(self, vocabulary: Vocabulary, starts_text: bool) -> None:
        """`starts_text` is true if a reply is a new text, as in an encoder-decoder model."""
        # Use the same bytes as Completion, so that the grammar matches exactly the text that is sent.
        pieces = [vocabulary.bytes_of(i) if i in vocabulary else b"" for i in range(vocabulary.size)]
        textless = [i for i, piece in enumerate(pieces) if not piece or i in vocabulary.special_ids]
        for token_id in textless:
            pieces[token_id] = b"<%d>" % token_id
        # One more token stands for every end token, as those differ between adapters.
        tokens = _Tokens([*pieces, b"<end>"], [*textless, vocabulary.size], vocabulary.size)
        self._tokenizer = LLTokenizer(TokenizerWrapper(tokens))
        self._new_depth = partial(Depth, pieces, tokens_that_open_nothing(pieces))
        # SentencePiece starts a text with a space, which the completion takes off again.
        spaced = next((i for i, piece in enumerate(pieces) if piece.startswith(b" ")), None)
        drops_space = spaced is not None and not vocabulary.decode([spaced]).startswith(" ")
        self._opening = '" "' if starts_text and drops_space else ""

    def compile(
        self,
        grammar: Grammar,
        vocabulary: Vocabulary,
        sampling: Sampling,
        is_over: Callable[[], bool] = lambda: False,
    ) -> Guide:
        """Compile a grammar for one request. This can take seconds, but releases the GIL."""
        # A grammar allows no special token, so one that is named as a stop has to count as an end token.
        end_ids = vocabulary.end_ids | {
            token_id
            for token_id, text in vocabulary.special_texts.items()
            if token_id in sampling.stop_token_ids or text in sampling.stop
        }
        if not end_ids:
            raise _refusal(grammar.field, "the model has no end token")
        if problem := problem_with(grammar.for_sandbox(), is_over):
            raise _refusal(grammar.field, problem)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar.serialized(self._opening), log_level=0, limits=limits)
        depth = self._new_depth() if grammar.field == "json_schema" else None
        guide = Guide(grammar.field, matcher, vocabulary.size, end_ids, depth)
        guide.allowed()  # the first mask is the slowest, and shows a grammar that nothing satisfies
        return guide
