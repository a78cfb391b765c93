"""Translates a request's constraint into an llguidance grammar."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_CHOICES, MAX_CONSTRAINT_BYTES, check_size, read_json
from tokenwire_server.api.request import Constraint
from tokenwire_server.decoding.constraints.schema import checked_schema

# Enough for indented JSON, and no more, so that a small model cannot pad until its limit.
_WHITESPACE = r" |\n[ \t]{0,20}"
# llguidance accepts these attributes of a rule, and leaves it to its caller to honour them.
_UNHONOURED = re.compile(r"^[ \t]*[?!]?[\w-]+[ \t]*\[[^\]\n]*\b(temperature|stop)[ \t]*=", re.MULTILINE)

Part = dict[str, Any]


@dataclass(frozen=True)
class Grammar:
    """A Lark grammar that the server writes around the caller's schemas or patterns."""

    field: str  # the request's field, for errors
    body: str  # our own Lark for the whole reply, which calls each part as @name
    parts: Mapping[str, Part]  # what the caller wrote
    rules: str = ""  # more of our own, which the body calls

    def serialized(self, opening: str = "") -> str:
        # Turn off llguidance's token forcing: it would need our tokenizer, and allow only one tokenization.
        lark = f'%llguidance {{"no_forcing": true}}\nstart: {opening} ({self.body})\n{self.rules}'
        parts = [{"name": name, **part} for name, part in self.parts.items()]
        return json.dumps({"grammars": [{"name": "reply", "lark_grammar": lark}, *parts]})

    def for_sandbox(self) -> str:
        """Serialized with token 0 for each of the model's tokens, which the sandbox does not have."""
        body, rules = (re.sub(r"<\[\d+\]>", "<[0]>", text) for text in (self.body, self.rules))
        # An error in a part shows only once the part is reached, so each may also come first.
        firsts = "".join(f" | @{name}" for name in self.parts if f"@{name}" != body)
        return Grammar(self.field, body + firsts, self.parts, rules).serialized()


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark takes no raw DEL


def schema_part(field: str, schema: Any) -> Part:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict) or not isinstance(options := schema.get("x-guidance", {}), dict):
        raise InvalidRequestError(field, "must be a JSON Schema, which is an object")
    ours = {"whitespace_pattern": _WHITESPACE, "lenient": False}
    if unknown := sorted(options.keys() - {"coerce_one_of"}):
        raise InvalidRequestError(field, f"x-guidance takes only coerce_one_of, and not {unknown[0][:64]!r}")
    return {"json_schema": {**checked_schema(field, schema), "x-guidance": options | ours}}


def grammar_of(constraint: Constraint) -> Grammar:
    field, texts = constraint.kind, constraint.texts
    check_size(field, len(texts), MAX_CHOICES, "values")
    check_size(field, sum(len(text.encode()) for text in texts), MAX_CONSTRAINT_BYTES, "bytes")
    if not any(texts):
        raise InvalidRequestError(field, "is empty")
    match field:
        case "json_schema":
            part = schema_part(field, read_json(field, texts[0]))
        case "regex":
            if (len(texts[0]) - len(texts[0].rstrip("\\"))) % 2:  # llguidance would drop it
                raise InvalidRequestError(field, "ends with a lone backslash")
            part = {"lark_grammar": f"start: /{regex_to_lark(texts[0], use_ascii='d')}/"}
        case "choices":
            alternatives = " | ".join(map(literal, filter(None, texts)))
            part = {"lark_grammar": f"start: CHOICE{'' if all(texts) else '?'}\nCHOICE: {alternatives}"}
        case "lark_grammar":
            if found := _UNHONOURED.search(texts[0]):
                raise InvalidRequestError(field, f"a rule's {found[1]}= is not supported")
            part = {"lark_grammar": texts[0]}
    return Grammar(field, "@constraint", {"constraint": part})
