"""Takes a JSON Schema apart into options of one type each, for grammars that are not JSON's."""

from collections.abc import Callable
from typing import Any

from tokenwire_server.decoding.tools.values import resolved, type_of

Option = dict[str, Any]  # a schema with one "type", and only the keywords of that type

_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS: dict[str, dict[str, Any]] = {
    "string": {"minLength": int, "maxLength": int, "pattern": str, "format": str},
    "number": dict.fromkeys(_NUMBERS, int | float),
    "integer": dict.fromkeys(_NUMBERS, int | float),
    "boolean": {},
    "null": {},
    "array": {"items": dict | bool, "minItems": int, "maxItems": int},
    "object": {"properties": dict, "required": list, "additionalProperties": dict | bool},
}
_KNOWN = {"type", "const", "enum", "$ref", "anyOf", "oneOf", "allOf"}.union(*_KEYWORDS.values())
# The standard's other keywords that restrict a value. Any key beyond those is a comment.
_UNKNOWN = """
    not if prefixItems additionalItems contains uniqueItems unevaluatedItems unevaluatedProperties
    patternProperties propertyNames minProperties maxProperties dependencies dependentRequired
    dependentSchemas $dynamicRef $recursiveRef
"""
_MOST_STEPS = 4096  # references can multiply options without end


class Inexpressible(Exception):
    """A schema has a feature that options cannot express. The message names it."""


def options_of(schema: Any, root: dict[str, Any], spend: Callable[[int], None]) -> list[Option]:
    """A value fits the schema if it fits one of these. `spend` is told the work, and may raise."""
    waiting, options = [schema], list[Option]()
    for _ in range(_MOST_STEPS):
        if not waiting:
            return options
        if (schema := waiting.pop(0)) is False:
            continue
        schema = _restrictions(schema)
        spend(1 + sum(len(value) for value in schema.values() if isinstance(value, list | dict)))
        if "$ref" in schema:
            waiting.append(_merged(schema, resolved(schema.pop("$ref"), root)))
        elif "allOf" in schema:
            for inner in _listed(schema.pop("allOf")):
                schema = _merged(schema, inner)
            waiting.append(schema)
        elif "anyOf" in schema:
            waiting += [_merged(schema, inner) for inner in _listed(schema.pop("anyOf"))]
        elif "oneOf" in schema:
            inners = _listed(schema.pop("oneOf"))
            options += _apart([options_of(_merged(schema, inner), root, spend) for inner in inners])
        else:
            options += _by_type(schema)
    raise Inexpressible("so many references")


def _apart(branches: list[list[Option]]) -> list[Option]:
    """The options of a oneOf, if types or constants show that no value fits two of its branches."""
    # By type: each branch that allows it, with its constant, or None for any value.
    claims: dict[str, list[tuple[int, Any]]] = {}
    for index, branch in enumerate(branches):
        for option in branch:
            constant = None if option["type"] in ("array", "object") else option.get("const")
            claims.setdefault(option["type"].replace("integer", "number"), []).append((index, constant))
    for claimed in map(set, claims.values()):
        constants = {constant for _, constant in claimed}
        if len({index for index, _ in claimed}) > 1 and (None in constants or len(constants) < len(claimed)):
            raise Inexpressible("oneOf")
    return [option for branch in branches for option in branch]


def _restrictions(schema: Any) -> dict[str, Any]:
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise Inexpressible("a schema that is no object")
    if unknown := [key for key in _UNKNOWN.split() if key in schema]:
        raise Inexpressible(unknown[0])
    return {key: schema[key] for key in _KNOWN if key in schema}


def _merged(schema: dict[str, Any], other: Any) -> dict[str, Any]:
    inner = _restrictions(other)
    if any(schema[key] != inner[key] for key in schema.keys() & inner.keys()) or (
        "additionalProperties" in schema | inner
        and schema.keys() & _KEYWORDS["object"]
        and inner.keys() & _KEYWORDS["object"]
    ):
        raise Inexpressible("schemas that overlap")
    return schema | inner


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise Inexpressible("a keyword that should hold a list")
    return value


def _by_type(schema: dict[str, Any]) -> list[Option]:
    stated = schema.get("type", [kind for kind in _KEYWORDS if kind != "integer"])
    kinds = [stated] if isinstance(stated, str) else _listed(stated)
    if not all(isinstance(kind, str) and kind in _KEYWORDS for kind in kinds):
        raise Inexpressible("an unknown type")
    options = []
    for kind in kinds:
        option = {key: schema[key] for key in _KEYWORDS[kind] if key in schema}
        if wrong := [key for key, value in option.items() if not isinstance(value, _KEYWORDS[kind][key])]:
            raise Inexpressible(f"such a value of {wrong[0]}")
        if not all(isinstance(key, str) for key in option.get("required", ())):
            raise Inexpressible("such a value of required")
        if "const" not in schema and "enum" not in schema:
            options.append(option | {"type": kind})
            continue
        values = _listed(schema["enum"]) if "enum" in schema else [schema["const"]]
        types = ("number", "integer") if kind == "number" else (kind,)
        fitting = (
            value for value in values if type_of(value) in types and value == schema.get("const", value)
        )
        options += [option | {"type": kind, "const": value} for value in fitting]
    return options
