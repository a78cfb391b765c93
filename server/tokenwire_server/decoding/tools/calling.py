"""Detects a model's tool call format from its chat template and tokenizer."""

from functools import partial
from typing import Any

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.decoding.constraints.grammar import Grammar
from tokenwire_server.decoding.tools.forms import FORMS, needs_grammar
from tokenwire_server.decoding.tools.reader import CallReader
from tokenwire_server.prompts.chat import SAMPLE_TOOL, ChatTemplate, describe_tool
from tokenwire_server.prompts.vocabulary import Vocabulary

_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")


class ToolCalling:
    """Makes the call parser and the grammar for each of one model's chats."""

    def __init__(
        self, tokenizer: Any, template: ChatTemplate, response_template: Any, vocabulary: Vocabulary
    ) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        sample = template.sample(with_tools=True)
        self._form = next((form for form in FORMS if form.is_written_in(sample, SAMPLE_TOOL)), None)
        # Only the template's tool_calls field is used: other regions, such as thinking, stay in the text.
        own = (response_template or {}).get("fields", {}).get("tool_calls")
        self._field = own or (self._form and self._form.parser_field)
        delimiters = " ".join(str((self._field or {}).get(key, "")) for key in _DELIMITERS).replace("\\", "")
        self._markers = {i for i, text in vocabulary.special_texts.items() if text in delimiters}

    def reader(self, chat: Chat) -> CallReader | None:
        if not chat.offered_tools:
            return None
        if not self._field:
            raise InvalidRequestError(
                "chat.tools",
                "the model writes calls in neither Llama 3's form nor Qwen's, "
                "and its tokenizer has no response_template that reads them",
            )
        # The parser never sees the prompt, so it needs no real anchor.
        template = {"start_anchor": "\0", "fields": {"tool_calls": self._field, "content": {}}}
        # Given tools, the parser casts values to their types. JSON is typed, and "007" must not become 7.
        tools = None if self._field.get("content") == "json" else [describe_tool(t) for t in chat.tools]
        new_parser = partial(self._tokenizer.get_response_parser, template, prefix="", tools=tools)
        try:
            return CallReader(new_parser, chat, self._markers)
        except (ValueError, TypeError) as error:  # such as a template written for a newer transformers
            raise InvalidRequestError(
                "chat.tools", f"the tokenizer's response_template cannot be used: {error!s:.300}"
            ) from None

    def grammar(self, chat: Chat) -> Grammar | None:
        if not needs_grammar(chat):
            return None
        if not self._form:
            raise InvalidRequestError(
                "chat.tool_choice",
                "a required, named or strict tool can be enforced only in Llama 3's form and in Qwen's",
            )
        return self._form.grammar(chat, self._vocabulary)
