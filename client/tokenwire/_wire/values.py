"""Type checks for values that go into protobuf messages.

protobuf's own errors name no field, and it coerces some wrong types. Ranges are left to the server, which
knows the model and the deployment.
"""

import json
import numbers
import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

_Item = TypeVar("_Item")


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, not {type(value).__name__} ({reprlib.repr(value)})")


def as_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(name, "True or False", value)
    return value


def as_int32(name: str, value: object) -> int:
    return _as_integer(name, value, bits=32)


def as_int64(name: str, value: object) -> int:
    return _as_integer(name, value, bits=64)


def _as_integer(name: str, value: object, bits: int) -> int:
    try:
        # operator.index, so that the elements of arrays and tensors pass and floats do not.
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise wrong_type(name, "an integer", value)
    if not -(2 ** (bits - 1)) <= number < 2 ** (bits - 1):
        raise ValueError(f"{name} must fit in a signed {bits}-bit integer, not {reprlib.repr(number)}")
    return number


def as_double(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a 64-bit float") from None


def as_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} is not valid Unicode: it has the lone surrogate {value[error.start]!a} "
            f"at index {error.start}"
        ) from None
    return value


def as_json(name: str, value: object) -> str:
    """The value as JSON text: a string is passed through, and a mapping is serialized."""
    if isinstance(value, str):
        return as_text(name, value)
    if not isinstance(value, Mapping):
        raise wrong_type(name, "a mapping or JSON text", value)
    try:
        return as_text(name, json.dumps(dict(value), ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} cannot be written as JSON: {error}") from None


def as_schema(name: str, value: object) -> str:
    # Duck-typed, so that the client does not depend on pydantic.
    return as_json(name, value.model_json_schema() if hasattr(value, "model_json_schema") else value)


def as_choice(name: str, value: object, choices: Mapping[str, _Item]) -> _Item:
    text = as_text(name, value)
    if text not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {reprlib.repr(text)}")
    return choices[text]


def as_list(name: str, value: object, as_item: Callable[[str, object], _Item]) -> list[_Item]:
    # These can be iterated, but their characters, bytes or keys are never what the caller meant.
    if isinstance(value, str | bytes | bytearray | Mapping) or not isinstance(value, Iterable):
        raise wrong_type(name, "a list", value)
    return [as_item(f"{name}[{index}]", item) for index, item in enumerate(value)]
