"""The requests and results of Score, Classify and Embed, which run prompts and generate nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar, cast

from tokenwire_server.api.conversation import Message
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_INPUTS, check_size
from tokenwire_server.api.pooling import Activation, Aggregation, Vector
from tokenwire_server.api.request import Envelope, Input, TokenIds, Truncation

_Result = TypeVar("_Result")
Candidate = str | Message | TokenIds


@dataclass(frozen=True, slots=True)
class TextPair:
    first: str
    second: str


def check_count(name: str, count: int) -> None:
    if not count:
        raise InvalidRequestError(name, "is empty, and at least 1 is needed")
    check_size(name, count, MAX_INPUTS, "entries")


@dataclass(frozen=True, slots=True)
class ScoreRequest:
    envelope: Envelope
    input: Input
    candidates: Sequence[Candidate]
    open_ended: bool = False


@dataclass(frozen=True, slots=True)
class PoolRequest:
    """A request to classify or to embed. The proto describes its fields."""

    envelope: Envelope
    inputs: Sequence[Input | TextPair]
    truncation: Truncation | None = None
    max_text_tokens: int | None = None
    # For an embedder.
    prompt_name: str | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    # For a sequence classifier.
    activation: Activation | None = None
    candidate_labels: Sequence[str] | None = None
    hypothesis_template: str | None = None
    multi_label: bool | None = None
    # For a token classifier.
    aggregation: Aggregation | None = None
    ignore_labels: Sequence[str] | None = None
    stride: int | None = None

    def refuse(self, names: Sequence[str], problem: str) -> None:
        """Raise if any of these fields is set."""
        for name in names:
            if getattr(self, name) is not None:
                raise InvalidRequestError(name, problem)

    def texts(self, reader: str) -> list[str]:
        """The inputs, for a `reader` that takes no other kind."""
        for index, source in enumerate(self.inputs):
            if not isinstance(source, str):
                raise InvalidRequestError(f"inputs[{index}]", f"must be one text for {reader}")
        return cast(list[str], self.inputs)


@dataclass(frozen=True, slots=True)
class CandidateScore:
    logprob: float
    probability: float
    token_ids: Sequence[int]
    token_logprobs: Vector


class Entity(NamedTuple):
    label: str
    score: float
    start: int
    end: int
    text: str
    word: str
    token_index: int


@dataclass(frozen=True, slots=True)
class Pooled:
    """One input's embedding, or its raw scores with their probabilities and the best label.

    A token classifier's `values` have a row for each token, and give the entities.
    """

    values: Vector
    token_count: int
    truncated_tokens: int
    label: str = ""
    probabilities: Sequence[float] = ()
    labels: Sequence[str] = ()  # of the adapter that answered
    relevance: float = 0.0  # a reranker's score after its activation
    entities: Sequence[Entity] = ()


@dataclass(frozen=True, slots=True)
class PrefillSummary:
    request_id: str
    fingerprint: str
    prompt_tokens: int
    cached_prompt_tokens: int
    truncated_prompt_tokens: int
    queue_seconds: float
    total_seconds: float
    overridden: Sequence[str]


@dataclass(frozen=True, slots=True)
class Results(Generic[_Result]):
    items: list[_Result]
    summary: PrefillSummary
