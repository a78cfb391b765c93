"""The handlers of `POST /v1/messages` and its `count_tokens`."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing
from functools import partial

from tokenwire_server.api.errors import InternalError
from tokenwire_server.api.reply import CallState, Chunk, FinishReason, Summary, Usage
from tokenwire_server.serving.memory.estimates import chunk_bytes
from tokenwire_server.serving.service import Service
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.anthropic.bodies import CountTokensBody, MessageBody
from tokenwire_server.transport.http.anthropic.content import ContentStream, whole_content
from tokenwire_server.transport.http.body.base import Json
from tokenwire_server.transport.http.http_call import HttpCall
from tokenwire_server.transport.http.models import Models
from tokenwire_server.transport.http.notes import ignored_note, notes_on
from tokenwire_server.transport.http.replies import Replies
from tokenwire_server.transport.http.route import ANTHROPIC, Route

_STOP_REASONS = {
    FinishReason.EOS: "end_turn",
    FinishReason.STOP: "end_turn",  # at a stop of the server's, or a stop token
    FinishReason.MAX_TOKENS: "max_tokens",
    FinishReason.CONTEXT_FULL: "model_context_window_exceeded",
    FinishReason.TOOL_CALL: "tool_use",
}


class AnthropicApi:
    def __init__(self, service: Service, models: Models, replies: Replies) -> None:
        self._service = service
        self._models = models
        self._replies = replies

    def routes(self) -> list[Route]:
        route = partial(Route, api=ANTHROPIC, query={"beta": "true"})
        return [
            route("POST /v1/messages", "Create a message", self.create, [MessageBody]),
            route("POST /v1/messages/count_tokens", "Count a prompt", self.count_tokens, [CountTokensBody]),
        ]

    async def create(self, call: HttpCall, record: Record) -> None:
        body = await call.body(MessageBody.read)
        model = self._models.find(body.model)
        parsed = await record.reservation.convert(body.parsed)
        writer = _MessageWriter(body, model.name, record.request_id, call.ignored_fields)
        if not body.stream:
            (reply,) = await self._replies.whole(parsed, model, record)
            await call.reply(await record.reservation.convert(lambda: writer.whole(reply)))
            return
        async with aclosing(self._replies.stream(parsed, model, record)) as stream:
            async for _, chunk in stream:
                await call.events(writer.events(chunk), chunk_bytes(chunk))

    async def count_tokens(self, call: HttpCall, record: Record) -> None:
        body = await call.body(CountTokensBody.read)
        adapter = self._models.find(body.model).adapter
        chat, field_names = await record.reservation.convert(body.chat)
        with field_names.in_errors():
            tokenized = await self._service.tokenize(chat, adapter, record)
        await call.reply({"input_tokens": len(tokenized.token_ids), **ignored_note(call.ignored_fields)})


class _MessageWriter:
    def __init__(self, body: MessageBody, model: str, request_id: str, ignored_fields: list[str]) -> None:
        self._head = {"id": f"msg_{request_id}", "type": "message", "role": "assistant", "model": model}
        self._request_id = request_id
        self._stops = body.stop_sequences or ()
        self._omits_thinking = body.thinking.display == "omitted"
        self._ignored_fields = ignored_fields
        self._content = ContentStream(self._omits_thinking)

    def whole(self, reply: Chunk) -> Json:
        assert reply.summary
        content = {"content": whole_content(reply, self._omits_thinking)}
        return self._head | content | _stop(reply.summary, self._stops) | self._totals(reply.summary)

    def events(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.prompt_ids:
            # The cache's share is known only at the end, and message_delta's counts replace these.
            usage = _usage(Usage(len(chunk.prompt_ids), 0, 0, 0))
            begun: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            yield {"type": "message_start", "message": self._head | begun}
        self._check_calls(chunk)
        yield from self._content.events(chunk)
        if summary := chunk.summary:
            yield {"type": "message_delta", "delta": _stop(summary, self._stops), **self._totals(summary)}
            yield {"type": "message_stop"}

    def _check_calls(self, chunk: Chunk) -> None:
        """The SDK completes partial JSON, so an agent would run half a call unless a limit ended it."""
        is_cut = chunk.summary and chunk.summary.finish_reason.is_a_limit
        if not is_cut and any(delta.state is CallState.ABANDONED for delta in chunk.call_deltas):
            raise InternalError(self._request_id, "the model did not finish a tool call that it had begun")

    def _totals(self, summary: Summary) -> Json:
        return {"usage": _usage(summary.usage), "tokenwire": notes_on(summary, self._ignored_fields)}


def _stop(summary: Summary, stop_sequences: Sequence[str]) -> Json:
    if summary.finish_reason is FinishReason.STOP and summary.matched_stop in stop_sequences:
        return {"stop_reason": "stop_sequence", "stop_sequence": summary.matched_stop}
    return {"stop_reason": _STOP_REASONS[summary.finish_reason], "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """Anthropic's three counts of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_prompt_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
