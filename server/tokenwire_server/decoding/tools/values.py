"""Reads an argument's value as models spell it, and gives it the type that its schema asks for."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tokenwire_server.api.limits import write_json

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_STRING_LIMITS = {"enum", "const", "pattern", "format", "minLength", "maxLength"}
_STRING = r"""(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_OTHER = r"(?P<mark>[][{}:,])|(?P<key>[^][{}:,\s\"'][^][{}:,\n]*?(?<!\s)(?=\s*:))|(?P<word>[-+.\w]+)"
_SCALAR_START = re.compile(r"\s*(?:[-+.\deE]*|-?\w{1,8})\s*")  # of a number, or of a word such as None


def read_literal(text: str, start: int, quote: str = "") -> tuple[Any, int]:
    """The value at `start`, and where it ends. It is JSON or Python, or has `quote` around strings."""
    raw = f"{re.escape(quote)}(?P<raw>.*?){re.escape(quote)}|" if len(quote) > 1 else ""
    token_at, pieces, depth = re.compile(rf"\s*(?:{raw}{_STRING}|{_OTHER})", re.S).match, list[str](), 0
    while token := token_at(text, start):
        kind, start = token.lastgroup, token.end()
        piece = token[kind or 0]
        if (kind != "raw" and quote in piece) if raw else (kind == "key" and {*piece} & {*"'\""}):
            break  # the quotes do not pair up
        if kind in ("raw", "key", "string"):
            piece = json.dumps(unquoted(piece) if kind == "string" else piece)
        if kind != "mark" and pieces and pieces[-1] not in ("[", "{", ":", ","):
            break  # else each word would scan its whole line for a colon, in quadratic time
        pieces.append(_CONSTANTS.get(piece, piece))
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if not depth:
            return json.loads(" ".join(pieces)), start
    raise ValueError("not a whole value")


def unquoted(string: str) -> Any:
    with suppress(ValueError):
        return json.loads(string, strict=False)
    # An escape that Python does not know keeps its backslash, as in Python, which would also warn.
    known = re.sub(
        r"\\(.)", lambda m: m[0] if m[1] in "\\'\"abfnrtvxuU01234567" else "\\" + m[0], string, flags=re.S
    )
    return ast.literal_eval(known.replace("\n", "\\n").replace("\r", "\\r"))


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def resolved(reference: Any, root: dict[str, Any]) -> Any:
    """What a `$ref` within the schema points to, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for name in reference.split("/")[1:]:
        target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def branches(schema: Any, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema, and each one that it refers to or combines, once."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting.append(resolved(schema.get("$ref"), root))
            waiting += (inner for key in ("anyOf", "oneOf", "allOf") for inner in _as_list(schema.get(key)))


class Parameter:
    """What a tool's schema says about the type of one argument."""

    def __init__(self, key: str, root: dict[str, Any]) -> None:
        tables = (branch.get("properties") for branch in branches(root, root))
        schemas = [table.get(key) for table in tables if isinstance(table, dict)]
        self.may_be_given = not schemas or any(schema is not None for schema in schemas)
        parts = [
            part
            for schema in schemas or [root.get("additionalProperties")]
            for part in branches(schema, root)
        ]
        self._listed = [value for part in parts for value in _as_list(part.get("enum"))]
        self._listed += [part["const"] for part in parts if "const" in part]
        self.types = {name for part in parts for name in _as_list(part.get("type")) if isinstance(name, str)}
        self.types |= {*map(type_of, self._listed), *("null" for part in parts if part.get("nullable"))}
        self.is_text = self.types - {"null"} == {"string"}
        self._takes_any_text = any(
            "string" in _as_list(part.get("type")) and not part.keys() & _STRING_LIMITS for part in parts
        )

    def from_text(self, text: str) -> Any:
        """The value of text that a form writes alike for every type."""
        if text not in self._listed and self.types != {"string"}:
            with suppress(ValueError, SyntaxError):
                value, end = read_literal(text, 0)
                if not text[end:].strip() and not isinstance(value, str) and self._takes(value):
                    return self.from_value(value, text)
        return text

    def stays_text(self, start: str) -> bool:
        """Whether a value whose text starts like this is that text, however it goes on."""
        if self.types == {"string"}:
            return True
        if start.lstrip().startswith(("[", "{")):
            return not (self._takes([]) or self._takes({}))
        return not _SCALAR_START.fullmatch(start)

    def from_value(self, value: Any, written: str = "") -> Any:
        """A value that the model has given a type. Quotes that the schema disagrees with are put right.

        Where a string may stand, a number that would lose its spelling, as 1.10 does, stays as `written`.
        """
        if isinstance(value, str):
            return value if self._takes(value) else self.from_text(value)
        if "string" not in self.types or type_of(value) not in ("integer", "number"):
            return value
        loses_spelling = self._takes_any_text and write_json(value) != written
        return value if self._takes(value) and not loses_spelling else written

    def _takes(self, value: Any) -> bool:
        kind, types = type_of(value), self.types
        whole = kind == "integer" or (kind == "number" and value.is_integer())
        return not types or kind in types or (whole and bool(types & {"integer", "number"}))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
