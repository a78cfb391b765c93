"""The handlers of OpenAI's routes."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing

from tokenwire_server.api.reply import Summary
from tokenwire_server.serving.record import Record
from tokenwire_server.transport.http.bodies import Json
from tokenwire_server.transport.http.http_call import HttpCall
from tokenwire_server.transport.http.models import Models
from tokenwire_server.transport.http.openai.bodies import ChatBody, CompletionBody
from tokenwire_server.transport.http.openai.choices import ChatChoice, TextChoice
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
        body = await asyncio.to_thread(lambda: ChatBody.read(call.take_json()))
        await self.complete(call, record, body)

    async def completions(self, call: HttpCall, record: Record) -> None:
        body = await asyncio.to_thread(lambda: CompletionBody.read(call.take_json()))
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
        if not body.stream:
            chunks = await self._replies.whole(parsed, model, record)
            whole = await asyncio.to_thread(lambda: [kind(n).whole(c) for n, c in enumerate(chunks)])
            usage = _usage([chunk.summary for chunk in chunks if chunk.summary], parsed.count)
            await call.reply({**head, "choices": whole, "usage": usage})
            return

        choices: list[ChatChoice | TextChoice] = []
        summaries: dict[int, Summary] = {}
        async with aclosing(self._replies.stream(parsed, model, record)) as stream:
            async for index, chunk in stream:
                if not choices:
                    # Every choice opens now, in order: OpenAI's client indexes them as they appear.
                    choices = [kind(n) for n in range(parsed.replies)]
                    for opening in filter(None, (choice.opening() for choice in choices)):
                        await call.event({**head, "choices": [opening]})
                await call.event({**head, "choices": [choices[index].part(chunk)]})
                if chunk.summary:
                    summaries[index] = chunk.summary
        if body.stream_options.include_usage:
            usage = _usage([summaries[index] for index in range(parsed.replies)], parsed.count)
            await call.event({**head, "choices": [], "usage": usage})
        await call.event("[DONE]")

    def _described(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "tokenwire"}


def _usage(summaries: Sequence[Summary], replies_each: int) -> Json:
    """OpenAI's `usage` object. A prompt counts once, however many replies it has."""
    firsts = [summary.usage for summary in summaries[::replies_each]]
    prompt = sum(usage.prompt_tokens for usage in firsts)
    completion = sum(summary.usage.completion_tokens for summary in summaries)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_prompt_tokens for usage in firsts)},
    }
