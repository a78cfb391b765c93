"""Builds a message's content blocks from a reply's chunks, and the stream events that announce them."""

import json
from collections.abc import Iterator

from tokenwire_server.api.conversation import ToolCall
from tokenwire_server.api.reply import CallDelta, CallState, Chunk
from tokenwire_server.transport.http.anthropic.signatures import signature_holding
from tokenwire_server.transport.http.body.base import Json


def _tool_use(call: ToolCall | CallDelta, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def whole_content(reply: Chunk, omits_thinking: bool) -> list[Json]:
    shown, omitted = ("", reply.reasoning) if omits_thinking else (reply.reasoning, "")
    thinking = {"type": "thinking", "thinking": shown, "signature": signature_holding(omitted)}
    return [
        *([thinking] if reply.reasoning else []),
        *([{"type": "text", "text": reply.text}] if reply.text else []),
        *(_tool_use(call, json.loads(call.arguments_json)) for call in reply.tool_calls),
    ]


class ContentStream:
    """The events of one message's blocks. One is open at a time, until something of another type comes."""

    def __init__(self, omits_thinking: bool) -> None:
        self._omits_thinking = omits_thinking
        self._omitted: list[str] = []
        self._index = -1
        self._open = ""  # the open block's type

    def events(self, chunk: Chunk) -> Iterator[Json]:
        for delta in chunk.call_deltas:
            if not delta.name:
                yield from self._more_of_call(delta)
        if chunk.reasoning:
            if self._open != "thinking":
                yield from self._start({"type": "thinking", "thinking": "", "signature": ""})
            if self._omits_thinking:
                self._omitted.append(chunk.reasoning)
            else:
                yield self._delta("thinking", thinking=chunk.reasoning)
        if chunk.text:
            if self._open != "text":
                yield from self._start({"type": "text", "text": ""})
            yield self._delta("text", text=chunk.text)
        for delta in chunk.call_deltas:
            if delta.name:
                yield from self._start(_tool_use(delta, {}))
                yield from self._more_of_call(delta)
        if chunk.summary:
            yield from self._stop()

    def _more_of_call(self, delta: CallDelta) -> Iterator[Json]:
        if delta.arguments_json:
            yield self._delta("input_json", partial_json=delta.arguments_json)
        if delta.state is not CallState.OPEN:
            yield from self._stop()

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        self._index += 1
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": f"{kind}_delta", **fields}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta("signature", signature=signature_holding("".join(self._omitted)))
            self._omitted.clear()
        if self._open:
            self._open = ""
            yield {"type": "content_block_stop", "index": self._index}
