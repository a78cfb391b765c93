"""`POST /`, as Hugging Face endpoints and the handlers written for them take it."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import aclosing
from typing import Any, ClassVar

from tokenwire_server.errors import InvalidRequestError, RequestError
from tokenwire_server.reply import FinishReason, Summary
from tokenwire_server.request import Input, Options
from tokenwire_server.transport.http.bodies import Body, ResponseFormat, Seed, Texts, in_callers_terms
from tokenwire_server.transport.http.exchange import Exchange, http_status
from tokenwire_server.transport.http.openai import OpenAiApi
from tokenwire_server.transport.http.openai_bodies import ChatBody
from tokenwire_server.transport.http.openai_choices import Json
from tokenwire_server.transport.http.replies import Ask, Replies, own_notes

_FIELD_NAMES = {"prompt": "inputs", "chat": "messages", "json_schema": "grammar", "regex": "grammar"}
_FINISH_REASONS = {FinishReason.EOS: "eos_token", FinishReason.STOP: "stop_sequence"}


def describe_error(error: RequestError) -> Json:
    status = http_status(error)
    kind = "overloaded" if status in (429, 503) else "generation" if status == 500 else "validation"
    return {"error": in_callers_terms(error, _FIELD_NAMES)[1], "error_type": kind}


class _Parameters(Body):
    neutral: ClassVar[Mapping[str, list[Any]]] = {
        "best_of": [1],
        "num_beams": [1],
        "num_return_sequences": [1],
        "typical_p": [1],
        "length_penalty": [1],
        "no_repeat_ngram_size": [0],
        "top_n_tokens": [0],
        "watermark": [False],
        "decoder_input_details": [False],
        "clean_up_tokenization_spaces": [False],
        "use_cache": [True, False],  # no reply depends on it
    }
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Seed | None = None
    stop: Texts | None = None
    return_full_text: bool | None = None
    details: bool = False
    stream: bool = False
    grammar: ResponseFormat | None = None
    adapter_id: str = ""


class _TextBody(Body):
    inputs: Any
    parameters: _Parameters = _Parameters.model_construct()
    stream: bool = False

    def ask(self, default_temperature: float) -> Ask:
        parameters = self.parameters
        sampling = parameters.given(
            *("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "min_p"),
            *("repetition_penalty", "frequency_penalty", "seed", "stop"),
        )
        if parameters.do_sample is False:  # as in transformers, whatever the temperature
            sampling["temperature"] = 0
        elif parameters.do_sample and not default_temperature:
            sampling.setdefault("temperature", 1)
        output = parameters.given(echo_prompt="return_full_text") | (
            {"top_logprobs": 0} if parameters.details else {}
        )
        constraint = parameters.grammar.constraint() if parameters.grammar else None
        return Ask([self._input()], Options(sampling, output), parameters.adapter_id, constraint)

    def _input(self) -> Input:
        if isinstance(self.inputs, str):
            return self.inputs
        if not (isinstance(self.inputs, list) and all(isinstance(entry, dict) for entry in self.inputs)):
            raise InvalidRequestError("inputs", "must be text, or a list of messages")
        return ChatBody.read({"messages": self.inputs}).ask().inputs[0]


class HuggingFaceApi:
    def __init__(self, replies: Replies, openai: OpenAiApi, reply_shape: str) -> None:
        self._replies = replies
        self._openai = openai
        self._reply_shape = reply_shape

    async def answer(self, exchange: Exchange) -> None:
        def read() -> ChatBody | _TextBody:
            data = exchange.take_json()
            return (_TextBody if data.get("messages") is None else ChatBody).read(data)

        body = await asyncio.to_thread(read)
        if isinstance(body, ChatBody):
            await self._openai.complete(exchange, body)
            return
        policy = self._replies.service.catalog().policy(self._replies.adapter_of(body.parameters.adapter_id))
        ask = await asyncio.to_thread(body.ask, policy.default_sampling.temperature)
        special_ids = policy.vocabulary.special_ids
        del policy  # a reader that never returns must not keep an adapter
        if body.stream or body.parameters.stream:
            await self._stream(exchange, ask, special_ids)
            return
        (reply,) = await self._replies.whole(ask, exchange.record)
        assert reply.summary
        result: Json = {"response" if self._reply_shape == "response" else "generated_text": reply.text}
        if body.parameters.details:
            tokens = [
                {"id": t.token_id, "text": t.text, "logprob": t.logprob, "special": t.token_id in special_ids}
                for t in reply.logprobs
            ]
            result["details"] = _details(reply.summary) | {"prefill": [], "tokens": tokens}
        # In a header, because callers of a handler may rely on the exact keys of its reply.
        notes = {"x-tokenwire": json.dumps(own_notes(reply.summary))}
        await exchange.reply(
            [result] if self._reply_shape == "generated_text_list" else result, headers=notes
        )

    async def _stream(self, exchange: Exchange, ask: Ask, special_ids: frozenset[int]) -> None:
        texts: list[str] = []
        async with aclosing(self._replies.stream(ask, exchange.record)) as stream:
            async for _, chunk in stream:
                # An event for each token. The last of a chunk's tokens carries all of its text.
                for place, token_id in enumerate(chunk.token_ids):
                    is_last = place == len(chunk.token_ids) - 1
                    texts.append(chunk.text if is_last else "")
                    token = {
                        "id": token_id,
                        "text": texts[-1],
                        "logprob": chunk.logprobs[place].logprob if chunk.logprobs else None,
                        "special": token_id in special_ids
                        and not texts[-1],  # callers drop such a token's text
                    }
                    event: Json = {
                        "index": len(texts),
                        "token": token,
                        "generated_text": None,
                        "details": None,
                    }
                    if is_last and chunk.summary:
                        event["generated_text"] = "".join(texts)
                        event |= {"details": _details(chunk.summary), "tokenwire": own_notes(chunk.summary)}
                    await exchange.event(event)


def _details(summary: Summary) -> Json:
    return {
        "finish_reason": _FINISH_REASONS.get(summary.finish_reason, "length"),
        "generated_tokens": summary.usage.completion_tokens,
        "input_length": summary.usage.prompt_tokens,
        "seed": summary.seed,
    }
