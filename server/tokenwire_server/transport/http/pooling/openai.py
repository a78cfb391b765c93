"""OpenAI's /v1/embeddings, with the fields that Jina adds, and vLLM's /classify."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.pooling import Pooling, Task
from tokenwire_server.api.prefill import Pooled, TextPair, check_count
from tokenwire_server.api.request import Input, TokenIds, Truncation
from tokenwire_server.transport.http.body.base import Json, Neutral, described_as
from tokenwire_server.transport.http.openai.bodies import CHAT_FIELD_NAMES, ChatFields
from tokenwire_server.transport.http.pooling.base import (
    DOCUMENT_PROMPTS,
    QUERY_PROMPTS,
    PoolingBody,
    prompt_among,
    written,
)

_JINA_PROMPTS = {"retrieval.query": QUERY_PROMPTS, "retrieval.passage": DOCUMENT_PROMPTS}
_JinaTask = Literal["retrieval.query", "retrieval.passage", "text-matching", "classification", "separation"]


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _as_inputs(value: Any, takes_pairs: bool) -> list[Input | TextPair]:
    """A text, a list of token ids, or a list of either. A list of two texts in that list is a pair."""
    entries = [value] if isinstance(value, str) or _is_ids(value) else value
    if not isinstance(entries, list):
        raise InvalidRequestError("input", "must be a string or a list")
    check_count("input", len(entries))

    def as_input(index: int, entry: Any) -> Input | TextPair:
        match entry:
            case str():
                return entry
            case {"text": str(text)} if len(entry) == 1:  # Jina's
                return text
            case [str(first), str(second)] if takes_pairs:
                return TextPair(first, second)
            case _ if _is_ids(entry):
                return TokenIds(entry)
        kinds = "a string, a list of two strings or a list of token ids" if takes_pairs else "a string"
        raise InvalidRequestError(f"input[{index}]", f"must be {kinds}")

    return [as_input(index, entry) for index, entry in enumerate(entries)]


class EmbeddingsBody(PoolingBody):
    neutral: ClassVar[Neutral] = {**PoolingBody.neutral, "late_chunking": [False], "encoding_type": ["float"]}
    serves: ClassVar[Task] = "embed"
    field_names: ClassVar[Mapping[str, str]] = {"inputs": "input"}
    input: Annotated[Any, described_as(str | list[str | dict[Literal["text"], str]])]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None  # an extension
    # Jina's.
    embedding_type: Literal["float", "base64"] = "float"
    task: _JinaTask | None = None
    normalized: bool | None = None
    truncate: bool | None = None

    def request_fields(self, pooling: Pooling) -> Json:
        inputs = _as_inputs(self.input, takes_pairs=False)
        # Refuse token ids: OpenAI's clients send tiktoken's, and nothing tells those from this model's.
        if any(isinstance(each, TokenIds) for each in inputs):
            raise InvalidRequestError(
                "input",
                "must be text: token ids from another tokenizer would stand for other words. In LangChain, "
                "set check_embedding_ctx_length=False; gRPC's Embed takes this model's own ids",
            )
        prompt_name = self.prompt_name
        if self.task and prompt_name is None:
            prompt_name = prompt_among(pooling, [self.task, *_JINA_PROMPTS.get(self.task, ())])
        own = None if self.truncate is None else Truncation.KEEP_START if self.truncate else Truncation.REFUSE
        return self.set_values("dimensions", normalize="normalized") | {
            "inputs": inputs,
            "truncation": self.either_truncation("truncate", own),
            "prompt_name": prompt_name,
        }

    def reply(self, results: Sequence[Pooled]) -> Json:
        encoding = self.encoding_format or self.embedding_type
        return _listed(
            [{"object": "embedding", "embedding": written(each.values, encoding)} for each in results]
        )


class _Classifying(PoolingBody):
    def reply(self, results: Sequence[Pooled]) -> Json:
        return _listed([*map(_classification, results)]) | {"labels": results[0].labels}


class ClassifyBody(_Classifying):
    field_names: ClassVar[Mapping[str, str]] = {"inputs": "input"}
    input: Annotated[Any, described_as(str | list[int] | list[str | tuple[str, str] | list[int]])]

    def request_fields(self, pooling: Pooling) -> Json:
        return {"inputs": _as_inputs(self.input, takes_pairs=True), "truncation": self.truncation}


class ClassifyChatBody(ChatFields, _Classifying):
    field_names: ClassVar[Mapping[str, str]] = {
        **{f"inputs[0].{name}": own for name, own in CHAT_FIELD_NAMES.items()},
        "inputs[0]": "messages",
    }

    def request_fields(self, pooling: Pooling) -> Json:
        if self.add_generation_prompt:
            raise InvalidRequestError(
                "add_generation_prompt", "must be false: a classifier reads a finished chat"
            )
        chat = self.model_copy(update={"add_generation_prompt": None}).chat()
        return {"inputs": [chat], "truncation": self.truncation}


def read_classify(data: Json) -> PoolingBody:
    return (ClassifyBody if data.get("messages") is None else ClassifyChatBody).read(data)


def _classification(result: Pooled) -> Json:
    if result.values.ndim == 2:
        return {"entities": [entity._asdict() for entity in result.entities]}
    return {
        "label": result.label,
        "probs": result.probabilities,
        "num_classes": len(result.labels),
        "scores": result.values.tolist(),
    }


def _listed(entries: list[Json]) -> Json:
    return {"object": "list", "data": [{"index": index, **entry} for index, entry in enumerate(entries)]}
