"""Reads the config file's [defaults] and [fixed] tables, whose keys are request fields."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_CONSTRAINT_BYTES, MAX_INT32
from tokenwire_server.api.request import SAMPLING_TYPES, Options, Output, Sampling, Truncation
from tokenwire_server.config.settings import SETTINGS
from tokenwire_server.config.values import suggestion

# `strip` is a top-level setting, not a request field.
_OUTPUT_TYPES = {field.name: field.type for field in fields(Output) if field.name != "strip"}
_CHAT_TYPES = {
    "thinking": bool,
    "reasoning_effort": str,
    "chat_template_kwargs": dict,
    "continue_final_message": bool,
}
_TYPES = SAMPLING_TYPES | _OUTPUT_TYPES | _CHAT_TYPES
FIELD_NAMES = [*_TYPES, "truncation"]
_TRUNCATIONS = {mode.name.lower(): mode for mode in Truncation}


def read_table(table: Any) -> Options:
    """Validate a table and return it as Options. Raises a ValueError that names the bad key."""
    if not isinstance(table, dict):
        raise ValueError("must be a table")
    values = {name: _read_value(name, value) for name, value in normalized(table).items()}
    chat = {name: values[name] for name in _CHAT_TYPES if name in values}
    if "chat_template_kwargs" in chat:
        chat["template_kwargs_json"] = json.dumps(
            chat.pop("chat_template_kwargs"), default=str
        )  # TOML has dates
    try:
        Chat([], **chat).checked(MAX_CONSTRAINT_BYTES)
        options = Options(
            sampling={name: values[name] for name in SAMPLING_TYPES if name in values},
            output={name: values[name] for name in _OUTPUT_TYPES if name in values},
            truncation=values.get("truncation"),
            chat=chat,
        )
        Sampling(max_new_tokens=MAX_INT32).overlaid(options.sampling)
        Output(**options.output)
    except InvalidRequestError as error:
        raise ValueError(f"{error.field.split('.', 1)[-1]} {error.problem}") from None
    return options


def normalized(table: Mapping[str, Any]) -> dict[str, Any]:
    """The table with dashes in its keys changed to underscores, so that a key may be spelled as its flag."""
    spelled: dict[str, Any] = {}
    for name, value in table.items():
        if (key := name.replace("-", "_")) in spelled:
            raise ValueError(f"sets {key} twice")
        spelled[key] = value
    return spelled


def _read_value(name: str, value: Any) -> Any:
    def need(holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {what}, got {value!r}")

    def all_are(items: Any, *kinds: type) -> bool:
        return all(type(item) in kinds for item in items)  # exact, so that true is not a number

    if name not in FIELD_NAMES:
        raise ValueError(f"has the unknown key {name!r}{_advice(name)}")
    if name == "truncation":
        need(isinstance(value, str) and value in _TRUNCATIONS, f"one of {', '.join(_TRUNCATIONS)}")
        return _TRUNCATIONS[value]
    if name == "stop":
        value = [value] if isinstance(value, str) else value
        need(isinstance(value, list) and all_are(value, str), "a list of strings")
    elif name == "stop_token_ids":
        need(isinstance(value, list) and all_are(value, int), "a list of token ids")
    elif name == "logit_bias":
        is_table = isinstance(value, dict) and all(map(str.isdecimal, value))
        need(is_table and all_are(value.values(), int, float), "a table of token id = bias")
        return {int(token_id): bias for token_id, bias in value.items()}
    elif _TYPES[name] in (str, dict):
        need(type(value) is _TYPES[name], "a string" if _TYPES[name] is str else "a table")
    elif _TYPES[name] is bool:
        need(type(value) is bool, "true or false")
    elif _TYPES[name] in (int, int | None):
        need(type(value) is int and -(2**63) <= value < 2**63, "a whole number")
    else:
        need(type(value) in (int, float), "a number")
    return value


def _advice(name: str) -> str:
    if name in SETTINGS:  # in TOML, every key after a table's header belongs to that table
        return "; move it to the top of the file, above the first table"
    return "; for greedy, set temperature = 0" if name == "do_sample" else suggestion(name, FIELD_NAMES)
