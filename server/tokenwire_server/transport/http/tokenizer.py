"""The handlers of the tokenizer's routes, in vLLM's format, which lm-eval reads, and in TGI's."""

import json
from typing import ClassVar

from tokenwire_server.api.request import TokenIds
from tokenwire_server.serving.service import Service
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.body.base import ANY, Body, Items, Json, Neutral
from tokenwire_server.transport.http.body.field_names import FieldNames
from tokenwire_server.transport.http.http_call import HttpCall
from tokenwire_server.transport.http.hugging_face.bodies import Parameters
from tokenwire_server.transport.http.models import Models
from tokenwire_server.transport.http.notes import ignored_note
from tokenwire_server.transport.http.openai.bodies import CHAT_FIELD_NAMES, ChatFields
from tokenwire_server.transport.http.route import Route

# --prompt-as-chat turns a prompt into a chat.
_PROMPT_FIELD_NAMES = FieldNames({"chat.messages": "prompt", "chat": "prompt"})


class _TokenizeBody(Body):
    model: str = ""
    return_token_strs: bool = False


class _PromptBody(_TokenizeBody):
    prompt: str
    add_special_tokens: bool = True


class _MessagesBody(ChatFields, _TokenizeBody):
    neutral: ClassVar[Neutral] = {"add_special_tokens": [False]}  # a chat template writes its own


class _InputsBody(Body):
    """TGI's, which is that of /generate, and text-embeddings-inference's for one text."""

    neutral: ClassVar[Neutral] = {"stream": ANY}
    model: str = ""
    inputs: str
    parameters: Parameters = Parameters()
    add_special_tokens: bool = True


class _DetokenizeBody(Body):
    model: str = ""
    tokens: Items[int]


def _read_tokenize(data: Json) -> _PromptBody | _MessagesBody | _InputsBody:
    if data.get("inputs") is not None:
        return _InputsBody.read(data)
    return (_PromptBody if data.get("messages") is None else _MessagesBody).read(data)


class TokenizerApi:
    def __init__(self, service: Service, models: Models) -> None:
        self._service = service
        self._models = models

    def routes(self) -> list[Route]:
        return [
            Route(
                "POST /tokenize",
                "Tokenize an input",
                self.tokenize,
                [_PromptBody, _MessagesBody, _InputsBody],
            ),
            Route("POST /detokenize", "Decode tokens", self.detokenize, [_DetokenizeBody]),
            Route("GET /tokenizer_info", "Name the special tokens", self.info),
        ]

    async def tokenize(self, call: HttpCall, record: Record) -> None:
        body = await call.body(_read_tokenize)
        if isinstance(body, _InputsBody):
            await self._tokenize_inputs(call, record, body)
            return
        adapter = self._models.find(body.model).adapter
        if isinstance(body, _MessagesBody):
            chat = await record.reservation.convert(body.chat)
            with FieldNames(CHAT_FIELD_NAMES).in_errors():
                tokenized = await self._service.tokenize(chat, adapter, record)
        else:
            with _PROMPT_FIELD_NAMES.in_errors():
                tokenized = await self._service.tokenize(
                    body.prompt, adapter, record, body.add_special_tokens
                )
        reply: Json = {
            "count": len(tokenized.token_ids),
            "max_model_len": self._service.info().execution.context_tokens,
            "tokens": tokenized.token_ids,
        }
        if body.return_token_strs:
            reply["token_strs"] = await record.reservation.convert(
                lambda: [piece.decode(errors="replace") for piece in tokenized.token_bytes]
            )
        await call.reply(reply | ignored_note(call.ignored_fields))

    async def _tokenize_inputs(self, call: HttpCall, record: Record, body: _InputsBody) -> None:
        model, text = self._models.find(body.model or body.parameters.adapter_id), body.inputs
        with FieldNames({"prompt": "inputs"}).in_errors():
            found = await self._service.tokenize(
                text, model.adapter, record, body.add_special_tokens, spans=True
            )
        spans = [*zip(found.token_ids, found.token_starts, found.token_ends, strict=True)]
        tokens = await record.reservation.convert(
            lambda: [
                {
                    "id": n,
                    "text": text[start:end],
                    "special": n in model.card.special_ids,
                    "start": start,
                    "stop": end,
                }
                for n, start, end in spans[-(body.parameters.truncate or len(spans)) :]
            ]
        )
        if call.ignored_fields:
            call.headers["x-tokenwire"] = json.dumps({"ignored_fields": call.ignored_fields})
        # text-embeddings-inference, which serves classifiers and embedders, answers with a batch.
        await call.reply([tokens] if self._service.info().pooling else tokens)

    async def detokenize(self, call: HttpCall, record: Record) -> None:
        body = await call.body(_DetokenizeBody.read)
        adapter = self._models.find(body.model).adapter
        text = ""
        if body.tokens:
            with FieldNames({"token_ids": "tokens"}).in_errors():
                text = (await self._service.tokenize(TokenIds(body.tokens), adapter, record)).rendered_prompt
        await call.reply({"prompt": text, **ignored_note(call.ignored_fields)})

    async def info(self, call: HttpCall, _: Record) -> None:
        named = self._service.models().served.named_tokens
        await call.reply({**named, "model_max_length": self._service.info().execution.context_tokens})
