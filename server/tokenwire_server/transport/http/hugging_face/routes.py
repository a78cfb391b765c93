"""The handlers of Hugging Face's text generation routes: an endpoint's `POST /`, and TGI's."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

from tokenwire_server.api.reply import Chunk, FinishReason, Summary
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.body.base import Json
from tokenwire_server.transport.http.http_call import HttpCall
from tokenwire_server.transport.http.hugging_face.bodies import InputsBody, MessagesBody, read_body
from tokenwire_server.transport.http.models import Model, Models
from tokenwire_server.transport.http.notes import notes_on
from tokenwire_server.transport.http.openai.bodies import ChatBody
from tokenwire_server.transport.http.openai.routes import OpenAiApi
from tokenwire_server.transport.http.replies import Replies
from tokenwire_server.transport.http.route import HUGGING_FACE, Route

_FINISH_REASONS = {FinishReason.EOS: "eos_token", FinishReason.STOP: "stop_sequence"}


class HuggingFaceApi:
    def __init__(self, models: Models, replies: Replies, openai: OpenAiApi, reply_shape: str) -> None:
        self._models = models
        self._replies = replies
        self._openai = openai
        self._reply_shape = reply_shape

    def routes(self) -> list[Route]:
        route = partial(Route, api=HUGGING_FACE)
        return [
            route("POST /", "Run the model's task", self.answer, [InputsBody, MessagesBody]),
            route("POST /generate", "Continue a prompt", self.generate, [InputsBody]),
            route("POST /generate_stream", "Stream a continuation", self.generate_stream, [InputsBody]),
        ]

    async def answer(self, call: HttpCall, record: Record) -> None:
        body = await call.body(read_body)
        if isinstance(body, ChatBody):
            await self._openai.complete(call, record, body)
        else:
            await self._generate(call, record, body, self._reply_shape)

    async def generate(self, call: HttpCall, record: Record) -> None:
        await self._generate(call, record, await call.body(InputsBody.read), "generated_text")

    async def generate_stream(self, call: HttpCall, record: Record) -> None:
        body = await call.body(InputsBody.read)
        await self._generate(call, record, body.model_copy(update={"stream": True}), "generated_text")

    async def _generate(self, call: HttpCall, record: Record, body: InputsBody, shape: str) -> None:
        model = self._models.find(body.parameters.adapter_id)
        parsed = await record.reservation.convert(lambda: body.parsed(model.card.do_sample_temperature))
        if body.stream or body.parameters.stream:
            async with aclosing(self._replies.stream(parsed, model, record)) as stream:
                await _send_tokens(call, stream, model)
            return

        (reply,) = await self._replies.whole(parsed, model, record)
        assert reply.summary
        result: Json = {"response" if shape == "response" else "generated_text": reply.text}
        if body.parameters.details:
            tokens = await record.reservation.convert(
                lambda: [_token(t.token_id, t.text, t.logprob, model) for t in reply.logprobs]
            )
            result["details"] = (
                _details(reply.summary) | {"prefill": [], "tokens": tokens} | _reasoning(reply)
            )
        # The notes go in a header, because callers of a handler may rely on the exact keys of its reply.
        call.headers["x-tokenwire"] = json.dumps(notes_on(reply.summary, call.ignored_fields))
        await call.reply([result] if shape == "generated_text_list" else result)


async def _send_tokens(call: HttpCall, stream: AsyncIterator[tuple[int, Chunk]], model: Model) -> None:
    """Send an event for each token. The last of a chunk's tokens carries all of the chunk's text."""
    texts: list[str] = []
    async for _, chunk in stream:
        for position, token_id in enumerate(chunk.token_ids):
            is_last = position == len(chunk.token_ids) - 1
            text = chunk.text if is_last else ""
            texts.append(text)
            token = _token(
                token_id, text, chunk.logprobs[position].logprob if chunk.logprobs else None, model
            )
            if text:  # TGI's clients drop the text of a special token
                token["special"] = False
            event: Json = {"index": len(texts), "token": token, "generated_text": None, "details": None}
            if is_last:
                event |= _reasoning(chunk)
            if is_last and (summary := chunk.summary):
                whole = "".join(texts)
                event |= {
                    "generated_text": whole,
                    "details": _details(summary),
                    "tokenwire": notes_on(summary, call.ignored_fields),
                }
            await call.event(event)


def _reasoning(chunk: Chunk) -> Json:
    return {"reasoning": chunk.reasoning} if chunk.reasoning else {}


def _token(token_id: int, text: str, logprob: float | None, model: Model) -> Json:
    special = token_id in model.card.special_ids
    return {"id": token_id, "text": text, "logprob": logprob, "special": special}


def _details(summary: Summary) -> Json:
    return {
        "finish_reason": _FINISH_REASONS.get(summary.finish_reason, "length"),
        "generated_tokens": summary.usage.completion_tokens,
        "input_length": summary.usage.prompt_tokens,
        "seed": summary.seed,
    }
