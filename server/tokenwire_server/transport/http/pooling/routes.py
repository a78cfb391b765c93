"""The handlers of OpenAI's /v1/embeddings, vLLM's /classify, and /v1/rerank as Cohere and Jina have it."""

import base64
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from tokenwire_server.api.errors import InvalidRequestError, WrongTaskError
from tokenwire_server.api.pooling import Task, check_task
from tokenwire_server.api.prefill import Pooled, PoolRequest
from tokenwire_server.serving.service import Service
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.body.base import Json
from tokenwire_server.transport.http.body.field_names import FieldNames
from tokenwire_server.transport.http.http_call import HttpCall
from tokenwire_server.transport.http.models import Models
from tokenwire_server.transport.http.openai.bodies import CHAT_FIELD_NAMES
from tokenwire_server.transport.http.pooling.bodies import (
    ClassifyBody,
    ClassifyChatBody,
    EmbeddingsBody,
    RerankBody,
    read_classify,
)
from tokenwire_server.transport.http.route import Route

_INPUT_NAMES = {"inputs": "input"}
_CHAT_NAMES = {f"inputs[0].{name}": own for name, own in CHAT_FIELD_NAMES.items()} | {"inputs[0]": "messages"}


class PoolingApi:
    def __init__(self, service: Service, models: Models) -> None:
        self._service = service
        self._models = models

    def routes(self) -> list[Route]:
        return [
            Route("POST /v1/embeddings", "Embed texts", self.embeddings, [EmbeddingsBody]),
            Route("POST /classify", "Classify texts", self.classify, [ClassifyBody, ClassifyChatBody]),
            Route("POST /v1/rerank", "Rank documents for a query", self.rerank, [RerankBody]),
        ]

    async def embeddings(self, call: HttpCall, record: Record) -> None:
        body = await call.body(EmbeddingsBody.read)

        def entry(index: int, result: Pooled) -> Json:
            if body.encoding_format == "base64":
                vector: object = base64.b64encode(result.values.astype("<f4").tobytes()).decode()
            else:
                vector = result.values
            return {"object": "embedding", "index": index, "embedding": vector}

        await self._answer(call, record, body, "embed", _INPUT_NAMES, lambda results: _listed(entry, results))

    async def classify(self, call: HttpCall, record: Record) -> None:
        body = await call.body(read_classify)

        def entry(index: int, result: Pooled) -> Json:
            return {
                "index": index,
                "label": result.label,
                "probs": result.probabilities,
                "num_classes": len(result.labels),
                "scores": result.values.tolist(),
            }

        def described(results: list[Pooled]) -> Json:
            return _listed(entry, results) | {"labels": results[0].labels}

        names = _CHAT_NAMES if isinstance(body, ClassifyChatBody) else _INPUT_NAMES
        await self._answer(call, record, body, "classify", names, described)

    async def rerank(self, call: HttpCall, record: Record) -> None:
        body = await call.body(RerankBody.read)
        info = self._service.info()
        check_task(info.task, "classify")
        pooling = info.pooling
        assert pooling
        if pooling.width != 1:
            raise WrongTaskError(f"this model has {pooling.width} labels, and a reranker one: POST /classify")

        def ranked(results: list[Pooled]) -> Json:
            # Rank by the raw score, since a sigmoid rounds high scores to the same value.
            order = sorted(range(len(results)), key=lambda index: -results[index].values[0])
            return {"results": [entry(index, results[index]) for index in order[: body.top_n]]}

        def entry(index: int, result: Pooled) -> Json:
            document = {"document": {"text": body.documents[index]}} if body.return_documents else {}
            return {"index": index, "relevance_score": result.relevance, **document}

        await self._answer(call, record, body, "classify", {"inputs": "documents"}, ranked)

    async def _answer(
        self,
        call: HttpCall,
        record: Record,
        body: EmbeddingsBody | ClassifyBody | ClassifyChatBody | RerankBody,
        task: Task,
        field_names: Mapping[str, str],
        describe: Callable[[list[Pooled]], Json],
    ) -> None:
        model = self._models.find(body.model)
        inputs = await record.reservation.convert(body.inputs)
        request = PoolRequest(record.envelope(model.adapter, body.cache_salt), inputs, body.truncation)
        if isinstance(body, EmbeddingsBody):
            request = replace(request, prompt_name=body.prompt_name, dimensions=body.dimensions)
        with FieldNames(field_names).in_errors(), _naming_first_text(isinstance(body, RerankBody)):
            results = await self._service.pool(task, request, record)
        summary = results.summary
        notes = {
            "fingerprint": summary.fingerprint,
            "overridden": summary.overridden,
            "truncated_prompt_tokens": summary.truncated_prompt_tokens,
        }
        await call.reply(
            {
                "id": record.request_id,
                "model": model.name,
                **await record.reservation.convert(lambda: describe(results.items)),
                "usage": {"prompt_tokens": summary.prompt_tokens, "total_tokens": summary.prompt_tokens},
                "tokenwire": notes | ({"ignored_fields": call.ignored_fields} if call.ignored_fields else {}),
            }
        )


@contextmanager
def _naming_first_text(is_query: bool) -> Iterator[None]:
    """Re-raise an error about the first text of a pair under that text's name in the body."""
    try:
        yield
    except InvalidRequestError as error:
        pair, found, _ = error.field.partition(".pair.first")
        if not found:
            raise
        raise type(error)("query" if is_query else f"{pair}[0]", error.problem) from None


def _listed(entry: Callable[[int, Pooled], Json], results: list[Pooled]) -> Json:
    return {"object": "list", "data": [entry(index, result) for index, result in enumerate(results)]}
