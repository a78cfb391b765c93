"""A model's task, and how a classifier's or an embedder's hidden states become its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.errors import WrongTaskError

Task = Literal["generate", "classify", "embed"]
Head = Task | Literal["tag"]  # a model's class: a token classifier has one of its own
Activation = Literal["softmax", "sigmoid", "none"]
Aggregation = Literal["none", "simple", "first", "average", "max"]
Vector = NDArray[np.float32]
POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")

_USES = {
    "generate": "generates text: call Generate, GenerateStream or Score (POST /v1/chat/completions)",
    "classify": "is a classifier: call Classify (POST /classify or /v1/rerank)",
    "embed": "is an embedding model: call Embed (POST /v1/embeddings)",
}


def check_task(served: Task, wanted: Task) -> None:
    if served != wanted:
        raise WrongTaskError(f"this model {_USES[served]}")


def normalized(vector: Vector) -> Vector:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


def softmax(scores: NDArray[Any]) -> NDArray[np.float64]:
    """Along the last axis."""
    shares: NDArray[np.float64] = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=np.float64)
    shares /= shares.sum(axis=-1, keepdims=True)
    return shares


def sigmoid(scores: NDArray[Any]) -> NDArray[np.float64]:
    shares: NDArray[np.float64] = np.exp(-np.logaddexp(0, -scores.astype(np.float64)))
    return shares


@dataclass(frozen=True)
class TextTemplate:
    """A chat template that sentence-transformers puts around each text, or around a query and a document."""

    source: str = ""
    is_required: bool = False  # only a sentence-transformers folder can require it
    as_parts: bool = False  # whether a message's content is a list of parts
    variables: Mapping[str, Any] = field(default_factory=dict)
    takes: Sequence[int] = ()  # the numbers of texts that it shows: 1, 2 or both


@dataclass(frozen=True)
class Pooling:
    """The part of a classifier or an embedder that follows its last layer."""

    task: Task
    width: int  # the length of the result
    # Some of POOLING_MODES, whose vectors are concatenated. If empty, the model's own head pools.
    modes: Sequence[str] = ()
    steps: Sequence[Callable[[Vector], Vector]] = ()  # applied in turn to the pooled vector
    lowers_case: bool = False  # lowercase the texts before tokenizing
    template: TextTemplate | None = None
    reads_logits: bool = False  # a causal reranker's steps take next-token logits, not hidden states

    labels: Sequence[str] = ()
    classifies_tokens: bool = False  # the head gives a row of scores for each token
    activation: Activation = "none"  # from scores to probabilities
    ranks_by_raw_score: bool = False  # a cross-encoder's folder may ask for no sigmoid
    pad_id: int | None = None  # a decoder's head reads the last token that is not this one

    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""  # a key of `prompts`
    pools_prompt: bool = True
    is_normalized: bool = False

    @property
    def head(self) -> Head:
        return "generate" if self.reads_logits else "tag" if self.classifies_tokens else self.task

    @property
    def entailment_id(self) -> int | None:
        """The output of an inference (NLI) model that zero-shot classification reads."""
        entails = (n for n, label in enumerate(self.labels) if label.lower().startswith("entail"))
        return next(entails, None) if self.width > 1 and not self.classifies_tokens else None

    @property
    def takes_only_pairs(self) -> bool:
        return bool(self.template and self.template.is_required and 1 not in self.template.takes)
