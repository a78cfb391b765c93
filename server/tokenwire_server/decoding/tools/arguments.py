"""The grammar of arguments that are written one by one, with each value in the template's own spelling."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import regex_to_lark

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import write_json
from tokenwire_server.decoding.constraints.grammar import literal
from tokenwire_server.decoding.tools.barring import check_constant, pattern_without, without_tags
from tokenwire_server.decoding.tools.options import Inexpressible, Option, options_of
from tokenwire_server.decoding.tools.rules import FIELD, Rules
from tokenwire_server.decoding.tools.values import branches
from tokenwire_server.prompts.forms.call_form import Pairs

_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,127}/"
_ANY_STRING = {"type": "string"}
_ESCAPE = r"|\\[\\'\x22nrt]"
_OUTER_REFERENCE = re.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')
_SPELLINGS = {"true": '"true" | "True"', "false": '"false" | "False"', "null": '"null" | "None"'}
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@[A-Za-z0-9]+([.-][A-Za-z0-9]+)*",
    "uri": r"[a-z][a-z0-9+.-]*:([A-Za-z0-9._~:\/?@!$&()*+,;=-]|%[0-9a-fA-F]{2})+(#[A-Za-z0-9._~\/-]*)?",
}


class ArgumentRules:
    """The rules for one tool's arguments. A value that the template's syntax cannot express becomes JSON."""

    def __init__(self, rules: Rules, pairs: Pairs, closing_tag: str, root: dict[str, Any]) -> None:
        self._rules, self._pairs, self._root = rules, pairs, root
        # No string may hold these, at any depth: the reader would end the value or the call there.
        self._tags = [*pairs.tags, *filter(None, [pairs.quote and closing_tag])]
        # A model that writes Python calls writes Python lists too, whatever its template does.
        self._nested_quote = pairs.nested_quote or ("'" if len(pairs.quote) == 1 else "")
        self._nested: dict[int, str] = {}  # rules by the identity of their schema, which allows recursion

    def arguments(self) -> tuple[str | None, bool]:
        """The rule for one argument or more, if there can be any, and whether there may be none."""
        try:
            options = [option for option in self._options(self._root) if option["type"] == "object"]
            if len(options) != 1:
                raise Inexpressible("a choice of objects")
            joint = self._rules.text(self._pairs.joint) + (' " "?' if self._pairs.joint == "," else "")
            return self._members(options[0], joint, self._argument)
        except Inexpressible as error:
            raise InvalidRequestError(
                FIELD, f"{error} cannot be enforced in this model's form of calls"
            ) from None
        except RecursionError:
            raise InvalidRequestError(FIELD, "cannot be enforced: references are nested too deeply") from None

    def _options(self, schema: Any) -> list[Option]:
        return options_of(schema, self._root, self._rules.spend)

    def _members(
        self, option: Option, joint: str, member: Callable[[str | None, Any], str]
    ) -> tuple[str | None, bool]:
        rules, others = self._rules, option.get("additionalProperties", True)
        required = dict.fromkeys(option.get("required", []))
        schemas = {**option.get("properties", {})}
        schemas |= {key: others for key in required if key not in schemas}
        if "const" in option:
            raise Inexpressible("a constant object")
        if not schemas:
            pair = None if others is False else member(None, others)
            return pair and rules.rule(f"{pair} ({joint} {pair})*"), True
        # Build from the last key back: `first` starts at this key or a later one, and `rest` follows a key.
        first, rest = None, ""
        for key in reversed(schemas):
            if schemas[key] is False and key not in required:
                continue
            pair = member(key, schemas[key])
            first = rules.rule(f"{pair} {rest}" + (f" | {first}" if first and key not in required else ""))
            rest = rules.rule(f"({joint} {pair}){'' if key in required else '?'} {rest}")
        return first, not required

    def _argument(self, key: str | None, schema: Any) -> str:
        rules, pairs = self._rules, self._pairs
        if key is not None and (not key or key != key.strip() or set(key) & set("<>=\n,(){}\"':")):
            raise Inexpressible(f"the parameter name {key[:64]!r}")
        before, after = map(rules.text, pairs.around_other)
        try:
            options = self._options(schema)
            strings = [option for option in options if option["type"] == "string"]
            texts = [self._string(option, *pairs.around_text, pairs.escapes) for option in strings]
            others = self._others([option for option in options if option["type"] != "string"])
            if len(pairs.quote) == 1 and (pairs.escapes or pairs.quote == "'"):  # Python has both quotes
                texts = texts if pairs.quote == "'" else []
                others += [self._json({"anyOf": strings})] if strings else []
        except Inexpressible:
            if not pairs.quote and not _excludes_strings(schema, self._root):
                raise
            texts, others = [], [self._json(schema)]
        values = [*texts, *(f"{before} {other} {after}" for other in others)]
        if not values:
            raise Inexpressible("a parameter that no value fits")
        return rules.rule(f"{_ANY_KEY if key is None else literal(key)} {rules.one_of(values)}")

    def _others(self, options: list[Option]) -> list[str]:
        """Rules for values that are not strings."""
        own, as_json = [], []
        for option in options:
            if option["type"] in ("boolean", "null"):
                possible = [None] if option["type"] == "null" else [True, False]
                values = [option["const"]] if "const" in option else possible
                own += [self._rules.rule(_SPELLINGS[json.dumps(value)]) for value in values]
            elif option["type"] in ("object", "array") and self._nested_quote:
                try:
                    own.append(self._container(option))
                except Inexpressible:
                    as_json.append(option)
            else:
                as_json.append(option)
        return own + ([self._json({"anyOf": as_json})] if as_json else [])

    def _container(self, option: Option) -> str:
        rules, comma = self._rules, '"," " "?'
        if option["type"] == "object":
            is_mixed = option.get("properties") and isinstance(option.get("additionalProperties"), dict)
            if is_mixed and not self._pairs.nested_quote:  # the template's JSON can have both kinds of key
                raise Inexpressible("listed and free keys")
            members, may_be_empty = self._members(option, comma, self._member)
            return rules.rule(f'"{{" {members or ""}{"?" if members and may_be_empty else ""} "}}"')
        least, most = option.get("minItems", 0), option.get("maxItems", "")
        if "const" in option or most == 0:
            raise Inexpressible("a constant list")
        item = self._value(option.get("items", True))
        more = f"({comma} {item}){{{max(least - 1, 0)},{most and most - 1}}}" if most != 1 else ""
        return rules.rule(f'"[" ({item} {more}){"" if least else "?"} "]"')

    def _member(self, key: str | None, schema: Any) -> str:
        if key is not None and not key.replace("-", "_").isidentifier():
            raise Inexpressible("an unusual key")
        if self._pairs.bare_keys:
            spelled = _ANY_KEY if key is None else literal(key)
        elif key is None:
            spelled = self._value(_ANY_STRING)
        else:
            quotes = ("'", '"') if self._nested_quote == "'" else (self._nested_quote,)
            spelled = self._rules.one_of(self._rules.text(quote + key + quote) for quote in quotes)
        return self._rules.rule(f'{spelled} ":" " "? {self._value(schema)}')

    def _value(self, schema: Any) -> str:
        """A value inside a list or an object."""
        if id(schema) not in self._nested:
            name = self._nested[id(schema)] = self._rules.reserve()
            try:
                options, quote = self._options(schema), self._nested_quote
                strings = [option for option in options if option["type"] == "string"]
                values = [self._string(option, quote, quote, True) for option in strings]
                values += [self._json({"anyOf": strings})] if strings and quote == "'" else []
                values += self._others([option for option in options if option["type"] != "string"])
            except Inexpressible:
                values = []
            self._rules.define(name, " | ".join(values) or self._json(schema))
        return self._nested[id(schema)]

    def _string(self, option: Option, before: str, after: str, escapes: bool) -> str:
        rules, limits, is_quoted = self._rules, list(_limits(option)), after in ("'", '"')
        tags = self._tags if is_quoted else [after.strip(), *self._tags]
        check_constant(option.get("const", ""), tags)
        barred = [f"/{pattern_without(tags)}/"] if tags and "const" not in option else []
        if is_quoted:
            if escapes:
                free = rf"/([^{after}\\\x00-\x1f]{'' if limits else _ESCAPE})*/"
            else:  # a quote ends it where a call could go on, and after "=" it would start another argument
                free = rf"/([^{after}=]|=+[^{after}=]|{after}+[^{after}=,)\s])*=*/"
            text = rules.terminal(f"({' & '.join([*limits, free, *barred])}) {literal(after)}")
            return f"{rules.text(before)} {text}"
        # The text and the start of its closing share a terminal, or the lexer would consume the closing.
        pieces = rules.pieces(after.rstrip())
        first = "" if rules.is_special(pieces[0]) else pieces[0]
        body = f"({' & '.join([*limits, *barred])}) {literal(first) if first else ''}"
        if first:
            text = rules.terminal(body)
        else:  # a terminal cannot match nothing
            text = rules.terminal(f"{body} & /(?s:.+)/") + ("?" if _may_be_empty(option) else "")
            text = "" if option.get("const") == "" or option.get("maxLength") == 0 else text
        return f"{rules.text(before)} {text} {rules.text(after[len(first) :])}"

    def _json(self, schema: Any) -> str:
        """A JSON rule for the schema. It becomes a root schema, so its references are copied into it."""
        whole = schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            return self._rules.json(schema)
        if "$ref" in write_json(schema):
            shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
            if _OUTER_REFERENCE.search(write_json(whole := shared | schema)):
                whole = _rebased(schema) | {"$defs": {"root": _rebased(self._root)}}
        return self._rules.json(
            without_tags(json.loads(write_json(whole)), self._tags) if self._tags else whole
        )


def _rebased(schema: Any) -> Any:
    """The schema with its references as they are once the root has become a definition."""
    return json.loads(json.dumps(schema).replace('"$ref": "#', '"$ref": "#/$defs/root'))


def _limits(option: Option) -> Iterator[str]:
    """A terminal for each of a string's keywords."""
    if "const" in option:
        yield literal(option["const"])
    if "minLength" in option or "maxLength" in option:
        yield f"/(?s:.{{{option.get('minLength', 0)},{option.get('maxLength', '')}}})/"
    if "format" in option:
        if option["format"] not in _FORMATS:
            raise Inexpressible(f"the format {option['format']!r:.64}")
        yield f"/{_FORMATS[option['format']]}/"
    if (pattern := option.get("pattern")) is not None:
        # A schema's pattern may match anywhere, unless it is anchored.
        core = pattern.removeprefix("^").removesuffix("" if pattern.endswith(r"\$") else "$")
        start, end = (
            "" if anchored else "(?s:.*)"
            for anchored in (pattern.startswith("^"), not pattern.endswith(core))
        )
        yield f"/{start}(?:{regex_to_lark(core, use_ascii='d')}){end}/"


def _may_be_empty(option: Option) -> bool:
    return not (option.get("const") or option.get("minLength") or {"format", "pattern"} & option.keys())


def _excludes_strings(schema: Any, root: dict[str, Any]) -> bool:
    kinds = [part["type"] for part in branches(schema, root) if "type" in part]
    return bool(kinds) and not any("string" in kind for kind in kinds)
