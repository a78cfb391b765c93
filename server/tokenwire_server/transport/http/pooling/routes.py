"""The routes of classifiers and embedders, and the one handler that they share."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.pooling import check_task
from tokenwire_server.api.prefill import PoolRequest
from tokenwire_server.serving.service import Service
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.body.base import Json
from tokenwire_server.transport.http.body.field_names import FieldNames
from tokenwire_server.transport.http.http_call import HttpCall
from tokenwire_server.transport.http.models import Models
from tokenwire_server.transport.http.pooling.base import PoolingBody
from tokenwire_server.transport.http.pooling.cohere import EmbedBody, EmbedV2Body, RerankBody
from tokenwire_server.transport.http.pooling.openai import (
    ClassifyBody,
    ClassifyChatBody,
    EmbeddingsBody,
    read_classify,
)
from tokenwire_server.transport.http.pooling.tei import PredictBody, TeiEmbedBody, TeiRerankBody
from tokenwire_server.transport.http.route import HUGGING_FACE, OPENAI, Api, Route

_Read = Callable[[Json], PoolingBody]


def _read_rerank(data: Json) -> PoolingBody:
    return (RerankBody if data.get("texts") is None else TeiRerankBody).read(data)


class PoolingApi:
    def __init__(self, service: Service, models: Models) -> None:
        self._service = service
        self._models = models

    def routes(self) -> list[Route]:
        def route(
            path: str,
            summary: str,
            bodies: Sequence[type[PoolingBody]],
            read: _Read | None = None,
            api: Api = OPENAI,
        ) -> Route:
            return Route(f"POST {path}", summary, partial(self.answer, read or bodies[0].read), bodies, api)

        embed, classify, rank = "Embed texts", "Classify texts", "Rank documents for a query"
        return [
            route("/v1/embeddings", embed, [EmbeddingsBody]),
            route("/v1/embed", embed, [EmbedBody]),
            route("/v2/embed", embed, [EmbedV2Body]),
            route("/embed", embed, [TeiEmbedBody], api=HUGGING_FACE),
            route("/classify", classify, [ClassifyBody, ClassifyChatBody], read_classify),
            route("/predict", classify, [PredictBody], api=HUGGING_FACE),
            route("/v1/rerank", rank, [RerankBody]),
            route("/v2/rerank", rank, [RerankBody]),
            route("/rerank", rank, [RerankBody, TeiRerankBody], _read_rerank, HUGGING_FACE),
        ]

    async def answer(self, read: _Read, call: HttpCall, record: Record) -> None:
        body = await call.body(read)
        model, info = self._models.find(body.model), self._service.info()
        check_task(info.task, body.serves)
        assert info.pooling
        with FieldNames(body.field_names).in_errors(), _named_by(body):
            fields = await record.reservation.convert(partial(body.request_fields, info.pooling))
            request = PoolRequest(record.envelope(model.adapter, body.cache_salt), **fields)
            results = await self._service.pool(body.serves, request, record)
        reply, summary = await record.reservation.convert(partial(body.reply, results.items)), results.summary
        notes = {
            "fingerprint": summary.fingerprint,
            "overridden": summary.overridden,
            "truncated_prompt_tokens": summary.truncated_prompt_tokens,
            **({"ignored_fields": call.ignored_fields} if call.ignored_fields else {}),
        }
        if body.is_bare:
            call.headers["x-tokenwire"] = json.dumps(notes)
        else:
            usage = {"prompt_tokens": summary.prompt_tokens, "total_tokens": summary.prompt_tokens}
            reply = {
                "id": record.request_id,
                "model": model.name,
                **reply,
                "usage": usage,
                "tokenwire": notes,
            }
        await call.reply(reply)


@contextmanager
def _named_by(body: PoolingBody) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise type(error)(body.name_of(error.field), error.problem) from None
