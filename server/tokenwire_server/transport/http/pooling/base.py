"""The base of the bodies that ask for Classify or Embed. Each says what to ask, and writes its own reply."""

import base64
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, WithJsonSchema

from tokenwire_server.api.errors import InvalidRequestError, WrongTaskError
from tokenwire_server.api.pooling import Pooling, Task, Vector
from tokenwire_server.api.prefill import Pooled, TextPair, check_count
from tokenwire_server.api.request import TRUNCATIONS, Truncation
from tokenwire_server.transport.http.body.base import ANY, Body, Json, Neutral, as_truncation

# As a tokenizer's `truncation` argument.
_TOKENIZER_TRUNCATIONS: dict[object, Truncation] = {
    **dict.fromkeys([True, "longest_first"], Truncation.KEEP_START),
    **dict.fromkeys([False, "do_not_truncate"], Truncation.REFUSE),
}
# The names that sentence-transformers looks for, in its order.
QUERY_PROMPTS, DOCUMENT_PROMPTS = ("query",), ("document", "passage", "corpus")


def truncation_or(aliases: Mapping[object, Truncation]) -> tuple[BeforeValidator, WithJsonSchema]:
    """The annotations of a field that takes one of our truncations, a tokenizer's or one of `aliases`."""
    known = {**_TOKENIZER_TRUNCATIONS, **aliases}

    def read(value: object) -> Truncation:
        return (isinstance(value, bool | str) and known.get(value)) or as_truncation(value)

    return BeforeValidator(read), WithJsonSchema({"enum": [*TRUNCATIONS, *known]})


AnyTruncation = Annotated[Truncation, *truncation_or({})]


class PoolingBody(Body):
    neutral: ClassVar[Neutral] = {"user": ANY}
    serves: ClassVar[Task] = "classify"
    field_names: ClassVar[Mapping[str, str]] = {}  # from PoolRequest's, as FieldNames takes them
    is_bare: ClassVar[bool] = False  # whether the reply has no room for an id, the usage and our notes
    model: str = ""
    # Extensions.
    truncation: AnyTruncation | None = None
    cache_salt: str = ""

    @abstractmethod
    def request_fields(self, pooling: Pooling) -> Json:
        """PoolRequest's fields, but for its envelope."""

    @abstractmethod
    def reply(self, results: Sequence[Pooled]) -> Any:
        """The JSON that answers this body."""

    def name_of(self, field: str) -> str:
        """The body's name for one of PoolRequest's fields that `field_names` cannot rename."""
        return field.replace(".pair.first", "[0]")

    def either_truncation(self, name: str, own: Truncation | None) -> Truncation | None:
        """What `truncation` or the API's own field asks for."""
        if own and self.truncation not in (None, own):
            raise InvalidRequestError(name, "contradicts truncation")
        return own or self.truncation


class RankingBody(PoolingBody):
    query: str = Field(min_length=1)

    def pairs(self, pooling: Pooling, documents: Sequence[str]) -> list[TextPair]:
        if pooling.width != 1 or pooling.classifies_tokens:
            raise WrongTaskError(f"this model has {pooling.width} labels, and a reranker one: POST /classify")
        check_count("inputs", len(documents))
        return [TextPair(self.query, document) for document in documents]

    def name_of(self, field: str) -> str:
        return "query" if field.endswith(".pair.first") else field


def best_first(scores: Sequence[float] | Vector) -> list[int]:
    """The indices of raw scores. Those, since a sigmoid rounds high scores to the same value."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])


def label_scores(result: Pooled) -> list[Json]:
    """Each label with its probability, or else its raw score, best first."""
    scores = result.probabilities or result.values.tolist()
    return [{"label": result.labels[n], "score": scores[n]} for n in best_first(scores)]


def written(vector: Vector, encoding: str) -> Vector | str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode() if encoding == "base64" else vector


def prompt_among(pooling: Pooling, names: Sequence[str]) -> str | None:
    """The model's prompt for a purpose. Without one, it embeds all texts alike."""
    present = [name for name in names if name in pooling.prompts]
    return max(present, key=lambda name: bool(pooling.prompts[name]), default=None)
