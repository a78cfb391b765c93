"""Rejects or corrects the parts of a JSON Schema that llguidance would silently get wrong."""

import math
import sys
from collections.abc import Iterator
from typing import Any

from tokenwire_server.api.errors import InvalidRequestError

_EXACT_INTEGERS = 2**53
_INWARDS = {
    "minimum": math.inf,
    "exclusiveMinimum": math.inf,
    "maximum": -math.inf,
    "exclusiveMaximum": -math.inf,
}
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_MORE_PROPERTIES = {"anyOf", "oneOf", "$ref", "minProperties"}
_COUNTS = (f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties"))
_OTHERS = ("type", "const", "enum", "required", "pattern", "format", "multipleOf", "uniqueItems")
_KEYWORDS = {word.lower(): word for word in (*_INWARDS, *_SCHEMAS_BY_NAME, *_SCHEMAS, *_COUNTS, *_OTHERS)}


def checked_schema(field: str, schema: Any) -> Any:
    if isinstance(schema, list):
        return [checked_schema(field, item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {key: _checked_value(field, key, value) for key, value in schema.items()}


def closed_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema, changed in place so that an object which lists its properties takes no others."""
    nodes = list(subschemas(schema))
    objects = [node for node in nodes if isinstance(node.get("properties"), dict) and node["properties"]]
    # Leave combined schemas open: each part would forbid the properties of the others.
    if any("allOf" in node for node in nodes) or any(node.keys() & _MORE_PROPERTIES for node in objects):
        return schema
    for node in objects:
        required = node.get("required", [])
        if isinstance(required, list) and all(str(name) in node["properties"] for name in required):
            node.setdefault("additionalProperties", False)
    return schema


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _SCHEMAS:
                yield from subschemas(value)
            elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                yield from subschemas(list(value.values()))


def _checked_value(field: str, key: str, value: Any) -> Any:
    # JSON Schema ignores unknown keys, so refuse one that misspells a keyword, such as max_length.
    if (meant := _KEYWORDS.get(key.strip().lower().replace("_", "").replace("-", ""), key)) != key:
        raise InvalidRequestError(field, f"{key[:64]!r} is not a keyword; did you mean {meant!r}?")
    if key in _SCHEMAS:
        return checked_schema(field, value)
    if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
        return {name: checked_schema(field, inner) for name, inner in value.items()}
    # Numbers are held as doubles, so a large integer would become a neighbour that the schema rules out.
    if key in ("const", "enum") and _holds_large_integer(value):
        raise InvalidRequestError(field, f"cannot be enforced: {key} holds an integer beyond 2^53")
    if key in _INWARDS and isinstance(value, int):
        if abs(value) > sys.float_info.max:
            raise InvalidRequestError(field, f"cannot be enforced: {key} is too large for a double")
        if float(value) != value:
            return math.nextafter(value, _INWARDS[key])
    return value


def _holds_large_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_large_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT_INTEGERS
