"""The handlers of Hugging Face's routes: an endpoint's `POST /`, and TGI's."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.reply import Chunk, FinishReason, Summary
from tokenwire_server.serving.service import Service
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.body.base import Json
from tokenwire_server.transport.http.http_call import HttpCall
from tokenwire_server.transport.http.hugging_face.bodies import (
    InputsBody,
    MessagesBody,
    Seq2SeqBody,
    read_body,
)
from tokenwire_server.transport.http.hugging_face.tasks import TASK_BODIES, read_task
from tokenwire_server.transport.http.models import Model, Models
from tokenwire_server.transport.http.notes import notes_on
from tokenwire_server.transport.http.openai.bodies import ChatBody
from tokenwire_server.transport.http.openai.routes import OpenAiApi
from tokenwire_server.transport.http.pooling.routes import PoolingApi
from tokenwire_server.transport.http.replies import Replies
from tokenwire_server.transport.http.route import HUGGING_FACE, Route

_FINISH_REASONS = {FinishReason.EOS: "eos_token", FinishReason.STOP: "stop_sequence"}


class _Shape(NamedTuple):
    keys: Sequence[str]  # each has the reply's text
    is_list: bool


_SHAPES = {
    "generated_text_list": _Shape(["generated_text"], True),
    "generated_text": _Shape(["generated_text"], False),
    "response": _Shape(["response"], False),
    "summary_text": _Shape(["summary_text"], True),
    "translation_text": _Shape(["translation_text"], True),
}


def _shape_of(name: str, is_seq2seq: bool) -> _Shape:
    if name not in _SHAPES and is_seq2seq:  # the three tasks send the same body, and read a key each
        return _Shape(["generated_text", "summary_text", "translation_text"], True)
    return _SHAPES.get(name, _SHAPES["generated_text_list"])


class HuggingFaceApi:
    def __init__(
        self, service: Service, models: Models, replies: Replies, openai: OpenAiApi, reply_shape: str
    ) -> None:
        self._service = service
        self._pooling = PoolingApi(service, models)
        self._models = models
        self._replies = replies
        self._openai = openai
        self._reply_shape = reply_shape

    def routes(self) -> list[Route]:
        route = partial(Route, api=HUGGING_FACE)
        return [
            route(
                "POST /",
                "Run the model's task",
                self.answer,
                [InputsBody, Seq2SeqBody, MessagesBody, *TASK_BODIES],
            ),
            route("POST /generate", "Continue a prompt", self.generate, [InputsBody]),
            route("POST /generate_stream", "Stream a continuation", self.generate_stream, [InputsBody]),
        ]

    async def answer(self, call: HttpCall, record: Record) -> None:
        info, shape = self._service.info(), self._reply_shape
        if info.pooling:
            await self._pooling.answer(partial(read_task, info.pooling, shape == "pipeline"), call, record)
            return
        body = await call.body(partial(read_body, info.encoder_decoder))
        if isinstance(body, ChatBody):
            await self._openai.complete(call, record, body)
        else:
            await self._generate(call, record, body, _shape_of(shape, info.encoder_decoder))

    async def generate(self, call: HttpCall, record: Record) -> None:
        await self._generate(call, record, await call.body(InputsBody.read), _SHAPES["generated_text"])

    async def generate_stream(self, call: HttpCall, record: Record) -> None:
        body = await call.body(InputsBody.read)
        await self._generate(
            call, record, body.model_copy(update={"stream": True}), _SHAPES["generated_text"]
        )

    async def _generate(self, call: HttpCall, record: Record, body: InputsBody, shape: _Shape) -> None:
        parameters = body.settings()
        model = self._models.find(parameters.adapter_id)
        parsed = await record.reservation.convert(lambda: body.parsed(model.card.do_sample_temperature))
        if body.stream or parameters.stream:
            if body.is_batch:
                raise InvalidRequestError("inputs", "must be one prompt for a stream")
            async with aclosing(self._replies.stream(parsed, model, record)) as stream:
                await _send_tokens(call, stream, model)
            return

        replies = await self._replies.whole(parsed, model, record)

        def written(reply: Chunk) -> Json | list[Json]:
            assert reply.summary
            result: Json = dict.fromkeys(shape.keys, reply.text)
            if parameters.details:
                tokens = [_token(t.token_id, t.text, t.logprob, model) for t in reply.logprobs]
                result["details"] = (
                    _details(reply.summary) | {"prefill": [], "tokens": tokens} | _reasoning(reply)
                )
            # As from the pipelines: a list of inputs gives a list of lists only in text generation.
            is_flat = body.is_batch and (isinstance(body, Seq2SeqBody) or "generated_text" not in shape.keys)
            return [result] if shape.is_list and not is_flat else result

        results = await record.reservation.convert(lambda: [*map(written, replies)])
        # The notes go in a header, because callers of a handler may rely on the exact keys of its reply.
        summaries = [reply.summary for reply in replies if reply.summary]
        notes = notes_on(summaries[0], call.ignored_fields)
        if body.is_batch:  # a header has no room for each reply's own
            del notes["finish_reason"], notes["seed"]
            notes["truncated_prompt_tokens"] = sum(each.usage.truncated_prompt_tokens for each in summaries)
        call.headers["x-tokenwire"] = json.dumps(notes)
        await call.reply(results if body.is_batch else results[0])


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
