"""The requests and results of Score, Classify and Embed, which run prompts and generate nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tokenwire_server.api.conversation import Message
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_INPUTS, check_size
from tokenwire_server.api.pooling import Vector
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
    """A request to classify or to embed. Only the latter has a prompt's name and dimensions."""

    envelope: Envelope
    inputs: Sequence[Input | TextPair]
    truncation: Truncation | None = None
    prompt_name: str | None = None
    dimensions: int | None = None


@dataclass(frozen=True, slots=True)
class CandidateScore:
    logprob: float
    probability: float
    token_ids: Sequence[int]
    token_logprobs: Vector


@dataclass(frozen=True, slots=True)
class Pooled:
    """One input's embedding, or its raw scores with their probabilities and the best label."""

    values: Vector
    token_count: int
    truncated_tokens: int
    label: str = ""
    probabilities: Sequence[float] = ()
    labels: Sequence[str] = ()  # of the adapter that answered
    relevance: float = 0.0  # a reranker's score after its activation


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
