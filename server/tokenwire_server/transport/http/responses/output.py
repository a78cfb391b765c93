"""Builds a response's `output` items from a reply's chunks, and the stream events that announce them."""

import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tokenwire_server.api.reply import CallDelta, CallState, Chunk
from tokenwire_server.transport.http.body.base import Json
from tokenwire_server.transport.http.responses.tools import Callee, InputStream, input_in


@dataclass(frozen=True)
class _Kind:
    """How an item that holds text is written."""

    id_prefix: str
    item: Json
    part: Json
    event: Json = field(default_factory=dict)  # more fields of its text events


_REASONING = _Kind("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"})
_MESSAGE = _Kind(
    "msg",
    {"type": "message", "role": "assistant"},
    {"type": "output_text", "annotations": [], "logprobs": []},
    {"logprobs": []},
)


class OutputWriter:
    """The items of one response. One is open at a time, until something of another kind comes."""

    def __init__(self, callees: Mapping[str, Callee]) -> None:
        self._callees = callees
        self.items: list[Json] = []  # the finished ones
        self.status = "in_progress"
        self._kind: _Kind | None = None
        self._id = ""
        self._texts: list[str] = []
        self._call: Json = {}  # the item of the latest call
        self._input: InputStream | None = None  # if that is a custom tool's
        self._index = -1  # of the latest item in the stream, which also counts abandoned calls

    def add(self, chunk: Chunk) -> list[Json]:
        """Take in a chunk, and return its events."""
        events = [
            event for delta in chunk.call_deltas if not delta.name for event in self._more_of_call(delta)
        ]
        for kind, text in ((_REASONING, chunk.reasoning), (_MESSAGE, chunk.text)):
            if text:
                events += self._write(kind, text)
        for delta in chunk.call_deltas:
            if delta.name:
                events += [*self._open_call(delta), *self._more_of_call(delta)]
        if chunk.summary:
            self.status = "incomplete" if chunk.summary.finish_reason.is_a_limit else "completed"
            only_thought = self._kind is _REASONING and self.status == "completed"
            if only_thought or not (self._kind or self.items):  # without a message, agents would loop
                events += self._open(_MESSAGE)
            events += self._close(self.status)
        return events

    def _write(self, kind: _Kind, text: str) -> Iterator[Json]:
        if kind is not self._kind:
            yield from self._open(kind)
        self._texts.append(text)
        yield self._part_event(f"{kind.part['type']}.delta", delta=text, **kind.event)

    def _open(self, kind: _Kind) -> Iterator[Json]:
        yield from self._close("completed")
        self._kind, self._id, self._texts = kind, f"{kind.id_prefix}_{uuid.uuid4().hex}", []
        item = {"id": self._id, **kind.item, "status": "in_progress", "content": []}
        yield self._begin(item)
        yield self._part_event("content_part.added", part=kind.part | {"text": ""})

    def _close(self, status: str) -> Iterator[Json]:
        if kind := self._kind:
            self._kind = None
            part = kind.part | {"text": "".join(self._texts)}
            yield self._part_event(f"{part['type']}.done", text=part["text"], **kind.event)
            yield self._part_event("content_part.done", part=part)
            yield self._finish({"id": self._id, **kind.item, "status": status, "content": [part]})

    def _open_call(self, delta: CallDelta) -> Iterator[Json]:
        yield from self._close("completed")
        callee = self._callees[delta.name]
        prefix, kind = ("ctc", "custom_tool_call") if callee.is_custom else ("fc", "function_call")
        self._id, self._texts = f"{prefix}_{uuid.uuid4().hex}", []
        self._call = {"id": self._id, "type": kind, "call_id": delta.id, "name": callee.name}
        self._call |= {"namespace": callee.namespace} if callee.namespace else {}
        self._input = InputStream() if callee.is_custom else None
        yield self._begin(self._call | {"status": "in_progress", "input" if self._input else "arguments": ""})

    def _more_of_call(self, delta: CallDelta) -> Iterator[Json]:
        """An abandoned call is never done, and is no part of the response: agents run any call that is."""
        events = "custom_tool_call_input" if self._input else "function_call_arguments"
        self._texts.append(delta.arguments_json)
        if more := self._input.feed(delta.arguments_json) if self._input else delta.arguments_json:
            yield self._event(f"{events}.delta", item_id=self._id, delta=more)
        if delta.state is CallState.COMPLETE:
            text = "".join(self._texts)
            whole = (
                {"input": input_in(text)} if self._input else {"name": self._call["name"], "arguments": text}
            )
            yield self._event(f"{events}.done", item_id=self._id, **whole)
            yield self._finish(self._call | whole | {"status": "completed"})

    def _begin(self, item: Json) -> Json:
        self._index += 1
        return self._event("output_item.added", item=item)

    def _finish(self, item: Json) -> Json:
        event = self._event("output_item.done", item=item)
        self.items.append(item)
        return event

    def _part_event(self, kind: str, /, **fields: object) -> Json:
        return self._event(kind, item_id=self._id, content_index=0, **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "output_index": self._index, **fields}
