"""The output of `--json`."""

import dataclasses
import json
import math

from tokenwire._cli import terminal


def write_json(result: object) -> None:
    terminal.write(json_line(result))


def json_line(result: object) -> str:
    return json.dumps(_plain(result)) + "\n"


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    # Bytes become numbers, because a token may be a part of a character.
    if isinstance(value, tuple | bytes):
        return [_plain(item) for item in value]
    # JSON has no infinity, which is the logprob of an impossible token.
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
