"""The handlers of OpenAI's completions, chat completions and model list."""

import time
from contextlib import aclosing

from tokenwire_server.serving.memory.estimates import chunk_bytes
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.body.base import Json
from tokenwire_server.transport.http.http_call import HttpCall
from tokenwire_server.transport.http.models import Models
from tokenwire_server.transport.http.openai.bodies import ChatBody, CompletionBody
from tokenwire_server.transport.http.openai.completion import CompletionWriter
from tokenwire_server.transport.http.replies import Replies
from tokenwire_server.transport.http.route import Route


class OpenAiApi:
    def __init__(self, models: Models, replies: Replies) -> None:
        self._models = models
        self._replies = replies
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("POST /v1/chat/completions", "Answer a chat", self.chat_completions, [ChatBody]),
            Route("POST /v1/completions", "Continue a prompt", self.completions, [CompletionBody]),
            Route("GET /v1/models", "List the models and adapters", self.models),
            Route("GET /v1/models/{name:path}", "Describe a model or an adapter", self.model),
        ]

    async def models(self, call: HttpCall, _: Record) -> None:
        await call.reply({"object": "list", "data": list(map(self._described, self._models.names()))})

    async def model(self, call: HttpCall, _: Record) -> None:
        await call.reply(self._described(self._models.find(call.request.path_params["name"]).name))

    async def chat_completions(self, call: HttpCall, record: Record) -> None:
        await self.complete(call, record, await call.body(ChatBody.read))

    async def completions(self, call: HttpCall, record: Record) -> None:
        await self.complete(call, record, await call.body(CompletionBody.read))

    async def complete(self, call: HttpCall, record: Record, body: ChatBody | CompletionBody) -> None:
        model = self._models.find(body.model)
        parsed = await record.reservation.convert(body.parsed)
        writer = CompletionWriter(body, parsed.replies, model.name, record.request_id, call.ignored_fields)
        if not body.stream:
            chunks = await self._replies.whole(parsed, model, record)
            await call.reply(await record.reservation.convert(lambda: writer.whole(chunks)))
            return
        async with aclosing(self._replies.stream(parsed, model, record)) as stream:
            async for index, chunk in stream:
                await call.events(writer.events(index, chunk), chunk_bytes(chunk))
        for last in writer.last_events():
            await call.event(last)

    def _described(self, name: str) -> Json:
        described = {"id": name, "object": "model", "created": self._started, "owned_by": "tokenwire"}
        return described | {"max_model_len": self._models.context_tokens}  # as in vLLM
