"""Finds a form's calls in a reply, and reads them. A syntax raises on anything that is not whole calls."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import regex

from tokenwire_server.decoding.tools.values import Parameter, read_literal
from tokenwire_server.prompts.call_form import ID, NAME, CallForm, Pairs
from tokenwire_server.prompts.probe import TAG
from tokenwire_server.prompts.thinking import Thinking

Call = tuple[str, Any]  # a name and its arguments
Schemas = Mapping[str, dict[str, Any]]  # by the tool's name
# What reading a malformed call raises.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError)
# Bounded, since a pattern that may still match holds text back and is tried again with each token.
SPACE = r"\s{0,8}"
_KEY = r"(?P<key>[^\s<>=,(){}\"'][^\n<>=]{0,255}?)"


@dataclass(frozen=True)
class Region:
    """Where calls are in a reply, as patterns."""

    opening: str
    closing: str | None = None  # matches no text, and None is the reply's end
    trailer: str | None = None  # whitespace after the closing, which is not the reply's text
    closing_letter: str = ""  # the first of a closing that does not count inside a JSON string
    aside: str = ""  # a special token that may come first, and is no part of a malformed call's text


class Syntax(Protocol):
    @property
    def region(self) -> Region: ...

    def read(self, text: str, schemas: Schemas, end_token: str) -> list[Call]: ...


def _loosely(*texts: str) -> str:
    """A pattern for any of a form's texts, with any whitespace where they have some."""

    def pattern(text: str) -> str:
        spaced = r"\s{0,64}".join(regex.escape(word) for word in regex.split(r"\s+", text))
        return str(spaced.replace(NAME, r"(?P<name>[\w.-]{1,128})").replace(ID, r"[\w-]{1,64}"))

    return f"(?:{'|'.join(map(pattern, texts))})"


def last_tag(form: CallForm) -> str:
    """What ends a form's calls, or "" if only the end of the reply or the next call does."""
    closing = form.closing.rpartition("}")[2].lstrip("] \n") if form.arguments_key else form.closing
    return str((regex.findall(TAG, closing) or [closing])[-1].strip())


class FormSyntax:
    """The syntax of a CallForm."""

    def __init__(self, form: CallForm, thinking: Thinking) -> None:
        self._form = form
        closing = self._closing()
        is_quotable = closing and not (form.pairs and last_tag(form))
        letter = (last_tag(form) or form.openings[0].strip())[:1] if is_quotable else ""
        aside = form.lead(form.openings[-1]) if form.arguments_key and form.openings[1:] else ""
        self.region = Region(self._opening(thinking), closing, self._trailer(), letter, aside)
        self._heads = _loosely(*form.heads)
        self._ending = rf"\s*{_loosely(form.closing.strip())}\s*\Z"
        self._separator = "(?!)" if form.separator is None else rf"\s*{_loosely(form.separator.lstrip())}"

    def read(self, text: str, schemas: Schemas, end_token: str = "") -> list[Call]:
        if self._form.arguments_key:
            return self._read_objects(text.strip())
        cursor, calls = _Cursor(text), []
        cursor.need(rf"\s*{_loosely(*(opening.lstrip() for opening in self._form.openings))}")
        while True:
            calls.append(
                self._read_pairs(cursor, self._form.pairs, schemas)
                if self._form.pairs
                else self._read_json(cursor)
            )
            if cursor.take(self._ending):
                return calls
            cursor.need(self._separator)

    def _opening(self, thinking: Thinking) -> str:
        form = self._form
        leads = _loosely(*map(form.lead, form.openings))
        if not form.stands_alone:
            return SPACE + leads
        start = rf"(?<=\A|{regex.escape(thinking.tags[1])}{SPACE}){SPACE}{leads}"
        if form.arguments_key:
            return rf'{start}(?={SPACE}\[?\{{{SPACE}"(?:name|type|{form.arguments_key})")'
        heads = (*form.heads, *([form.pairs.bare_head.rstrip()] if form.pairs else []))
        return f"{start}(?={_loosely(*heads)})"

    def _closing(self) -> str | None:
        form = self._form
        if not (tag := regex.escape(last_tag(form))):
            repeats = form.separator == form.openings[0]
            return f"(?={_loosely(*form.openings)})" if repeats else None
        if not form.pairs:
            return f"(?<={tag})"
        if not (after_value := form.pairs.around_other[1].strip()):
            return f"(?<={_loosely(form.closing.strip())})"
        bare_call = _loosely(*form.openings, form.separator or form.openings[0]) + _loosely(
            form.pairs.bare_head
        )
        return rf"(?<=(?:{_loosely(after_value)}|{bare_call})\s{{0,64}}{_loosely(form.closing.strip())})"

    def _trailer(self) -> str | None:
        closing, tag = self._form.closing, last_tag(self._form)
        return (
            f"(?<={regex.escape(tag)}){closing[len(closing.rstrip()) :]}" if closing[-1:].isspace() else None
        )

    def _read_objects(self, text: str) -> list[Call]:
        form = self._form
        for lead in map(form.lead, form.openings):
            text = text.removeprefix(lead)
        value = json.loads(text.removesuffix(last_tag(form)))
        listed = isinstance(value, list) and "[" in form.openings[0].removeprefix(form.lead(form.openings[0]))
        return [(call["name"], call[form.arguments_key]) for call in (value if listed else [value])]

    def _read_json(self, cursor: "_Cursor") -> Call:
        name = cursor.need(self._heads + r"\s*")["name"]
        arguments, cursor.at = json.JSONDecoder().raw_decode(cursor.text, cursor.at)
        return name, arguments

    def _read_pairs(self, cursor: "_Cursor", pairs: Pairs, schemas: Schemas) -> Call:
        end = f"{self._ending}|{self._separator}"
        if bare := cursor.take(f"{_loosely(pairs.bare_head.rstrip())}(?={end})"):
            return bare["name"], {}
        name, arguments = cursor.need(self._heads)["name"], {}
        infixes = (pairs.around_text[0].removesuffix(pairs.quote), pairs.around_other[0])
        key = rf"\s*{_KEY}(?:(?P<text>{_tightly(infixes[0])})|{_tightly(infixes[1])})"
        joint = rf"\s*{_loosely(pairs.joint.strip())}"
        while True:
            found = cursor.need(key)
            if found["key"] in arguments:
                raise ValueError("an argument is given twice")
            parameter = Parameter(found["key"], schemas[name])
            if pairs.quote:
                value = parameter.from_value(_read_quoted(cursor, pairs, f"{joint}{key}|{end}"))
            else:
                text = cursor.need(f"(?P<value>.*?){_tightly(pairs.around_text[1].rstrip())}")["value"]
                is_text = infixes[0] != infixes[1] and found["text"] is not None
                value = parameter.from_value(text) if is_text else parameter.from_text(text)
            arguments[found["key"]] = value
            if not cursor.take(f"{joint}(?={key})"):
                return name, arguments


def _tightly(text: str) -> str:
    """A pattern for a text beside a value, which takes none of the value's own whitespace."""
    before, core, after = text.partition(text.strip()) if text.strip() else (text, "", "")
    return f"(?:{before})?{_loosely(core)}(?:{after})?"


def _read_quoted(cursor: "_Cursor", pairs: Pairs, follower: str) -> Any:
    quote = pairs.quote
    # Without escapes, only what follows can tell the last quote from one in the text.
    if (
        len(quote) == 1
        and not pairs.escapes
        and (found := cursor.take(f"{quote}(?P<value>.*?){quote}(?={follower})"))
    ):
        return found["value"]
    value, cursor.at = read_literal(cursor.text, cursor.at, quote)
    return value


class _Cursor:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def take(self, pattern: str) -> Any:
        if found := regex.compile(pattern, regex.S).match(self.text, self.at):
            self.at = found.end()
        return found

    def need(self, pattern: str) -> Any:
        if not (found := self.take(pattern)):
            raise ValueError("not a call")
        return found
