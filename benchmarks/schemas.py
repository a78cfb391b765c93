"""Requests with schemas of the kinds that callers send. Most leave some string or number unbounded."""

from typing import Any

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}


def record(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _list(items: Schema, **bounds: int) -> Schema:
    return {"type": "array", "items": items, **bounds}


_PERSON = record(name=_TEXT, age={"type": "integer"}, member={"type": "boolean"})
_PRODUCT = record(
    name=_TEXT,
    price={"type": "number"},
    stock={"type": "integer", "minimum": 0, "maximum": 500},
    size={"enum": ["small", "medium", "large"]},
    note={"type": "string", "maxLength": 60},
)
_PLACE = {"$ref": "#/$defs/place"}
_NODE = {"$ref": "#/$defs/node"}

# By name: what the model is asked for, and the schema.
CASES: dict[str, tuple[str, Schema]] = {
    "flat": ("a member of a chess club", _PERSON),
    "nested": ("an order in a shop", record(buyer=_PERSON, items=_list(_PRODUCT, minItems=1, maxItems=2))),
    "references": (
        "a train journey",
        record(start=_PLACE, end=_PLACE, hours={"type": "number"})
        | {"$defs": {"place": record(city=_TEXT, platform={"type": "integer", "minimum": 1})}},
    ),
    "recursive": (
        "a chain of command",
        _NODE | {"$defs": {"node": record(title=_TEXT, boss={"anyOf": [_NODE, {"type": "null"}]})}},
    ),
    "other scripts": (
        "today's weather",
        record(
            city={"enum": ["東京", "القاهرة", "Київ", "กรุงเทพ", "दिल्ली"]},
            sky={"enum": ["☀️", "🌧", "ομίχλη"]},
            **{"温度": {"type": "integer", "minimum": -40, "maximum": 50}},
        ),
    ),
    "bounds": (
        "a review of a film",
        record(
            stars={"type": "number", "exclusiveMinimum": 0, "maximum": 5},
            minutes={"type": "integer", "minimum": 60, "maximum": 240, "multipleOf": 5},
            verdict={"type": "string", "minLength": 5, "maxLength": 40},
            tags=_list({"type": "string", "maxLength": 12}, minItems=2, maxItems=4),
        ),
    ),
    "formats": (
        "a hotel booking",
        record(
            code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"},
            arrival={"type": "string", "format": "date"},
            id={"type": "string", "format": "uuid"},
        ),
    ),
    "union": (
        "a shape",
        {
            "anyOf": [
                record(kind={"const": "circle"}, radius={"type": "number"}),
                record(kind={"const": "label"}, text={"type": ["string", "null"]}),
            ]
        },
    ),
    "open list": ("a few fruits", _list(_TEXT)),
    # What pydantic writes by default: an optional property, and others are not ruled out.
    "open object": (
        "a book",
        {
            "type": "object",
            "properties": {"title": _TEXT, "year": {"type": "integer"}, "author": _TEXT},
            "required": ["title", "year"],
        },
    ),
}
# It cannot end early, so that replies with it and without it have the same length.
CATALOGUE = ("the products of a shop", _list(_PRODUCT, minItems=100))


def chat_about(subject: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Describe {subject} in JSON."}]
