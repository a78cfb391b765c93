"""The bodies of /v1/embeddings, /classify and /v1/rerank, and their translation into the service's inputs."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.prefill import TextPair, check_count
from tokenwire_server.api.request import Input, TokenIds
from tokenwire_server.transport.http.body.base import (
    ANY,
    Body,
    Items,
    Json,
    Neutral,
    TruncationName,
    described_as,
)
from tokenwire_server.transport.http.openai.bodies import ChatFields

Inputs = Sequence[Input | TextPair]


class PoolingBody(Body):
    neutral: ClassVar[Neutral] = {"user": ANY}
    model: str = ""
    # Extensions.
    truncation: TruncationName | None = None
    cache_salt: str = ""


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _as_inputs(value: Any, takes_pairs: bool) -> Inputs:
    """A text, a list of token ids, or a list of either. A list of two texts in that list is a pair."""
    entries = [value] if isinstance(value, str) or _is_ids(value) else value
    if not isinstance(entries, list):
        raise InvalidRequestError("input", "must be a string or a list")
    check_count("input", len(entries))

    def as_input(index: int, entry: Any) -> Input | TextPair:
        match entry:
            case str():
                return entry
            case [str(first), str(second)] if takes_pairs:
                return TextPair(first, second)
            case _ if _is_ids(entry):
                return TokenIds(entry)
        kinds = "a string, a list of two strings or a list of token ids" if takes_pairs else "a string"
        raise InvalidRequestError(f"input[{index}]", f"must be {kinds}")

    return [as_input(index, entry) for index, entry in enumerate(entries)]


class EmbeddingsBody(PoolingBody):
    input: Annotated[Any, described_as(str | list[str])]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None  # an extension

    def inputs(self) -> Inputs:
        inputs = _as_inputs(self.input, takes_pairs=False)
        # Refuse token ids: OpenAI's clients send tiktoken's, and nothing tells those from this model's.
        if any(isinstance(each, TokenIds) for each in inputs):
            raise InvalidRequestError(
                "input",
                "must be text: token ids from another tokenizer would stand for other words. In LangChain, "
                "set check_embedding_ctx_length=False; gRPC's Embed takes this model's own ids",
            )
        return inputs


class ClassifyBody(PoolingBody):
    input: Annotated[Any, described_as(str | list[int] | list[str | tuple[str, str] | list[int]])]

    def inputs(self) -> Inputs:
        return _as_inputs(self.input, takes_pairs=True)


class ClassifyChatBody(ChatFields, PoolingBody):
    def inputs(self) -> Inputs:
        if self.add_generation_prompt:
            raise InvalidRequestError(
                "add_generation_prompt", "must be false: a classifier reads a finished chat"
            )
        return [self.model_copy(update={"add_generation_prompt": None}).chat()]


def read_classify(data: Json) -> ClassifyBody | ClassifyChatBody:
    return (ClassifyBody if data.get("messages") is None else ClassifyChatBody).read(data)


def _as_document(value: object) -> object:
    return value["text"] if isinstance(value, dict) and value.keys() == {"text"} else value


class RerankBody(PoolingBody):
    query: str = Field(min_length=1)
    documents: Items[Annotated[str, BeforeValidator(_as_document, str | dict[Literal["text"], str])]]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False

    def inputs(self) -> Inputs:
        check_count("documents", len(self.documents))
        return [TextPair(self.query, document) for document in self.documents]
