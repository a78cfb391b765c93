"""One reply as an entry of OpenAI's `choices`: whole, or a chunk at a time."""

from typing import Any

from tokenwire_server.reply import Chunk, FinishReason, TokenLogprob
from tokenwire_server.transport.http.replies import own_notes

_FINISH_REASONS = {
    FinishReason.EOS: "stop",
    FinishReason.STOP: "stop",
    FinishReason.MAX_TOKENS: "length",
    FinishReason.CONTEXT_FULL: "length",
    FinishReason.TOOL_CALL: "tool_calls",
}

Json = dict[str, Any]


def _ending(index: int, chunk: Chunk) -> Json:
    if chunk.summary is None:
        return {"index": index, "finish_reason": None}
    reason = _FINISH_REASONS[chunk.summary.finish_reason]
    return {"index": index, "finish_reason": reason, "tokenwire": own_notes(chunk.summary)}


class ChatChoice:
    id_prefix, whole_object, part_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, index: int, streamed: bool) -> None:
        self._index = index
        self._streamed = streamed
        self._begun = False
        self._calls = 0

    def write(self, chunk: Chunk) -> Json:
        message: Json = {} if self._begun else {"role": "assistant"}
        message["content"] = chunk.text or (None if chunk.tool_calls else "")
        self._begun = True
        for call in chunk.tool_calls:
            function = {"name": call.name, "arguments": call.arguments_json}
            place = {"index": self._calls} if self._streamed else {}
            message.setdefault("tool_calls", []).append(
                {**place, "id": call.id, "type": "function", "function": function}
            )
            self._calls += 1
        content = [
            self._logprob(entry) | {"top_logprobs": [self._logprob(top) for top in entry.top]}
            for entry in chunk.logprobs
        ]
        return {
            **_ending(self._index, chunk),
            "delta" if self._streamed else "message": message,
            "logprobs": {"content": content} if content else None,
        }

    @staticmethod
    def _logprob(entry: TokenLogprob) -> Json:
        return {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.token_bytes)}


class TextChoice:
    id_prefix, whole_object, part_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, streamed: bool) -> None:
        self._index = index
        self._offset = 0

    def write(self, chunk: Chunk) -> Json:
        entries = [*chunk.prompt_logprobs, *chunk.logprobs]
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(
                byte & 0xC0 != 0x80 for byte in entry.token_bytes
            )  # those that start a character
        logprobs = {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            # Best last, so that it wins where parts of characters have the same text.
            "top_logprobs": [
                None
                if entry.logprob is None
                else {top.text: top.logprob for top in (entry, *entry.top[::-1])}
                for entry in entries
            ],
            "text_offset": offsets,
        }
        return {**_ending(self._index, chunk), "text": chunk.text, "logprobs": logprobs if entries else None}
