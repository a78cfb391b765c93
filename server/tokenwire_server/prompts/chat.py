"""Renders a chat with the model's chat template, and refuses it if the template would drop any of it."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from itertools import takewhile
from typing import Any

from tokenwire_server.api.conversation import Chat, Message, Tool, ToolCall
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.images import Image
from tokenwire_server.config.settings import PROMPT_PLACEHOLDER
from tokenwire_server.prompts.call_form import ID, NAME, find_call_form, shows_tools
from tokenwire_server.prompts.markers import Markers
from tokenwire_server.prompts.probe import ANSWER, Probe
from tokenwire_server.prompts.thinking import find_thinking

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
        end_texts: Collection[str] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._tool_source = tool_source or source
        self._special_tokens = special_tokens
        self._system_prompt = system_prompt
        self.exists = source is not None
        self.end_token = str(special_tokens.get("eos_token") or "")  # what a trainer ends a raw text with
        # `documents` is a variable of the template, which apply_chat_template only hands on.
        parameters = signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        self._reserved = {*parameters, *special_tokens, "messages", "conversations", "self"}
        self._wanting_parts: set[str] = set()
        self._wanting_parts.update(
            [text for text in {source, tool_source} if text and self._needs_parts(text)]
        )

        self.thinking = find_thinking(Probe(partial(self._run, source)))
        with_tools = Probe(partial(self._run, self._tool_source))
        self.shows_tools = shows_tools(with_tools)
        self.call_form = find_call_form(with_tools, self.thinking, end_texts)
        # gpt-oss's template refuses a thought, text and a call in one message, which its model can write.
        crowded = Message("assistant", ANSWER, [ToolCall(ID, NAME, "{}")], reasoning="x")
        self._takes_all_three = bool(with_tools.turn(**_describe_message(crowded, self.thinking.message_key)))

    @property
    def reply_tags(self) -> str:
        """The texts in which the model frames its thoughts and its calls."""
        return "\n".join([*self.thinking.tags, *(self.call_form.texts if self.call_form else ())])

    def check_variables(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._reserved or name.endswith("_token"):
                raise InvalidRequestError("chat.template_kwargs_json", f"cannot set {name[:64]!r}")

    def turn_frame(self) -> str:
        """Two turns, up to where the reply would start: all that it would take to forge one."""
        prompt = Probe(partial(self._run, self._source)).prompt({"role": "assistant", "content": ANSWER})
        for tag in self.thinking.tags if not self.thinking.answer_opening else ():
            prompt = prompt.replace(tag, "")
        return prompt

    def render(self, chat: Chat, wrapper: str | None = None) -> Rendered:
        """Render the chat. `wrapper` is the --prompt-template to put around each message."""
        if not self.exists:
            if images := chat.images():
                raise InvalidRequestError(images[0].field, "the model has no chat template to show it in")
            if chat.involves_tools:
                raise InvalidRequestError("chat.tools", "the model has no chat template to show them in")
            return self._render(chat, wrapper, _fold_system)
        if self._system_prompt or any(message.role == "system" for message in chat.messages):
            with suppress(InvalidRequestError):
                return self._render(chat, wrapper, list)
        return self._render(chat, wrapper, _fold_system)

    def sample(self, with_tools: bool = False) -> str:
        """Rendered sample chats with each role that the template takes, to show its control tokens."""
        user, call = Message("user", "x"), ToolCall(ID, NAME, "{}")
        turns = [user, Message("assistant", "x"), user]
        chats = [Chat([user]), Chat(turns), Chat([Message("system", "x"), *turns])]
        if with_tools:
            round_trip = [user, Message("assistant", "", [call]), Message("tool", "x")]
            chats.append(Chat(round_trip, [Tool(NAME, "x")]).checked(max_bytes=2**10))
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

        # Where our own replies can have text beside a call, the template keeps it or drops it as it likes.
        form = self.call_form
        markers = Markers(bool(form and (not form.stands_alone or self.thinking.answer_opening)))
        probe = markers.probe(chat)
        system_marker = markers.new("chat.messages", "a system message") if self._system_prompt else ""
        frame = apply(probe, system_marker + (self._system_prompt or ""))
        markers.check_all_in(frame)
        return Rendered(apply(chat, self._system_prompt), frame)

    def _apply(self, chat: Chat) -> str:
        opens_reply = not (chat.continue_final_message or chat.is_finished)
        if not self.exists:
            lines = [f"{message.role.capitalize()}: {message.content}" for message in chat.messages]
            return "\n".join([*lines, "Assistant:"] if opens_reply else lines)
        variables = self._variables(chat)
        try:
            text = self._run(
                self._tool_source if chat.involves_tools else self._source,
                [_describe_message(message, self._reasoning_key(message)) for message in chat.messages],
                tools=[describe_tool(tool) for tool in chat.offered_tools] or None,
                add_generation_prompt=opens_reply,
                continue_final_message=bool(chat.continue_final_message),
                **variables,
            )
        except MemoryError:
            raise
        except (
            Exception
        ) as error:  # templates take their input to be as they expect, and fail as any code does
            raise InvalidRequestError(
                "chat.messages", f"the model's chat template refused them: {str(error)[:_MAX_QUOTED]}"
            ) from None
        # Some templates open a thought whatever they are told.
        opened = opens_reply and text.rstrip().endswith(self.thinking.tags[0])
        return text + self.thinking.closing if opened and chat.thinking is False else text

    def _variables(self, chat: Chat) -> dict[str, Any]:
        variables: dict[str, Any] = json.loads(chat.template_kwargs_json or "{}")
        if chat.thinking is not None:
            variables |= self.thinking.switch.get(chat.thinking, {})
        if chat.reasoning_effort:
            variables["reasoning_effort"] = chat.reasoning_effort
        return variables

    def _reasoning_key(self, message: Message) -> str | None:
        crowded = message.content and message.tool_calls and not self._takes_all_three
        return None if crowded else self.thinking.message_key

    def _run(self, source: str | None, messages: list[dict[str, Any]], /, **options: Any) -> str:
        if source is None:
            return ""
        if source in self._wanting_parts:
            messages = [
                m | {"content": [_describe_part(m["content"])]} if isinstance(m["content"], str) else m
                for m in messages
            ]
        text: str = self._tokenizer.apply_chat_template(
            messages, chat_template=source, tokenize=False, **self._special_tokens, **options
        )
        return text

    def _needs_parts(self, source: str) -> bool:
        """Whether the template shows content only as a list of parts, as some multimodal ones do."""

        def shows(content: Any) -> bool:
            with suppress(Exception):  # a request will get the error
                return ANSWER in self._run(
                    source, [{"role": "user", "content": content}], add_generation_prompt=True
                )
            return False

        return not shows(ANSWER) and shows([{"type": "text", "text": ANSWER}])


def describe_tool(tool: Tool) -> dict[str, Any]:
    """The tool in the form that transformers' templates and parsers take."""
    parameters = json.loads(tool.parameters_json_schema)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _describe_part(part: str | Image) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def _describe_message(message: Message, reasoning_key: str | None) -> dict[str, Any]:
    content = [*map(_describe_part, message.parts)] or message.content
    described: dict[str, Any] = {"role": message.role, "content": content}
    if message.name:
        described["name"] = message.name
    if message.reasoning and reasoning_key:
        described[reasoning_key] = message.reasoning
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
            text = "\n\n".join(filter(None, [*system, message.content]))
            parts = [f"{text}\n\n", *message.parts] if text else message.parts
            rest[index] = replace(message, parts=parts) if message.parts else replace(message, content=text)
            return rest
    return [Message("user", "\n\n".join(system)), *rest]
