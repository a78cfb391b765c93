"""The bodies of `POST /` on a classifier or an embedder: one for each of Hugging Face's tasks.

A reply has the shape that InferenceClient reads. An endpoint's default handler returns what its pipeline
does, which differs for four tasks.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_INT32
from tokenwire_server.api.pooling import Activation, Aggregation, Pooling, Task, check_task
from tokenwire_server.api.prefill import Entity, Pooled, TextPair, check_count
from tokenwire_server.transport.http.body.base import ANY, Body, Items, Json, Neutral, described_as
from tokenwire_server.transport.http.hugging_face.bodies import Options
from tokenwire_server.transport.http.pooling.base import AnyTruncation, PoolingBody, label_scores
from tokenwire_server.transport.http.pooling.tei import TeiEmbedBody, TeiRerankBody

_Texts = Annotated[Any, described_as(str | list[str])]
_PARAMETERS = ("candidate_labels", "hypothesis_template", "multi_label", "ignore_labels", "stride")


class _Parameters(Body):
    neutral: ClassVar[Neutral] = {"batch_size": ANY, "padding": ANY}  # no result depends on its batch
    truncation: AnyTruncation | None = None


class _TaskBody(PoolingBody):
    is_bare: ClassVar[bool] = True
    field_names: ClassVar[Mapping[str, str]] = {name: f"parameters.{name}" for name in _PARAMETERS}
    inputs: Any
    parameters: _Parameters = _Parameters()
    options: Options | None = None
    _as_pipeline: bool = PrivateAttr(False)

    def shaped(self, as_pipeline: bool) -> Self:
        self._as_pipeline = as_pipeline
        return self

    def common_fields(self, entries: Sequence[object]) -> Json:
        check_count("inputs", len(entries))
        return {
            "inputs": [_as_input(f"inputs[{index}]", entry) for index, entry in enumerate(entries)],
            "truncation": self.either_truncation("parameters.truncation", self.parameters.truncation),
        }

    @property
    def entries(self) -> list[Any]:
        return self.inputs if isinstance(self.inputs, list) else [self.inputs]

    def like_inputs(self, replies: list[Any]) -> Any:
        return replies if isinstance(self.inputs, list) else replies[0]

    def name_of(self, field: str) -> str:
        field = field.replace(".pair.first", ".text")
        return field if isinstance(self.inputs, list) else field.replace("inputs[0]", "inputs")


def _as_input(field: str, entry: object) -> str | TextPair:
    match entry:
        case str(text):
            return text
        case {"text": str(text), **others} if not others:
            return text
        case {"text": str(first), "text_pair": str(second), **others} if not others:
            return TextPair(first, second)
    raise InvalidRequestError(field, "must be a string, or an object with a text and a text_pair")


class _TextParameters(_Parameters):
    top_k: int | None = Field(default=None, ge=1)
    function_to_apply: Activation | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_all(cls, data: Any) -> Any:
        """Elsewhere a null is an absent field, but the pipeline takes this one for all labels."""
        return (
            data | {"top_k": MAX_INT32} if isinstance(data, dict) and data.get("top_k", 1) is None else data
        )


class TextClassificationBody(_TaskBody):
    inputs: Annotated[Any, described_as(str | dict[str, str] | list[str | dict[str, str]])]
    parameters: _TextParameters = _TextParameters()

    def request_fields(self, pooling: Pooling) -> Json:
        return self.common_fields(self.entries) | {"activation": self.parameters.function_to_apply}

    def reply(self, results: Sequence[Pooled]) -> Any:
        top_k = self.parameters.top_k
        replies = [label_scores(each)[: top_k or 1] for each in results]
        if not self._as_pipeline:
            return replies
        if top_k:
            return self.like_inputs(replies)
        best = [labels[0] for labels in replies]
        return best if isinstance(self.inputs, str) else self.like_inputs(best)


def _as_labels(value: object) -> object:
    return [*filter(None, map(str.strip, value.split(",")))] if isinstance(value, str) else value


class _ZeroShotParameters(_Parameters):
    candidate_labels: Annotated[Items[str], BeforeValidator(_as_labels, str | list[str])]
    hypothesis_template: str | None = None
    multi_label: bool = False


class ZeroShotBody(_TaskBody):
    inputs: _Texts
    parameters: _ZeroShotParameters

    def request_fields(self, pooling: Pooling) -> Json:
        own = self.parameters.set_values("candidate_labels", "hypothesis_template", "multi_label")
        return self.common_fields(self.entries) | own

    def reply(self, results: Sequence[Pooled]) -> Any:
        replies: list[Any] = [*map(label_scores, results)]
        if self._as_pipeline:
            replies = [
                {
                    "sequence": text,
                    **{f"{key}s": [each[key] for each in labels] for key in ("label", "score")},
                }
                for text, labels in zip(self.entries, replies, strict=True)
            ]
        return self.like_inputs(replies)


class _TokenParameters(_Parameters):
    aggregation_strategy: Aggregation = "none"
    ignore_labels: Items[str] | None = None
    stride: int | None = None


class TokenClassificationBody(_TaskBody):
    inputs: _Texts
    parameters: _TokenParameters = _TokenParameters()

    def request_fields(self, pooling: Pooling) -> Json:
        own = self.parameters.set_values("ignore_labels", "stride", aggregation="aggregation_strategy")
        return self.common_fields(self.entries) | own

    def reply(self, results: Sequence[Pooled]) -> Any:
        def entry(entity: Entity) -> Json:
            named: Json = {"entity_group": entity.label}
            if self.parameters.aggregation_strategy == "none":
                named = {"entity": entity.label, "index": entity.token_index}
            return named | {
                "score": entity.score,
                "word": entity.word,
                "start": entity.start,
                "end": entity.end,
            }

        return self.like_inputs([[*map(entry, each.entities)] for each in results])


class FeatureExtractionBody(_TaskBody, TeiEmbedBody):
    """The task's fields are text-embeddings-inference's, but the model's folder decides on normalizing."""

    neutral: ClassVar[Neutral] = {**PoolingBody.neutral, "encoding_format": ["float"]}
    inputs: _Texts
    normalize: bool | None = None

    def request_fields(self, pooling: Pooling) -> Json:
        fields = self.common_fields(self.entries) | self.set_values("normalize", "prompt_name", "dimensions")
        if any(isinstance(each, TextPair) for each in fields["inputs"]):
            raise InvalidRequestError("inputs", "must be a string or a list of strings")
        return fields | {"truncation": self.truncation_mode() or fields["truncation"]}

    def reply(self, results: Sequence[Pooled]) -> Any:
        vectors = self.like_inputs([each.values for each in results])
        return {"embeddings": vectors} if self._as_pipeline else vectors


class _Sentences(Body):
    source_sentence: str
    sentences: Items[str] = Field(min_length=1)


class SimilarityBody(_TaskBody):
    serves: ClassVar[Task] = "embed"
    inputs: _Sentences

    def request_fields(self, pooling: Pooling) -> Json:
        return self.common_fields([*self.inputs.sentences, self.inputs.source_sentence]) | {"normalize": True}

    def reply(self, results: Sequence[Pooled]) -> Any:
        *others, source = (each.values for each in results)
        cosines = np.stack(others) @ source
        return {"similarities": cosines} if self._as_pipeline else cosines

    def name_of(self, field: str) -> str:
        is_source = field == f"inputs[{len(self.inputs.sentences)}]"
        return "inputs.source_sentence" if is_source else field.replace("inputs", "inputs.sentences")


TASK_BODIES = (
    TextClassificationBody,
    ZeroShotBody,
    TokenClassificationBody,
    FeatureExtractionBody,
    SimilarityBody,
    TeiRerankBody,
)


def read_task(pooling: Pooling, as_pipeline: bool, data: Json) -> PoolingBody:
    """The model and the body's form tell the task."""
    if data.get("messages") is not None:
        check_task(pooling.task, "generate")
    kind: type[_TaskBody] = TextClassificationBody
    parameters = data.get("parameters")
    if pooling.task == "embed":
        kind = SimilarityBody if isinstance(data.get("inputs"), dict) else FeatureExtractionBody
    elif pooling.classifies_tokens:
        kind = TokenClassificationBody
    elif data.get("texts") is not None:
        return TeiRerankBody.read(data)
    elif isinstance(parameters, dict) and parameters.get("candidate_labels") is not None:
        kind = ZeroShotBody
    return kind.read(data).shaped(as_pipeline)
