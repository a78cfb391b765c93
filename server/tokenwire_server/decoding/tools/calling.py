"""Chooses how one model's calls are read and enforced."""

import json
from dataclasses import replace
from typing import Any

from tokenwire_server.api.conversation import Chat, Message, ToolMode
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.decoding.constraints.grammar import Grammar
from tokenwire_server.decoding.tools.enforcing import bare_grammar, callable_tools, form_grammar
from tokenwire_server.decoding.tools.other_syntaxes import BareSyntax, SavedSyntax
from tokenwire_server.decoding.tools.reading import MALFORMED, FormSyntax, Syntax
from tokenwire_server.decoding.tools.rules import FIELD, Rules
from tokenwire_server.prompts.chat.template import ChatTemplate
from tokenwire_server.prompts.forms.call_form import NAME, SAMPLE_ARGUMENTS, SAMPLE_SCHEMA
from tokenwire_server.prompts.vocabulary import Vocabulary

_DELIMITERS = ("open", "open_pattern", "close", "close_pattern", "content_args")


class ToolCalling:
    """The template's form comes first, unless the tokenizer's `response_template` describes another."""

    def __init__(
        self, tokenizer: Any, template: ChatTemplate, response_template: Any, vocabulary: Vocabulary
    ) -> None:
        self._template = template
        self._problem = (
            "its chat template writes no call that the server can read, and it has no response_template"
        )
        form, end_texts = template.call_form, vocabulary.end_texts
        self._syntax: Syntax | None = FormSyntax(form, template.thinking) if form else None
        if form and not _reads(FormSyntax(form, template.thinking), form.sample, ""):
            form = self._syntax = None
        texts = form.texts if form else []
        if field := (response_template or {}).get("fields", {}).get("tool_calls"):
            try:
                saved = SavedSyntax(tokenizer, field)
            except (ValueError, TypeError) as error:  # such as one written for a newer transformers
                self._problem = f"its response_template cannot be used: {error!s:.300}"
            else:
                ends = ("", *end_texts)
                if not (form and any(_names_the_tool(saved, form.plain_sample, end) for end in ends)):
                    form, self._syntax = None, saved
                    texts = [str(field.get(key, "")).replace("\\", "") for key in _DELIMITERS]
        self._form = form
        self.markers = vocabulary.special_in("\n".join(texts))  # the special tokens that a call has
        channels = template.thinking.answer_opening + template.thinking.closing
        self._special_ids = {**self.markers, **vocabulary.special_in(channels)}

    @property
    def supported(self) -> bool:
        return bool(self._syntax and self._template.shows_tools)

    def prompted(self, chat: Chat) -> Chat:
        """The chat to render. A template without calls gets those of a forced tool as plain turns."""
        if not self._is_bare(chat):
            return chat
        alone = len(callable_tools(chat)) == 1
        messages = [_as_plain_turn(message, alone) for message in chat.messages]
        choice = chat.tool_choice if self._template.shows_tools else ToolMode.NONE
        return replace(chat, messages=messages, tool_choice=choice)

    def syntax(self, chat: Chat) -> Syntax:
        if self._is_bare(chat):
            tools = callable_tools(chat)
            return BareSyntax(tools[0].name if len(tools) == 1 else None, self._template.thinking)
        if not self._syntax:
            raise InvalidRequestError(FIELD, f"the model can only be forced to call one: {self._problem}")
        return self._syntax

    def grammar(self, chat: Chat, may_talk: bool) -> Grammar:
        """Unless the model `may_talk`, the reply is calls and nothing else."""
        if chat.continue_final_message:
            raise InvalidRequestError(
                "chat.continue_final_message", "cannot go with a required or strict tool"
            )
        rules = Rules(self._special_ids)
        if self._is_bare(chat):
            return bare_grammar(chat, rules)
        if not self._form:
            raise InvalidRequestError(
                "chat.tool_choice",
                "a required, named or strict tool, or one beside a constraint, can be enforced only in the "
                "chat template's own form",
            )
        return form_grammar(chat, self._form, self._template.thinking, rules, may_talk)

    def _is_bare(self, chat: Chat) -> bool:
        return chat.forces_call and not self.supported


def _read_sample(syntax: Syntax, sample: str, end_token: str) -> list[tuple[str, Any]]:
    try:
        return syntax.read(sample, {NAME: SAMPLE_SCHEMA}, end_token)
    except MALFORMED:
        return []


def _reads(syntax: Syntax, sample: str, end_token: str) -> bool:
    return _read_sample(syntax, sample, end_token) == [(NAME, SAMPLE_ARGUMENTS)]


def _names_the_tool(syntax: Syntax, sample: str, end_token: str) -> bool:
    return [name for name, _ in _read_sample(syntax, sample, end_token)] == [NAME]


def _as_plain_turn(message: Message, alone: bool) -> Message:
    if message.role == "tool":
        return Message("user", message.content, parts=message.parts)
    calls = [
        call.arguments_json
        if alone
        else f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments_json}}}'
        for call in message.tool_calls
    ]
    text = "\n".join(filter(None, [message.text, *calls]))
    return replace(message, content=text, tool_calls=(), parts=()) if calls else message
