"""The handlers of OpenAI's completions, chat completions and model list."""

import asyncio
import time
from contextlib import aclosing

from tokenwire_server.api.reply import Chunk
from tokenwire_server.serving.record import Record
from tokenwire_server.transport.http.bodies import Json
from tokenwire_server.transport.http.http_call import HttpCall
from tokenwire_server.transport.http.models import Models
from tokenwire_server.transport.http.notes import notes_on
from tokenwire_server.transport.http.openai.bodies import ChatBody, CompletionBody
from tokenwire_server.transport.http.openai.choices import ChatChoice, TextChoice
from tokenwire_server.transport.http.openai.usage import UsageCounter
from tokenwire_server.transport.http.replies import Replies


class OpenAiApi:
    def __init__(self, models: Models, replies: Replies) -> None:
        self._models = models
        self._replies = replies
        self._started = int(time.time())

    async def models(self, call: HttpCall, _: Record) -> None:
        await call.reply({"object": "list", "data": list(map(self._described, self._models.names()))})

    async def model(self, call: HttpCall, _: Record) -> None:
        await call.reply(self._described(self._models.find(call.request.path_params["name"]).name))

    async def chat_completions(self, call: HttpCall, record: Record) -> None:
        body = await call.body(ChatBody.read)
        await self.complete(call, record, body)

    async def completions(self, call: HttpCall, record: Record) -> None:
        body = await call.body(CompletionBody.read)
        await self.complete(call, record, body)

    async def complete(self, call: HttpCall, record: Record, body: ChatBody | CompletionBody) -> None:
        model = self._models.find(body.model)
        parsed = await asyncio.to_thread(body.parsed)
        kind = ChatChoice if isinstance(body, ChatBody) else TextChoice
        head = {
            "id": f"{kind.id_prefix}-{record.request_id}",
            "object": kind.part_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": model.name,
        }
        usage = UsageCounter(parsed.count)

        def extended(choice: Json, chunk: Chunk) -> Json:
            if chunk.summary:
                choice["tokenwire"] = notes_on(chunk.summary, call.ignored_fields)
            if body.return_token_ids:
                choice["token_ids"] = chunk.token_ids
            return choice | (prompt_ids(chunk) if kind is TextChoice else {})

        def prompt_ids(chunk: Chunk) -> Json:
            return (
                {"prompt_token_ids": chunk.prompt_ids} if body.return_token_ids and chunk.prompt_ids else {}
            )

        # As in vLLM, a chat has its one prompt's ids beside the choices, in a stream's first event.
        if not body.stream:
            chunks = await self._replies.whole(parsed, model, record)
            whole = await asyncio.to_thread(
                lambda: [extended(kind(n).whole(c), c) for n, c in enumerate(chunks)]
            )
            for index, chunk in enumerate(chunks):
                usage.add(index, chunk)
            shared = prompt_ids(chunks[0]) if kind is ChatChoice else {}
            await call.reply({**head, "choices": whole, "usage": usage.total(), **shared})
            return

        choices: list[ChatChoice | TextChoice] = []
        async with aclosing(self._replies.stream(parsed, model, record)) as stream:
            async for index, chunk in stream:
                if not choices:
                    # Every choice opens now, in order: OpenAI's client indexes them as they appear.
                    choices = [kind(n) for n in range(parsed.replies)]
                    shared = prompt_ids(chunk)
                    for opening in filter(None, (choice.opening() for choice in choices)):
                        await call.event({**head, "choices": [opening], **shared})
                        shared = {}
                usage.add(index, chunk)
                so_far = {"usage": usage.total()} if body.stream_options.continuous_usage_stats else {}
                await call.event({**head, "choices": [extended(choices[index].part(chunk), chunk)], **so_far})
        if body.stream_options.include_usage:
            await call.event({**head, "choices": [], "usage": usage.total()})
        await call.event("[DONE]")

    def _described(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "tokenwire"}
