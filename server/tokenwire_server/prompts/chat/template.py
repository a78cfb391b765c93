"""Renders a chat with the model's chat template, and refuses it if the template would drop any of it."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import Any, get_args

from tokenwire_server.api.conversation import Chat, Message, Role, Tool, ToolCall
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.config.settings import PROMPT_PLACEHOLDER
from tokenwire_server.prompts.chat import result_images, system_turns
from tokenwire_server.prompts.chat.content_format import (
    describe_part,
    joins_parts,
    needs_parts,
    shows_result_images,
)
from tokenwire_server.prompts.chat.markers import Markers
from tokenwire_server.prompts.forms.call_form import ID, NAME, find_call_form, shows_tools
from tokenwire_server.prompts.forms.probe import ANSWER, Probe
from tokenwire_server.prompts.forms.thinking import find_thinking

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
        image_source: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._tool_source = tool_source or source
        self._image_source = image_source
        self.sources = {text for text in (source, tool_source, image_source) if text}
        self.special_tokens = special_tokens
        self._system_prompt = system_prompt
        self.exists = source is not None
        self.end_token = str(special_tokens.get("eos_token") or "")  # what a trainer ends a raw text with
        # `documents` is a variable of the template, which apply_chat_template only hands on.
        parameters = signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        self._reserved = {*parameters, *special_tokens, "messages", "conversations", "self"}
        self._wanting_parts: set[str] = set()
        self._wanting_parts = {text for text in self.sources if needs_parts(partial(self._run, text))}
        self._joining_parts = {
            (text, role)
            for text in self.sources
            for role in get_args(Role)
            if joins_parts(partial(self._run, text), role)
        }
        self._shows_result_images = shows_result_images(partial(self._run, image_source or self._tool_source))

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
        """Two turns up to the start of a reply, which hold every token that forging a turn would need."""
        prompt = Probe(partial(self._run, self._source)).prompt({"role": "assistant", "content": ANSWER})
        for tag in self.thinking.tags if not self.thinking.answer_opening else ():
            prompt = prompt.replace(tag, "")
        return prompt

    def render(self, chat: Chat, wrapper: str | None = None) -> Rendered:
        """Render the chat. `wrapper` is the --prompt-template to put around a user's message."""
        if chat.involves_tools and not self._shows_result_images:
            chat = replace(chat, messages=result_images.moved_to_user(chat.messages))
        if not self.exists:
            if images := chat.images():
                raise InvalidRequestError(images[0].field, "the model has no chat template to show it in")
            if chat.involves_tools:
                raise InvalidRequestError("chat.tools", "the model has no chat template to show them in")
        elif self._system_prompt or any(message.role == "system" for message in chat.messages):
            for arrange in (list, system_turns.merged):
                with suppress(InvalidRequestError):
                    return self._render(chat, wrapper, arrange, self._system_prompt)
        return self._render(chat, wrapper, system_turns.folded, self._system_prompt)

    def sample(self, with_tools: bool = False) -> str:
        """Rendered sample chats with each role that the template takes, to show its control tokens."""
        user, call = Message("user", "x"), ToolCall(ID, NAME, "{}")
        turns = [user, Message("assistant", "x"), user]
        chats = [Chat([user]), Chat(turns), Chat([Message("system", "x"), *turns])]
        if with_tools:
            round_trip = [user, Message("assistant", "", [call]), Message("tool", "x")]
            chats.append(Chat(round_trip, [Tool(NAME, "x")]).checked(max_bytes=2**10))
        # A template may make a token of any role's name, and the model may know these two.
        probe = Probe(partial(self._run, self._source))
        texts = [probe.prompt({"role": role, "content": "x"}) for role in ("tool", "developer") if with_tools]
        for chat in chats:
            with suppress(Exception):  # a request with such a chat will get the error
                texts.append(self._render(chat, None, list, None).text)
        return "\n".join(texts)

    def _render(
        self,
        chat: Chat,
        wrapper: str | None,
        arrange: Callable[[Sequence[Message]], list[Message]],
        system_prompt: str | None,
    ) -> Rendered:
        def apply(source: Chat, opening: str | None) -> str:
            messages = source.messages
            if wrapper:
                messages = [
                    replace(m, content=wrapper.replace(PROMPT_PLACEHOLDER, m.content))
                    if m.role == "user"
                    else m
                    for m in messages
                ]
            return self._apply(replace(source, messages=arrange(system_turns.opened_with(opening, messages))))

        # The template may drop text beside a call if the model can write such text, so replies round-trip.
        form = self.call_form
        markers = Markers(bool(form and (not form.stands_alone or self.thinking.answer_opening)))
        marked_prompt = system_prompt and markers.new("chat.messages", "a system message") + system_prompt
        frame = apply(markers.probe(chat), marked_prompt)
        markers.check_all_in(frame)
        return Rendered(apply(chat, system_prompt), frame)

    def _apply(self, chat: Chat) -> str:
        opens_reply = not (chat.continue_final_message or chat.is_finished)
        if not self.exists:
            lines = [f"{message.role.capitalize()}: {message.text}" for message in chat.messages]
            return "\n".join([*lines, "Assistant:"] if opens_reply else lines)
        variables = self._variables(chat)
        source = self._tool_source if chat.involves_tools else self._source
        if self._image_source and chat.images():
            source = self._image_source
        messages = [
            m.with_parts([m.text])
            if m.parts and not (m.images or (source, m.role) in self._joining_parts)
            else m
            for m in chat.messages
        ]
        try:
            text = self._run(
                source,
                [_describe_message(message, self._reasoning_key(message)) for message in messages],
                tools=[describe_tool(tool) for tool in chat.offered_tools] or None,
                add_generation_prompt=opens_reply,
                continue_final_message=bool(chat.continue_final_message),
                **variables,
            )
        except MemoryError:
            raise
        except Exception as error:  # a template can raise anything on input that it does not expect
            raise InvalidRequestError(
                "chat.messages", f"the model's chat template refused them: {str(error)[:_MAX_QUOTED]}"
            ) from None
        # Some templates open a thought whatever they are told.
        opened = opens_reply and text.rstrip().endswith(self.thinking.tags[0])
        return text + self.thinking.closing if opened and chat.thinking is False else text

    def _variables(self, chat: Chat) -> dict[str, Any]:
        variables: dict[str, Any] = json.loads(chat.template_kwargs_json or "{}")
        variables |= chat.configured_variables or {}
        if chat.thinking is not None:
            variables |= self.thinking.switch.get(chat.thinking, {})
        if chat.reasoning_effort:
            variables["reasoning_effort"] = chat.reasoning_effort
        return variables

    def _reasoning_key(self, message: Message) -> str | None:
        crowded = message.text and message.tool_calls and not self._takes_all_three
        return None if crowded else self.thinking.message_key

    def _run(self, source: str | None, messages: list[dict[str, Any]], /, **options: Any) -> str:
        if source is None:
            return ""
        if source in self._wanting_parts:
            messages = [
                m | {"content": [describe_part(m["content"])]} if isinstance(m["content"], str) else m
                for m in messages
            ]
        text: str = self._tokenizer.apply_chat_template(
            messages, chat_template=source, tokenize=False, **self.special_tokens, **options
        )
        return text


def describe_tool(tool: Tool) -> dict[str, Any]:
    """The tool in the form that transformers' templates and parsers take."""
    parameters = json.loads(tool.parameters_json_schema)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _describe_message(message: Message, reasoning_key: str | None) -> dict[str, Any]:
    content = [*map(describe_part, message.parts)] or message.content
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
