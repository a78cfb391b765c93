"""Formats a call's replies as one completion object, or as the events of its stream."""

import time
from collections.abc import Iterator, Sequence

from tokenwire_server.api.reply import Chunk
from tokenwire_server.transport.http.body.base import Json
from tokenwire_server.transport.http.notes import notes_on
from tokenwire_server.transport.http.openai.bodies import ChatBody, CompletionBody
from tokenwire_server.transport.http.openai.choices import ChatChoice, TextChoice, as_text, as_token_id
from tokenwire_server.transport.http.openai.usage import UsageCounter


class CompletionWriter:
    def __init__(
        self,
        body: ChatBody | CompletionBody,
        replies: int,
        model: str,
        request_id: str,
        ignored_fields: list[str],
    ) -> None:
        self._body = body
        self._ignored_fields = ignored_fields
        self._is_chat = isinstance(body, ChatBody)
        kind = ChatChoice if self._is_chat else TextChoice
        spell = as_token_id if body.return_tokens_as_token_ids else as_text
        self._choices: list[ChatChoice | TextChoice] = [kind(index, spell) for index in range(replies)]
        self._usage = UsageCounter(body.n)
        self._opened = False
        self._head = {
            "id": f"{kind.id_prefix}-{request_id}",
            "object": kind.part_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, chunks: Sequence[Chunk]) -> Json:
        self._head["system_fingerprint"] = chunks[0].fingerprint
        choices = []
        for index, chunk in enumerate(chunks):
            self._usage.add(index, chunk)
            choices.append(self._choices[index].whole(chunk) | self._extensions(chunk))
        shared = self._prompt_ids(chunks[0]) if self._is_chat else {}
        return {**self._head, "choices": choices, "usage": self._usage.total(), **shared}

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        if not self._opened:
            self._opened = True
            self._head["system_fingerprint"] = chunk.fingerprint
            # Every choice opens now, in order: OpenAI's client indexes them as they appear.
            for number, choice in enumerate(self._choices):
                if opening := choice.opening():
                    yield {**self._head, "choices": [opening], **({} if number else self._prompt_ids(chunk))}
        self._usage.add(index, chunk)
        event: Json = {**self._head, "choices": [self._choices[index].part(chunk) | self._extensions(chunk)]}
        if self._body.stream_options.continuous_usage_stats:
            event["usage"] = self._usage.total()
        yield event

    def last_events(self) -> Iterator[Json | str]:
        if self._body.stream_options.include_usage:
            yield {**self._head, "choices": [], "usage": self._usage.total()}
        yield "[DONE]"

    def _extensions(self, chunk: Chunk) -> Json:
        extensions = {} if self._is_chat else self._prompt_ids(chunk)
        if self._body.return_token_ids:
            extensions["token_ids"] = chunk.token_ids
        if chunk.summary:
            extensions["tokenwire"] = notes_on(chunk.summary, self._ignored_fields)
        return extensions

    def _prompt_ids(self, chunk: Chunk) -> Json:
        """The prompt's ids, if asked for. As in vLLM, they are in each text choice, but once in a chat."""
        wanted = self._body.return_token_ids and chunk.prompt_ids
        return {"prompt_token_ids": chunk.prompt_ids} if wanted else {}
