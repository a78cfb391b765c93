"""Finds a form's calls in a reply, and reads them. A syntax raises on anything that is not whole calls."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import regex

from tokenwire_server.decoding.tools.values import Parameter, read_literal, unquoted
from tokenwire_server.prompts.forms.call_form import ID, NAME, CallForm, Pairs
from tokenwire_server.prompts.forms.probe import TAG
from tokenwire_server.prompts.forms.thinking import Thinking

Call = tuple[str, Any]  # a name and its arguments
Schemas = Mapping[str, dict[str, Any]]  # by the tool's name
# What reading a malformed call raises.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError)
# Whitespace is bounded, since a pattern that may still match holds text back and is retried with each token.
SPACE = r"\s{0,8}"
_UNQUOTED = r" ?(?P<value>[-+]?\d[\w.+-]*+|[Tt]rue|[Ff]alse)"  # what a model writes for a string by mistake
# The start of a string in these quotes, up to its end or an escape that JSON and Python may read differently.
_PLAIN_ESCAPES = r"""((?:[^\\{0}]++|\\[\\nrt"'])*+)({0}|\\.)?"""
_KEY = r"(?P<key>[^\s<>=,(){}\"'][^\n<>=]{0,255}?)"


@dataclass(frozen=True)
class Region:
    """Where calls are in a reply, as patterns."""

    opening: str
    closing: str | None = None  # a zero-width pattern; None means the end of the reply
    trailer: str | None = None  # whitespace after the closing, which is not the reply's text
    closing_letter: str = ""  # the closing tag's first character, to hide inside JSON strings
    aside: str = ""  # a special token that may come first, and is no part of a malformed call's text


@lru_cache(maxsize=1024)
def _compiled(pattern: str) -> Any:
    """A streamed call needs a pattern for each token, and `regex`'s own cache is slow."""
    return regex.compile(pattern, regex.S)


class Cursor:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def take(self, pattern: str) -> Any:
        if found := _compiled(pattern).match(self.text, self.at):
            self.at = found.end()
        return found

    def need(self, pattern: str) -> Any:
        if not (found := self.take(pattern)):
            raise ValueError("not a call")
        return found


class Syntax(Protocol):
    @property
    def region(self) -> Region: ...

    def read(self, text: str, schemas: Schemas, end_token: str) -> list[Call]: ...

    @property
    def pairs(self) -> "PairReader | None":
        """None if the arguments are JSON."""

    def read_head(self, cursor: Cursor) -> str:
        """Finds the first call of an unfinished text, moves to its arguments, and returns its tool's name."""


def _loosely(*texts: str) -> str:
    """A pattern for any of a form's texts, with any whitespace where they have some."""

    def pattern(text: str) -> str:
        spaced = r"\s{0,64}".join(regex.escape(word) for word in regex.split(r"\s+", text))
        # The name is matched possessively, or a tool named to_json would end before a head's "json".
        return str(spaced.replace(NAME, r"(?P<name>[\w.-]{1,128}+)").replace(ID, r"[\w-]{1,64}"))

    return f"(?:{'|'.join(map(pattern, texts))})"


def _anything_but(tag: str) -> str:
    """A look-ahead for what is not `tag`. Unlike a negative one, it waits while the tag may still come."""
    ways = (f"{regex.escape(tag[:at])}[^{regex.escape(tag[at])}]" for at in range(len(tag)))
    return rf"(?=\s{{0,64}}+(?:{'|'.join(ways)}))"


def at_answer_start(thinking: Thinking) -> str:
    """A look-behind for the start of the reply or the end of a thought.

    It lists fixed texts: with a repeat in it, `regex` reports partial matches that never end.
    """
    closing, gap = thinking.tags[1], thinking.gap
    ends = (regex.escape(closing + gap[:count]) for count in range(len(gap) + 1))
    return rf"(?<=\A|{'|'.join(ends)})"


def _each_once(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(members)) < len(members):
        raise ValueError("a key is given twice")
    return value


_JSON = json.JSONDecoder(object_pairs_hook=_each_once)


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
        self._ending = rf"\s*{_loosely(*filter(None, [form.inner_closing]), form.closing.strip())}\s*\Z"
        self._separator = "(?!)" if form.separator is None else rf"\s*{_loosely(form.separator.lstrip())}"
        self._call_end = f"{self._ending}|{self._separator}"
        self.pairs = PairReader(form.pairs, self._call_end) if form.pairs else None

    def read(self, text: str, schemas: Schemas, end_token: str = "") -> list[Call]:
        if self._form.arguments_key:
            return self._read_objects(text.strip())
        cursor, calls = Cursor(text), []
        cursor.need(rf"\s*{_loosely(*(opening.lstrip() for opening in self._form.openings))}")
        while True:
            calls.append(
                self._read_pairs(cursor, self.pairs, schemas) if self.pairs else self._read_json(cursor)
            )
            if cursor.take(self._ending):
                return calls
            cursor.need(self._separator)

    def read_head(self, cursor: Cursor) -> str:
        if key := self._form.arguments_key:
            return read_object_head(cursor, key)
        openings = _loosely(*(opening.lstrip() for opening in self._form.openings))
        arguments = f"(?={self.pairs.key})" if self.pairs else r"(?=\s*\{)"
        start = openings if self._form.openings[0].strip() else self._heads
        return str(cursor.need(f"(?>.*?(?={start})){openings}{self._heads}{arguments}")["name"])

    def _opening(self, thinking: Thinking) -> str:
        form = self._form
        leads = _loosely(*map(form.lead, form.openings))
        if form.inner_closing and form.pairs:  # without the outer tag, it takes a whole head to start a call
            heads = _loosely(*form.heads, form.pairs.bare_head + form.inner_closing)
            return f"{SPACE}(?:{_loosely(form.openings[0])}|{_loosely(form.openings[-1])}(?={heads}))"
        if not form.stands_alone:
            return SPACE + leads
        start = f"{at_answer_start(thinking)}{SPACE}{leads}"
        if form.arguments_key:
            return rf'{start}(?={SPACE}\[?\{{{SPACE}"(?:name|type|{form.arguments_key})")'
        heads = _loosely(*form.heads, *([form.pairs.bare_head.rstrip()] if form.pairs else []))
        return f"{start}(?={heads})"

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
        arguments_end = rf"(?:{_loosely(after_value)}|{bare_call})\s{{0,64}}"
        whole = f"(?<={arguments_end}{_loosely(form.closing.strip())})"
        if not form.inner_closing:
            return whole
        return f"{whole}|(?<={arguments_end}{_loosely(form.inner_closing)}){_anything_but(last_tag(form))}"

    def _trailer(self) -> str | None:
        closing, tag = self._form.closing, last_tag(self._form)
        return (
            f"(?<={regex.escape(tag)}){closing[len(closing.rstrip()) :]}" if closing[-1:].isspace() else None
        )

    def _read_objects(self, text: str) -> list[Call]:
        form = self._form
        for lead in map(form.lead, form.openings):
            text = text.removeprefix(lead)
        value = _JSON.decode(text.removesuffix(last_tag(form)))
        listed = isinstance(value, list) and "[" in form.openings[0].removeprefix(form.lead(form.openings[0]))
        return [(call["name"], call[form.arguments_key]) for call in (value if listed else [value])]

    def _read_json(self, cursor: Cursor) -> Call:
        name = cursor.need(self._heads + r"\s*")["name"]
        arguments, cursor.at = _JSON.raw_decode(cursor.text, cursor.at)
        return name, arguments

    def _read_pairs(self, cursor: Cursor, pairs: "PairReader", schemas: Schemas) -> Call:
        if bare := cursor.take(f"{pairs.bare_head}(?={self._call_end})"):
            return bare["name"], {}
        name, arguments = cursor.need(self._heads)["name"], {}
        while True:
            key = pairs.read_key(cursor)
            if key["key"] in arguments:
                raise ValueError("an argument is given twice")
            parameter = Parameter(key["key"], schemas[name])
            arguments[key["key"]] = pairs.read_value(cursor, key, parameter, schemas.values())
            if not cursor.take(pairs.next_argument):
                return name, arguments


def read_object_head(cursor: Cursor, arguments_key: str) -> str:
    """`Syntax.read_head` for a call that is one JSON object."""
    head = rf'{{ (?:"type" : "function" , )?"name" : "(?P<name>[\w.-]+)" , "{arguments_key}" :'
    return str(cursor.need("[^{]*+\\" + head.replace(" ", r"\s*"))["name"])


class PairReader:
    """Reads arguments that are written one by one."""

    def __init__(self, pairs: Pairs, call_end: str) -> None:
        """`call_end` is the pattern of what follows a call's last argument."""
        self._pairs = pairs
        infixes = (pairs.around_text[0].removesuffix(pairs.quote), pairs.around_other[0])
        self._marks_text = infixes[0] != infixes[1]
        self.bare_head = _loosely(pairs.bare_head.rstrip())
        self.key = rf"\s*{_KEY}(?:(?P<text>{_tightly(infixes[0])})|{_tightly(infixes[1])})"
        self.next_argument = rf"\s*{_loosely(pairs.joint.strip())}(?={self.key})"
        self._follower = f"{self.next_argument}|{call_end}"
        self._after_text = _tightly(pairs.around_text[1].rstrip())

    def read_key(self, cursor: Cursor) -> Any:
        key = cursor.need(self.key)
        cursor.need("(?=.)")  # else the newline before the value may be yet to come
        return key

    def read_value(
        self, cursor: Cursor, key: Any, parameter: Parameter, schemas: Collection[dict[str, Any]]
    ) -> Any:
        if self._pairs.quote:
            return _read_quoted(cursor, self._pairs, self._follower, parameter, schemas)
        text = cursor.need(f"(?P<value>.*?){self._after_text}")["value"]
        if any(tag in text for tag in self._pairs.tags):
            raise ValueError("a value has lost its end")
        is_text = self._marks_text and key["text"] is not None
        return parameter.from_value(text) if is_text else parameter.from_text(text)

    def read_value_before_next(
        self, cursor: Cursor, key: Any, parameter: Parameter, schemas: Collection[dict[str, Any]]
    ) -> Any:
        """In an unfinished call, only the next key shows that a value is whole."""
        value = self.read_value(cursor, key, parameter, schemas)
        cursor.need(self.next_argument)
        return value

    def text_so_far(self, cursor: Cursor) -> Iterator[str]:
        """The string at the cursor, as the cursor's text grows. It yields "" while it has no more."""
        quote, at = self._pairs.quote, cursor.at
        while len(cursor.text) < at + len(quote):
            yield ""
        if not cursor.text.startswith(quote, at):
            return
        at += len(quote)
        has_escapes = len(quote) == 1 and self._pairs.escapes
        end = f"{quote}(?:{self._follower})" if len(quote) == 1 else regex.escape(quote) or self._after_text
        while True:
            if has_escapes:
                found = _compiled(_PLAIN_ESCAPES.format(quote)).match(cursor.text, at)
                text, at, is_over = unquoted(quote + found[1] + quote), found.end(1), bool(found[2])
            else:
                found = _compiled(end).search(cursor.text, at, partial=True)
                text, at, is_over = cursor.text[at : found.start()], found.start(), not found.partial
            if text:
                yield text
            if is_over:
                return
            yield ""


def _tightly(text: str) -> str:
    """A pattern for a text beside a value, which takes none of the value's own whitespace."""
    before, core, after = text.partition(text.strip()) if text.strip() else (text, "", "")
    return f"(?:{before})?{_loosely(core)}(?:{after})?"


def _read_quoted(
    cursor: Cursor, pairs: Pairs, follower: str, parameter: Parameter, schemas: Collection[dict[str, Any]]
) -> Any:
    quote = pairs.quote
    # Without escapes, only what follows can tell the last quote from one in the text.
    if (
        len(quote) == 1
        and not pairs.escapes
        and (found := cursor.take(f"{quote}(?P<value>.*?){quote}(?={follower})"))
    ):
        keys = regex.findall(rf"[,(] ?([\w.-]+)={quote}", found["value"])
        if any(Parameter(key, schema).may_be_given for key in set(keys) for schema in schemas):
            raise ValueError("a string has lost its last quote")
        return parameter.from_value(found["value"])
    if parameter.is_text and (found := cursor.take(rf"{_UNQUOTED}(?={follower})")):
        return found["value"]
    start = cursor.at
    value, cursor.at = read_literal(cursor.text, start, quote)
    return parameter.from_value(value, cursor.text[start : cursor.at].strip())
