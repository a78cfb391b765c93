"""Calls in no form of the chat template's: as a `response_template` describes them, or as bare JSON."""

import json
from collections import Counter
from typing import Any

import regex

from tokenwire_server.decoding.tools.reading import (
    SPACE,
    Call,
    Cursor,
    Region,
    Schemas,
    at_answer_start,
    read_object_head,
)
from tokenwire_server.prompts.forms.probe import TAG
from tokenwire_server.prompts.forms.thinking import Thinking


class SavedSyntax:
    """The `tool_calls` field of a tokenizer's `response_template`, which transformers reads."""

    pairs = None

    def __init__(self, tokenizer: Any, field: dict[str, Any]) -> None:
        """Raises ValueError or TypeError for a field that this transformers cannot use."""
        self._tokenizer, self._field = tokenizer, field
        # The parser never sees the prompt, so it needs no real anchor.
        self._template = {"start_anchor": "\0", "fields": {"tool_calls": field, "content": {}}}
        tokenizer.get_response_parser(self._template, prefix="")
        closing = self._pattern("close")
        self.region = Region(self._pattern("open"), f"(?<={closing})" if closing else None)

    def read(self, text: str, schemas: Schemas, end_token: str) -> list[Call]:
        tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
        # Given tools, the parser casts values to their types. JSON is typed, and "007" must not become 7.
        typed = self._field.get("content") == "json"
        if self._field.get("content") == "xml-inline":
            self._check_whole(text + end_token)
        parser = self._tokenizer.get_response_parser(
            self._template, prefix="", tools=None if typed else tools
        )
        events = parser.feed(text + end_token) + parser.finalize()[1]
        values = [e["value"] for e in events if (e["field"], e["type"]) == ("tool_calls", "region_close")]
        calls = [call for value in values for call in (value if isinstance(value, list) else [value])]
        return [
            (call.get("function", call)["name"], call.get("function", call)["arguments"]) for call in calls
        ]

    def read_head(self, cursor: Cursor) -> str:
        raise ValueError("transformers reads only a whole call")

    def _check_whole(self, text: str) -> None:
        """transformers skips what is no argument, and lets a value without its end run on into the next."""
        opening, closing = self._pattern("open"), self._pattern("close") or r"\Z"
        start = regex.search(opening, text, regex.S)
        # What a closing looks ahead for is not part of the text.
        end = start and regex.search(closing, text, regex.S, start.end(), partial="(?=" in closing)
        if not start or not end or (end.partial and not end[0]):
            raise ValueError("the call is cut short")
        argument, body = self._field["content_args"]["tag_pattern"], text[start.end() : end.start()]
        tags = Counter(regex.findall(r"(?<!\(\?P?)</?[\w:]+[=>]?", argument))
        for found in regex.finditer(argument, body, regex.S):
            if any(found[0].count(tag) > count for tag, count in tags.items()):
                raise ValueError("a value has lost its end")
        rest = regex.sub(argument, " ", body, flags=regex.S)
        is_stray = any(tag in rest for tag in tags) or regex.search(r"[\w<]", regex.sub(TAG, "", rest))
        if is_stray or regex.search(opening, rest, regex.S):
            raise ValueError("the call has more than its arguments")

    def _pattern(self, edge: str) -> str:
        literals = self._field.get(edge, [])
        escaped = "|".join(map(regex.escape, [literals] if isinstance(literals, str) else literals))
        return str(self._field.get(f"{edge}_pattern", escaped))


class BareSyntax:
    """A forced call of a model that knows no calls. The answer is its arguments, with a name if need be."""

    pairs = None

    def __init__(self, name: str | None, thinking: Thinking) -> None:
        """Without a `name`, the answer is {"name": ..., "arguments": ...}."""
        self._name = name
        self.region = Region(rf"{at_answer_start(thinking)}{SPACE}(?=\{{)")

    def read(self, text: str, schemas: Schemas, end_token: str) -> list[Call]:
        value = json.loads(text)
        return [(self._name, value) if self._name else (value["name"], value["arguments"])]

    def read_head(self, cursor: Cursor) -> str:
        return self._name or read_object_head(cursor, "arguments")
