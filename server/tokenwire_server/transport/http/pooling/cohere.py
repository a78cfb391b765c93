"""Cohere's rerank, which is Jina's too, and Cohere's embed. Versions 1 and 2 share their bodies."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from tokenwire_server.api.pooling import Pooling, Task
from tokenwire_server.api.prefill import Pooled, check_count
from tokenwire_server.api.request import Truncation
from tokenwire_server.transport.http.body.base import Items, Json, Neutral
from tokenwire_server.transport.http.pooling.base import (
    DOCUMENT_PROMPTS,
    QUERY_PROMPTS,
    PoolingBody,
    RankingBody,
    best_first,
    prompt_among,
    written,
)

_NEUTRAL: Neutral = {**PoolingBody.neutral, "priority": [0]}
_TRUNCATIONS = {"NONE": Truncation.REFUSE, "START": Truncation.KEEP_END, "END": Truncation.KEEP_START}
_PROMPTS = {"search_query": QUERY_PROMPTS, "search_document": DOCUMENT_PROMPTS}
_Encoding = Literal["float", "base64"]


def _as_document(value: object) -> Json:
    """Only `text` is ranked. Other keys, such as an id, come back with the document."""
    match value:
        case str():
            return {"text": value}
        case dict({"text": str()}) if "image" not in value:
            return value
    raise ValueError("must be a string, or an object with a text and no image")


class RerankBody(RankingBody):
    neutral: ClassVar[Neutral] = {**_NEUTRAL, "rank_fields": [["text"]]}
    field_names: ClassVar[Mapping[str, str]] = {
        "inputs": "documents",
        "max_text_tokens": "max_tokens_per_doc",
    }
    documents: Items[Annotated[Any, BeforeValidator(_as_document, str | Json)]]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    max_tokens_per_doc: int | None = None

    def request_fields(self, pooling: Pooling) -> Json:
        pairs = self.pairs(pooling, [document["text"] for document in self.documents])
        return {"inputs": pairs, **self.set_values("truncation", max_text_tokens="max_tokens_per_doc")}

    def reply(self, results: Sequence[Pooled]) -> Json:
        def entry(index: int) -> Json:
            document = {"document": self.documents[index]} if self.return_documents else {}
            return {"index": index, "relevance_score": results[index].relevance, **document}

        order = best_first([each.values[0] for each in results])
        return {"results": [*map(entry, order[: self.top_n])], "meta": _meta(results)}


class EmbedBody(PoolingBody):
    """Version 1's. Without `embedding_types` it answers with a plain list."""

    neutral: ClassVar[Neutral] = {**_NEUTRAL, "images": [[]]}
    serves: ClassVar[Task] = "embed"
    field_names: ClassVar[Mapping[str, str]] = {
        "inputs": "texts",
        "dimensions": "output_dimension",
        "max_text_tokens": "max_tokens",
    }
    texts: Items[str]
    input_type: Literal["search_document", "search_query", "classification", "clustering"] | None = None
    embedding_types: Items[_Encoding] | None = None
    truncate: Literal["NONE", "START", "END"] | None = None
    max_tokens: int | None = None
    output_dimension: int | None = None

    def request_fields(self, pooling: Pooling) -> Json:
        check_count("inputs", len(self.texts))
        purpose = self.input_type
        return self.set_values(
            inputs="texts", max_text_tokens="max_tokens", dimensions="output_dimension"
        ) | {
            "truncation": self.either_truncation("truncate", _TRUNCATIONS.get(self.truncate or "")),
            "prompt_name": purpose and prompt_among(pooling, _PROMPTS.get(purpose, [purpose])),
        }

    def reply(self, results: Sequence[Pooled]) -> Json:
        reply: Json = {"texts": self.texts, "meta": _meta(results)}
        if not self.embedding_types:
            return reply | {
                "response_type": "embeddings_floats",
                "embeddings": [each.values for each in results],
            }
        by_type = {
            kind: [written(each.values, kind) for each in results]
            for kind in dict.fromkeys(self.embedding_types)
        }
        return reply | {"response_type": "embeddings_by_type", "embeddings": by_type}


class EmbedV2Body(EmbedBody):
    embedding_types: Items[_Encoding] = Field(["float"], min_length=1)


def _meta(results: Sequence[Pooled]) -> Json:
    return {"billed_units": {"input_tokens": sum(each.token_count for each in results)}}
