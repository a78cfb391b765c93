"""The results of `score`, `classify` and `embed`. Fields have the same names and meanings as in the proto."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PrefillSummary:
    """Token counts and timings of a call that generates nothing."""

    request_id: str
    fingerprint: str
    prompt_tokens: int
    cached_prompt_tokens: int
    truncated_prompt_tokens: int
    queue_seconds: float
    total_seconds: float
    overridden: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class CandidateScore:
    """How likely one candidate reply is. `probability` is its share among the call's candidates."""

    logprob: float
    token_count: int
    probability: float
    token_ids: tuple[int, ...]
    token_logprobs: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A score for each candidate, in their order."""

    scores: tuple[CandidateScore, ...]
    summary: PrefillSummary


@dataclass(frozen=True, kw_only=True)
class Entity:
    """A span that a token classifier has labelled. `text` is the input's `[start:end]`."""

    label: str
    score: float
    start: int
    end: int
    text: str
    word: str
    token_index: int


@dataclass(frozen=True, kw_only=True)
class Classification:
    """One input's best label, with a probability and a raw score for each label; or else its entities."""

    label: str
    probabilities: tuple[float, ...]
    scores: tuple[float, ...]
    token_count: int
    truncated_tokens: int
    entities: tuple[Entity, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Classifications:
    """A classification for each input, in their order."""

    classifications: tuple[Classification, ...]
    labels: tuple[str, ...]
    summary: PrefillSummary


@dataclass(frozen=True, kw_only=True)
class Embedding:
    """One input's vector."""

    values: tuple[float, ...]
    token_count: int
    truncated_tokens: int


@dataclass(frozen=True, kw_only=True)
class Embeddings:
    """An embedding for each input, in their order."""

    embeddings: tuple[Embedding, ...]
    summary: PrefillSummary

    @property
    def vectors(self) -> list[tuple[float, ...]]:
        """The values alone, as `numpy.array` takes them."""
        return [embedding.values for embedding in self.embeddings]
