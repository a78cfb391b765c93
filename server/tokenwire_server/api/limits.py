"""Request limits, and validators whose errors name the offending field."""

import json
import math
from typing import Any, NoReturn

from tokenwire_server.api.errors import InvalidRequestError

MAX_REQUEST_BYTES = 16 * 2**20
MAX_REQUEST_FIELDS = 2**18
MAX_HEADER_SECONDS = 20
MAX_BODY_SECONDS = 60
MAX_MESSAGES = 4096
MAX_IMAGES = 64
MAX_IMAGE_SIDE = 2**14
MAX_IMAGE_PIXELS = 2**26
MAX_CHAT_PIXELS = 2**28
MAX_PARTS = 4096
MAX_TYPED_CONTROL_TOKENS = 4096
MAX_STOPS = 64
MAX_STOP_BYTES = 256
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 4096
MAX_TOP_LOGPROBS = 20
MAX_BEAMS = 16
MAX_NGRAM = 64
MAX_LABEL_BYTES = 256
MAX_CONSTRAINT_BYTES = 256 * 2**10
MAX_CHOICES = 4096
MAX_TOOLS = 256
MAX_INPUTS = 2048
MAX_ZERO_SHOT_PAIRS = 2**14
MAX_INPUT_TOKENS = 2**20
MAX_NESTING = 100
MAX_INTEGER_DIGITS = 500  # the largest double has 309
MAX_INT32 = 2**31 - 1


def shortened(text: str, most_bytes: int) -> str:
    """The text, without its middle if it has more than that many bytes of UTF-8."""
    data = text.encode(errors="replace")
    if len(data) <= most_bytes:
        return data.decode()
    kept = (most_bytes - 3) // 2
    return (data[:kept] + b"..." + data[-kept:]).decode(errors="ignore")


def check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        allowed = f"at least {low}" if high == MAX_INT32 and not value > high else f"from {low} to {high}"
        raise InvalidRequestError(name, f"must be {allowed}, got {shortened(str(value), 40)}")


def check_size(
    name: str, size: int, limit: int, unit: str, error: type[InvalidRequestError] = InvalidRequestError
) -> None:
    if size > limit:
        raise error(name, f"has {size} {unit}, and the limit is {limit}")


def read_json(name: str, text: str) -> Any:
    """Parse JSON that can be serialized again: finite and short numbers, bounded depth and valid Unicode."""

    def not_finite(literal: str) -> NoReturn:
        raise ValueError(f"{literal:.20} is not a finite number")

    def finite(literal: str) -> float:
        return number if math.isfinite(number := float(literal)) else not_finite(literal)

    def short(literal: str) -> int:
        if len(literal) > MAX_INTEGER_DIGITS:  # int() takes quadratic time
            check_size(name, len(literal.lstrip("-")), MAX_INTEGER_DIGITS, "digits in an integer")
        return int(literal)

    try:
        value = json.loads(text, parse_int=short, parse_float=finite, parse_constant=not_finite)
        if _is_shallow(value):
            return value
    except RecursionError:
        pass
    except ValueError as error:
        raise InvalidRequestError(name, f"is not valid JSON: {error}") from None
    raise InvalidRequestError(name, f"is nested more than {MAX_NESTING} levels deep")


def _is_shallow(value: Any) -> bool:
    """Walk a value level by level, which lets other threads run. Half of a surrogate pair raises."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        inner: list[Any] = []
        nests = False
        for item in level:
            if (kind := type(item)) is str:
                if not item.isascii():
                    item.encode()
            elif kind is list or kind is dict:
                nests = True
                inner += item if kind is list else [*item, *item.values()]
        if not nests:
            return True
        level = inner
    return False


# json.dumps would build an encoder for each call.
write_json = json.JSONEncoder(ensure_ascii=False).encode
