"""Formats one reply as an entry of OpenAI's `choices`, whole or a chunk at a time."""

from collections.abc import Callable
from typing import Any

from tokenwire_server.api.conversation import ToolCall
from tokenwire_server.api.reply import CallDelta, Chunk, FinishReason, TokenLogprob
from tokenwire_server.transport.http.body.base import Json

_FINISH_REASONS = {
    FinishReason.EOS: "stop",
    FinishReason.STOP: "stop",
    FinishReason.MAX_TOKENS: "length",
    FinishReason.CONTEXT_FULL: "length",
    FinishReason.TOOL_CALL: "tool_calls",
}


Spell = Callable[[TokenLogprob], str]  # how logprobs name a token


def as_text(entry: TokenLogprob) -> str:
    return entry.text


def as_token_id(entry: TokenLogprob) -> str:
    return f"token_id:{entry.token_id}"


def _ending(index: int, chunk: Chunk) -> Json:
    reason = _FINISH_REASONS[chunk.summary.finish_reason] if chunk.summary else None
    return {"index": index, "finish_reason": reason}


def _reasoning(chunk: Chunk) -> Json:
    return {"reasoning_content": chunk.reasoning} if chunk.reasoning else {}


def _call(call: ToolCall | CallDelta) -> Json:
    function = {"name": call.name, "arguments": call.arguments_json}
    return {"id": call.id, "type": "function", "function": function}


def _chat_logprobs(chunk: Chunk, spell: Spell) -> Json | None:
    def token(entry: TokenLogprob) -> Json:
        return {"token": spell(entry), "logprob": entry.logprob, "bytes": list(entry.token_bytes)}

    content = [token(entry) | {"top_logprobs": list(map(token, entry.top))} for entry in chunk.logprobs]
    return {"content": content, "refusal": None} if content else None


class ChatChoice:
    id_prefix, whole_object, part_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, index: int, spell: Spell) -> None:
        self._index, self._spell = index, spell
        self._calls = 0

    def whole(self, chunk: Chunk) -> Json:
        message: Json = {"role": "assistant", "content": chunk.text, "refusal": None, **_reasoning(chunk)}
        if chunk.tool_calls:
            message |= {"content": chunk.text or None, "tool_calls": list(map(_call, chunk.tool_calls))}
        logprobs = _chat_logprobs(chunk, self._spell)
        return {**_ending(self._index, chunk), "message": message, "logprobs": logprobs}

    def opening(self) -> Json | None:
        return self.part(Chunk()) | {"delta": {"role": "assistant", "content": ""}}

    def part(self, chunk: Chunk) -> Json:
        delta: Json = {"content": chunk.text, **_reasoning(chunk)}
        if calls := [self._call_part(call) for call in chunk.call_deltas if call.arguments_json]:
            delta["tool_calls"] = calls
        return {**_ending(self._index, chunk), "delta": delta, "logprobs": _chat_logprobs(chunk, self._spell)}

    def _call_part(self, delta: CallDelta) -> Json:
        """This API cannot take a call back. An abandoned one just ends, with arguments that are no JSON."""
        self._calls += bool(delta.name)
        part = _call(delta) if delta.name else {"function": {"arguments": delta.arguments_json}}
        return {"index": self._calls - 1, **part}


def _alternatives(entry: TokenLogprob, spell: Spell) -> dict[str, Any] | None:
    if entry.logprob is None:
        return None
    by_text: dict[str, Any] = {}
    for other in (*entry.top, entry):  # partial characters all decode to U+FFFD; the likeliest wins
        by_text.setdefault(spell(other), other.logprob)
    return by_text


class TextChoice:
    id_prefix, whole_object, part_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, spell: Spell) -> None:
        self._index, self._spell = index, spell

    def whole(self, chunk: Chunk) -> Json:
        return self.part(chunk)

    def opening(self) -> Json | None:
        return None

    def part(self, chunk: Chunk) -> Json:
        entries = [*chunk.prompt_logprobs, *chunk.logprobs]
        logprobs = {
            "tokens": list(map(self._spell, entries)),
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [_alternatives(entry, self._spell) for entry in entries],
            "text_offset": [entry.text_offset for entry in entries],
        }
        text = {"text": chunk.text, **_reasoning(chunk)}
        return {**_ending(self._index, chunk), **text, "logprobs": logprobs if entries else None}
