"""The output of `--json`."""

import dataclasses
import json
from typing import Any

from tokenwire._cli import terminal


def write_json(result: object) -> None:
    terminal.write(json_line(result))


def json_line(result: object) -> str:
    return json_text(result) + "\n"


def json_text(result: object) -> str:
    text = json.dumps(result, default=_plain)
    if "Infinity" in text or "NaN" in text:  # JSON has no infinity, the logprob of an impossible token
        return json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text


def _plain(value: Any) -> object:
    # Bytes become numbers, because a token may be a part of a character.
    if isinstance(value, bytes):
        return [*value]
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
