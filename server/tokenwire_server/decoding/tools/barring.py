"""Rewrites a JSON Schema so that none of its strings can hold a form's tags.

llguidance's JSON grammars take no other restriction than the schema's own keywords.
"""

import re
from collections.abc import Sequence
from typing import Any

from tokenwire_server.api.limits import write_json
from tokenwire_server.decoding.constraints.schema import closed_schema, subschemas
from tokenwire_server.decoding.tools.options import Inexpressible

_ANY_NAME = "tokenwire_any"
_ANY = {"$ref": f"#/$defs/{_ANY_NAME}"}
_DEFERRING = {"$ref", "anyOf", "oneOf", "allOf"}  # a schema with one of these is handled in its branches
# llguidance refuses a second pattern on a string that must be longer than this, so such a string gets none.
_MOST_REQUIRED = 32
_HOLDING = {"properties", "additionalProperties", "items", "prefixItems"}


def check_constant(text: str, tags: Sequence[str]) -> None:
    if tag := next((tag for tag in tags if tag in text), None):
        raise Inexpressible(f"a string that holds {tag}")


def without_tags(schema: dict[str, Any], tags: Sequence[str]) -> dict[str, Any]:
    """The schema, changed in place. An object that lists its properties also takes no others."""
    pattern = f"^{pattern_without(tags)}$"
    nodes, anything = list(subschemas(closed_schema(schema))), dict[str, Any]()
    # llguidance cannot intersect recursive schemas, so in an intersection only a value's top level is barred.
    intersects = any(
        "allOf" in node or (node.keys() & _DEFERRING and node.keys() & _HOLDING) for node in nodes
    )
    for node in [*nodes, anything]:
        _bar(node, tags, pattern, {"pattern": pattern} if intersects else _ANY)
    if _ANY_NAME in write_json(schema) and isinstance(definitions := schema.setdefault("$defs", {}), dict):
        definitions[_ANY_NAME] = anything
    return schema


def _bar(node: dict[str, Any], tags: Sequence[str], pattern: str, anything: dict[str, Any]) -> None:
    if listed := [node[key] for key in ("const", "enum") if key in node]:
        check_constant(write_json(listed), tags)
        return
    if node.keys() & _DEFERRING and not node.keys() & _HOLDING:
        return
    kinds = str(node.get("type", "string array object"))
    if "string" in kinds and not _must_be_long(node):
        if "pattern" in node:
            node["allOf"] = [*node.get("allOf", []), {"pattern": pattern}]
        node.setdefault("pattern", pattern)
    if "array" in kinds and node.get("items", True) is True:
        node["items"] = anything
    if "object" in kinds and (others := node.get("additionalProperties", True)) is not False:
        node["additionalProperties"] = others = anything if others is True else others
        if anything is _ANY and not any(node.get(key) for key in ("properties", "patternProperties")):
            node |= {"patternProperties": {pattern: others}, "additionalProperties": False}


def _must_be_long(node: dict[str, Any]) -> bool:
    counts = [node.get("minLength"), *map(int, re.findall(r"\{(\d{1,9})", str(node.get("pattern"))))]
    return any(isinstance(count, int) and count > _MOST_REQUIRED for count in counts)


def pattern_without(tags: Sequence[str]) -> str:
    """A pattern for the whole texts that hold none of the tags.

    It is deterministic and has no negation, or llguidance could not combine it with a length.
    """
    firsts = {tag[0] for tag in tags}
    # A tag is cut before a letter that starts one, so that a text falls into runs that are judged alone.
    cut = [tag[: next((at for at in range(1, len(tag)) if tag[at] in firsts), None)] for tag in tags]
    plain = f"{_none_of(firsts)}*"

    def runs(rests: Sequence[str]) -> list[str]:
        """Each way to go on with a tag, and then to stop or turn off before its last letter."""
        ways = []
        for letter in sorted({rest[0] for rest in rests}.difference(rests)):
            more = [rest[1:] for rest in rests if rest[0] == letter]
            turn = _none_of(firsts | {rest[0] for rest in more}) + plain
            ways.append(f"{_escaped(letter)}({'|'.join([turn, *runs(more)])})?")
        return ways

    return f"{plain}({'|'.join(runs(cut))})*"


def _none_of(letters: set[str]) -> str:
    return f"[^{''.join(map(_escaped, sorted(letters)))}]"


def _escaped(letter: str) -> str:
    return f"\\x{ord(letter):02x}" if letter.isascii() and not letter.isalnum() else letter
