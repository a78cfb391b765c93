"""A chat whose JSON and labels cannot be part of a control token, to compare the real prompt with.

Templates put their own brackets around such text: `<parameter=KEY>` ends a turn if KEY is `<|im_end|`.
"""

import json
import re
from collections.abc import Collection
from dataclasses import replace

from tokenwire_server.api.conversation import Chat, Message
from tokenwire_server.api.limits import write_json

_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_CORE = re.compile(r"\w(?:.*\w)?", re.S)


class Sanitizer:
    """Sanitizes a chat but keeps its structure, so that the template writes the same control tokens."""

    def __init__(self, token_texts: Collection[str]) -> None:
        edges = {letter for text in token_texts for letter in (text[0], text[-1]) if not letter.isalnum()}
        self._escapes = {ord(letter): f"u{ord(letter):x}" for letter in edges}
        self._cores = set(map(_core, token_texts)) - {""}

    def sanitized(self, chat: Chat) -> Chat:
        tools = [
            replace(
                tool,
                description=self._text(tool.description),
                parameters_json_schema=self._json(tool.parameters_json_schema),
            )
            for tool in chat.tools
        ]
        # Keep plain words in the variables, since one such as "think" chooses what the template writes.
        variables = self._json(chat.template_kwargs_json, keep_words=True)
        return replace(
            chat, messages=[*map(self._message, chat.messages)], tools=tools, template_kwargs_json=variables
        )

    def _message(self, message: Message) -> Message:
        if not (message.tool_calls or message.name or message.tool_call_id):
            return message
        calls = [
            replace(call, id=self._text(call.id), arguments_json=self._json(call.arguments_json))
            for call in message.tool_calls
        ]
        name, call_id = self._text(message.name), self._text(message.tool_call_id)
        return replace(message, name=name, tool_calls=calls, tool_call_id=call_id)

    def _json(self, text: str, keep_words: bool = False) -> str:
        def sanitized(string: re.Match[str]) -> str:
            value = json.loads(string[0]) if "\\" in string[0] else string[0][1:-1]
            harmless = value if keep_words and value.isidentifier() else self._text(value)
            return string[0] if harmless == value else write_json(harmless)

        return _JSON_STRING.sub(sanitized, text)

    def _text(self, text: str) -> str:
        """Break any fragment of a control token: escape the tokens' edge characters, and pad their cores."""
        return (f"x{text}x" if _core(text) in self._cores else text).translate(self._escapes)


def _core(text: str) -> str:
    return found[0] if (found := _CORE.search(text)) else ""
