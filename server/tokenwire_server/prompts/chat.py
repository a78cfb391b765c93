"""Renders a chat with the model's chat template, and refuses it if the template would drop any of it."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from tokenwire_server.api.conversation import Chat, Message, Tool, ToolCall
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.config.settings import PROMPT_PLACEHOLDER

SAMPLE_TOOL = "sample_tool"
# A template's own message can quote the caller's text, and an error has to fit in gRPC metadata.
_MAX_QUOTED = 300


@dataclass(frozen=True)
class Rendered:
    """A chat as prompt text."""

    text: str
    frame: str  # the same chat with harmless messages, and so with every control token that belongs


class ChatTemplate:
    """A model's chat template. Without one, a chat is written as a plain transcript."""

    def __init__(
        self,
        tokenizer: Any,
        source: str | None,
        special_tokens: Mapping[str, Any],
        system_prompt: str | None,
        tool_source: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._tool_source = tool_source or source
        self._special_tokens = special_tokens
        self._system_prompt = system_prompt
        self.exists = source is not None
        self._wants_parts = {text: self._needs_parts(text) for text in {source, tool_source} if text}

    def render(self, chat: Chat, wrapper: str | None = None) -> Rendered:
        """Render the chat. `wrapper` is the --prompt-template to put around each message."""
        if not self.exists:
            if chat.involves_tools:
                raise InvalidRequestError("chat.tools", "the model has no chat template to show them in")
            return self._render(chat, wrapper, _fold_system)
        if self._system_prompt or any(message.role == "system" for message in chat.messages):
            with suppress(InvalidRequestError):
                return self._render(chat, wrapper, list)
        return self._render(chat, wrapper, _fold_system)

    def sample(self, with_tools: bool = False) -> str:
        """Rendered sample chats with each role that the template takes, to show its control tokens."""
        user, call = Message("user", "x"), ToolCall("abcdefghi", SAMPLE_TOOL, "{}")
        turns = [user, Message("assistant", "x"), user]
        chats = [Chat([user]), Chat(turns), Chat([Message("system", "x"), *turns])]
        if with_tools:
            round_trip = [user, Message("assistant", "", [call]), Message("tool", "x")]
            chats.append(Chat(round_trip, [Tool(SAMPLE_TOOL, "x")]).checked(max_bytes=2**10))
        texts = []
        for chat in chats:
            with suppress(Exception):  # a request with such a chat will get the error
                texts.append(self.render(chat).text)
        return "\n".join(texts)

    def _render(
        self, chat: Chat, wrapper: str | None, arrange: Callable[[Sequence[Message]], list[Message]]
    ) -> Rendered:
        def apply(source: Chat, system_prompt: str | None) -> str:
            messages = source.messages
            if wrapper:
                messages = [
                    replace(m, content=wrapper.replace(PROMPT_PLACEHOLDER, m.content)) for m in messages
                ]
            return self._apply(replace(source, messages=arrange(_opened_with(system_prompt, messages))))

        # Templates skip what they do not expect. Markers show that; real text could occur by chance.
        markers = _Markers()
        probe = markers.probe(chat)
        system_marker = markers.new("chat.messages", "a system message") if self._system_prompt else ""
        frame = apply(probe, system_marker + (self._system_prompt or ""))
        markers.check_all_in(frame)
        return Rendered(apply(chat, self._system_prompt), frame)

    def _apply(self, chat: Chat) -> str:
        if not self.exists:
            return "\n".join([*(f"{m.role.capitalize()}: {m.content}" for m in chat.messages), "Assistant:"])
        # Templates walk a tool's schema as they expect it to be, and fail as any code does.
        refusals = (TemplateError, TypeError, LookupError) if chat.involves_tools else (TemplateError,)
        source = (self._tool_source if chat.involves_tools else self._source) or ""
        try:
            return self._run(source, chat, self._wants_parts.get(source, False))
        except refusals as error:
            raise InvalidRequestError(
                "chat.messages", f"the model's chat template refused them: {str(error)[:_MAX_QUOTED]}"
            ) from None

    def _run(self, source: str, chat: Chat, as_parts: bool) -> str:
        text: str = self._tokenizer.apply_chat_template(
            [_describe_message(message, as_parts) for message in chat.messages],
            tools=[describe_tool(tool) for tool in chat.offered_tools] or None,
            chat_template=source,
            add_generation_prompt=True,
            tokenize=False,
            **self._special_tokens,
        )
        return text

    def _needs_parts(self, source: str) -> bool:
        """Whether the template shows content only as a list of parts, as some multimodal ones do."""
        marker = "tokenwiremarker"

        def shows(as_parts: bool) -> bool:
            with suppress(Exception):  # a request will get the error
                return marker in self._run(source, Chat([Message("user", marker)]), as_parts)
            return False

        return not shows(as_parts=False) and shows(as_parts=True)


class _Markers:
    """Unique strings that stand in for a chat's texts, to show which of them a template drops."""

    def __init__(self) -> None:
        self._meanings: dict[str, tuple[str, str]] = {}

    def new(self, field: str, meaning: str) -> str:
        marker = f"tokenwire{len(self._meanings)}marker"
        self._meanings[marker] = field, meaning
        return marker

    def probe(self, chat: Chat) -> Chat:
        tools = [replace(tool, name=self.new("chat.tools", "the tools")) for tool in chat.offered_tools]
        return replace(chat, tools=tools, messages=[self._probe_message(m) for m in chat.messages])

    def check_all_in(self, text: str) -> None:
        for marker, (field, meaning) in self._meanings.items():
            if marker not in text:
                raise InvalidRequestError(field, f"the model's chat template would leave out {meaning}")

    def _probe_message(self, message: Message) -> Message:
        if not message.tool_calls:
            return replace(message, content=self.new("chat.messages", f"a {message.role} message"))
        calls = [replace(call, name=self.new("chat.messages", "a tool call")) for call in message.tool_calls]
        text = message.content.strip() and self.new("chat.messages", "the text beside a tool call")
        return replace(message, content=text, tool_calls=calls)


def describe_tool(tool: Tool) -> dict[str, Any]:
    """The tool in the form that transformers' templates and parsers take."""
    parameters = json.loads(tool.parameters_json_schema)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _describe_message(message: Message, as_parts: bool) -> dict[str, Any]:
    content = [{"type": "text", "text": message.content}] if as_parts else message.content
    described: dict[str, Any] = {"role": message.role, "content": content}
    if message.role == "tool":
        described |= {"name": message.tool_name, "tool_call_id": message.tool_call_id}
    if message.tool_calls:  # some templates ask only whether the key is there
        described["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.loads(call.arguments_json)},
            }
            for call in message.tool_calls
        ]
    return described


def _opened_with(system_prompt: str | None, messages: Sequence[Message]) -> Sequence[Message]:
    if not system_prompt:
        return messages
    # One system message, because many templates take no second.
    leading = list(takewhile(lambda message: message.role == "system", messages))
    text = "\n\n".join([system_prompt, *(message.content for message in leading)])
    return [Message("system", text), *messages[len(leading) :]]


def _fold_system(messages: Sequence[Message]) -> list[Message]:
    """Move all system text to the start of the first user turn."""
    system = [message.content for message in messages if message.role == "system"]
    rest = [message for message in messages if message.role != "system"]
    if not system:
        return rest
    for index, message in enumerate(rest):
        if message.role == "user":
            rest[index] = Message("user", "\n\n".join(filter(None, [*system, message.content])))
            return rest
    return [Message("user", "\n\n".join(system)), *rest]
