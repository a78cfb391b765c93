"""Reads the config file's [defaults] and [fixed] tables, whose keys are request fields."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_CONSTRAINT_BYTES
from tokenwire_server.api.request import SAMPLING_TYPES, TRUNCATIONS, Options, Output, Sampling
from tokenwire_server.config.settings import SETTINGS
from tokenwire_server.config.values import suggestion, typed

# `strip` is a top-level setting, not a request field.
_OUTPUT_TYPES = {field.name: field.type for field in fields(Output) if field.name != "strip"}
_CHAT_TYPES = {
    "thinking": bool,
    "reasoning_effort": str,
    "chat_template_kwargs": dict,
    "continue_final_message": bool,
}
# TOML's keys are always text.
_TokenId = Annotated[int, BeforeValidator(lambda key: int(key) if key.isdecimal() else key)]
_TOML_TYPES = {
    "logit_bias": dict[_TokenId, float],
    "seed": Annotated[int, Field(ge=-(2**63), lt=2**63)],
    "stop": Annotated[list[str], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)],
    "stop_token_ids": list[int],
    "truncation": Literal[*TRUNCATIONS],
}
_TYPES: dict[str, Any] = SAMPLING_TYPES | _OUTPUT_TYPES | _CHAT_TYPES | _TOML_TYPES
FIELD_NAMES = list(_TYPES)


def read_table(table: Any) -> Options:
    """Validate a table and return it as Options. Raises a ValueError that names the bad key."""
    values = {name: _read_value(name, value) for name, value in normalized(typed(dict, table)).items()}
    chat = {name: values[name] for name in _CHAT_TYPES if name in values}
    if "chat_template_kwargs" in chat:
        variables = chat.pop("chat_template_kwargs")
        chat["template_kwargs_json"] = json.dumps(variables, default=str)  # TOML has dates
    try:
        Chat([], **chat).checked(MAX_CONSTRAINT_BYTES)
        options = Options(
            sampling={name: values[name] for name in SAMPLING_TYPES if name in values},
            output={name: values[name] for name in _OUTPUT_TYPES if name in values},
            truncation=TRUNCATIONS.get(values.get("truncation", "")),
            chat=chat,
        )
        Sampling().overlaid(options.sampling)
        Output(**options.output)
    except InvalidRequestError as error:
        raise ValueError(f"{error.field.split('.', 1)[-1]} {error.problem}") from None
    return options


def normalized(table: Mapping[str, Any]) -> dict[str, Any]:
    """The table with its keys in snake case, so that a key may be spelled as its flag, in any letter case."""
    spelled: dict[str, Any] = {}
    for name, value in table.items():
        if (key := name.lower().replace("-", "_")) in spelled:
            raise ValueError(f"sets {key} twice")
        spelled[key] = value
    return spelled


def _read_value(name: str, value: Any) -> Any:
    if name not in _TYPES:
        raise ValueError(f"has the unknown key {name!r}{_advice(name)}")
    try:
        return typed(_TYPES[name], value)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None


def _advice(name: str) -> str:
    if name in SETTINGS:  # in TOML, every key after a table's header belongs to that table
        return "; move it to the top of the file, above the first table"
    return "; for greedy, set temperature = 0" if name == "do_sample" else suggestion(name, FIELD_NAMES)
