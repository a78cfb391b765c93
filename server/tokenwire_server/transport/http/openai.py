"""OpenAI's routes over the service."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

from tokenwire_server.errors import RequestError
from tokenwire_server.reply import Summary
from tokenwire_server.transport.http.bodies import in_callers_terms
from tokenwire_server.transport.http.exchange import Exchange, http_status
from tokenwire_server.transport.http.openai_bodies import FIELD_NAMES, ChatBody, CompletionBody
from tokenwire_server.transport.http.openai_choices import ChatChoice, Json, TextChoice
from tokenwire_server.transport.http.replies import Replies

_ERROR_KINDS = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ERROR_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = _ERROR_KINDS.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe_error(error: RequestError) -> Json:
    param, message = in_callers_terms(error, FIELD_NAMES)
    return error_body(http_status(error), message, param, _ERROR_CODES.get(http_status(error)))


class OpenAiApi:
    def __init__(self, replies: Replies) -> None:
        self._replies = replies
        self._started = int(time.time())

    async def models(self, exchange: Exchange) -> None:
        await exchange.reply(
            {"object": "list", "data": [self._model(n) for n in self._replies.model_names()]}
        )

    async def model(self, exchange: Exchange) -> None:
        await exchange.reply(self._model(self._real_name(exchange.request.path_params["name"])))

    async def chat_completions(self, exchange: Exchange) -> None:
        await self.complete(exchange, await asyncio.to_thread(lambda: ChatBody.read(exchange.take_json())))

    async def completions(self, exchange: Exchange) -> None:
        await self.complete(
            exchange, await asyncio.to_thread(lambda: CompletionBody.read(exchange.take_json()))
        )

    async def complete(self, exchange: Exchange, body: ChatBody | CompletionBody) -> None:
        ask = await asyncio.to_thread(body.ask)
        kind = ChatChoice if isinstance(body, ChatBody) else TextChoice
        head = {
            "id": f"{kind.id_prefix}-{exchange.record.request_id}",
            "object": kind.part_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": self._real_name(ask.model),
        }
        summaries: dict[int, Summary] = {}
        if not body.stream:
            chunks = await self._replies.whole(ask, exchange.record)
            summaries = {index: chunk.summary for index, chunk in enumerate(chunks) if chunk.summary}
            whole = await asyncio.to_thread(list, (kind(i, False).write(c) for i, c in enumerate(chunks)))
            await exchange.reply({**head, "choices": whole, "usage": _usage(summaries, ask.count)})
            return
        choices: dict[int, Any] = {}
        async with aclosing(self._replies.stream(ask, exchange.record)) as stream:
            async for index, chunk in stream:
                choice = choices.setdefault(index, kind(index, True))
                await exchange.event({**head, "choices": [choice.write(chunk)]})
                summaries |= {index: chunk.summary} if chunk.summary else {}
        if body.stream_options and body.stream_options.include_usage:
            await exchange.event({**head, "choices": [], "usage": _usage(summaries, ask.count)})
        await exchange.event("[DONE]")

    def _real_name(self, name: str) -> str:
        self._replies.adapter_of(name)  # refuses an unknown one
        names = self._replies.model_names()
        return name if name in names else names[0]

    def _model(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "tokenwire"}


def _usage(summaries: Mapping[int, Summary], replies_each: int) -> Json:
    """A prompt counts once, however many replies it has."""
    firsts = [summary.usage for index, summary in summaries.items() if index % replies_each == 0]
    prompt = sum(usage.prompt_tokens for usage in firsts)
    completion = sum(summary.usage.completion_tokens for summary in summaries.values())
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_prompt_tokens for usage in firsts)},
    }
