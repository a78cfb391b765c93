"""Which tokens a grammar allows next."""

from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from tokenwire_server.decoding.constraints.grammar import Grammar
from tokenwire_server.decoding.constraints.trial import problem_with
from tokenwire_server.decoding.vocabulary import Vocabulary
from tokenwire_server.errors import InvalidRequestError

_MAX_QUOTED = 500  # an error has to fit in gRPC metadata
DEAD_END = "none of the tokens that may come next can continue it"


def _refusal(field: str, problem: str) -> InvalidRequestError:
    problem = problem.removesuffix("\n<non-verbose/>").replace("NoExtensionBias", DEAD_END)
    return InvalidRequestError(field, f"cannot be enforced: {problem.strip()[:_MAX_QUOTED]}")


class Guide:
    """One reply's place in its grammar."""

    def __init__(self, field: str, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self.field = field
        self._matcher = matcher
        self._size = vocabulary.size
        self._end_ids = sorted(vocabulary.end_ids)
        self._allowed: NDArray[np.bool_] | None = None

    def allowed(self) -> NDArray[np.bool_]:
        """A flag for each token. End tokens are allowed where the text is whole, and only there."""
        if self._allowed is None:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            if self._matcher.is_error():
                raise _refusal(self.field, self._matcher.get_error())
            flags = np.unpackbits(bits, count=self._size + 1, bitorder="little").view(np.bool_)
            flags[self._end_ids] = flags[-1]
            self._allowed = flags[:-1]
        return self._allowed

    def advance(self, token_id: int) -> None:
        self._allowed = None
        if token_id not in self._end_ids:
            self._matcher.consume_token(token_id)  # a failure shows in the next mask


@dataclass
class _Tokens:
    """What llguidance wants to know of a tokenizer."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        raise NotImplementedError("only forcing encodes text, and our grammars switch it off")


class GrammarCompiler:
    """Built at start-up, since that holds the GIL for up to a second. Adapters share it."""

    def __init__(self, vocabulary: Vocabulary, starts_text: bool) -> None:
        """`starts_text` says that replies do not continue their prompts, as with an encoder."""
        # Our own bytes, so that the grammar reads the very text that is sent.
        pieces = [vocabulary.bytes_of(i) if i in vocabulary else b"" for i in range(vocabulary.size)]
        textless = [i for i, piece in enumerate(pieces) if not piece or i in vocabulary.special_ids]
        for token_id in textless:
            pieces[token_id] = b"<%d>" % token_id
        # One more token stands for every end token, as those differ between adapters.
        tokens = _Tokens([*pieces, b"<end>"], [*textless, vocabulary.size], vocabulary.size)
        self._tokenizer = LLTokenizer(TokenizerWrapper(tokens))
        # SentencePiece starts a text with a space, which the completion takes off again.
        spaced = next((i for i, piece in enumerate(pieces) if piece.startswith(b" ")), None)
        drops_space = spaced is not None and not vocabulary.decode([spaced]).startswith(" ")
        self._opening = '" "' if starts_text and drops_space else ""

    def compile(self, grammar: Grammar, vocabulary: Vocabulary) -> Guide:
        """It can take seconds, but without the GIL."""
        if not vocabulary.end_ids:
            raise _refusal(grammar.field, "the model has no end token")
        if problem := problem_with(grammar.of_parts().serialized()):
            raise _refusal(grammar.field, problem)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar.serialized(self._opening), log_level=0, limits=limits)
        guide = Guide(grammar.field, matcher, vocabulary)
        guide.allowed()  # the first mask is the slowest, and shows a grammar that nothing satisfies
        return guide
