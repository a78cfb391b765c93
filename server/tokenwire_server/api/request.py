"""What a caller asks for, checked when it is built."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal, Self

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import (
    MAX_INT32,
    MAX_LABEL_BYTES,
    MAX_LOGIT_BIASES,
    MAX_STOP_BYTES,
    MAX_STOP_TOKEN_IDS,
    MAX_STOPS,
    MAX_TOP_LOGPROBS,
    check_range,
    check_size,
)

_LIST_LIMITS = {"stop": MAX_STOPS, "stop_token_ids": MAX_STOP_TOKEN_IDS, "logit_bias": MAX_LOGIT_BIASES}
_SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    "max_new_tokens": (1, MAX_INT32),
    "min_new_tokens": (0, MAX_INT32),
    "temperature": (0, 100),
    "top_k": (0, MAX_INT32),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


@dataclass(frozen=True, slots=True)
class Sampling:
    """How tokens are picked and when to stop. The field defaults are the server's last resort."""

    max_new_tokens: int = 512
    min_new_tokens: int = 0
    temperature: float = 0.7
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()

    def __post_init__(self) -> None:
        for name, (low, high) in _SAMPLING_RANGES.items():
            check_range(f"sampling.{name}", getattr(self, name), low, high)
        if self.min_new_tokens > self.max_new_tokens:
            raise InvalidRequestError(
                "sampling.min_new_tokens",
                f"{self.min_new_tokens} is more than max_new_tokens, which is {self.max_new_tokens}",
            )
        for token_id, bias in self.logit_bias.items():
            check_range(f"sampling.logit_bias[{token_id}]", bias, -100, 100)
        for index, stop in enumerate(self.stop):
            if not stop:
                raise InvalidRequestError(f"sampling.stop[{index}]", "must not be empty")
            check_size(f"sampling.stop[{index}]", len(stop.encode()), MAX_STOP_BYTES, "bytes")

    def overlaid(self, values: Mapping[str, Any]) -> Self:
        """These defaults with `values` on top. Stops add up, and biases merge by token."""
        merged = {
            # A default minimum gives way to a lower maximum.
            "min_new_tokens": min(self.min_new_tokens, values.get("max_new_tokens", MAX_INT32)),
            **values,
            "logit_bias": {**self.logit_bias, **values.get("logit_bias", {})},
            "stop": (*values.get("stop", ()), *self.stop),
            "stop_token_ids": (*values.get("stop_token_ids", ()), *self.stop_token_ids),
        }
        return replace(self, **merged)


@dataclass(frozen=True, slots=True)
class TokenRules:
    """What a checkpoint's generation_config forces or forbids. Requests cannot change it."""

    first: int | None = None  # such as a translation model's target language
    never: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Output:
    top_logprobs: int | None = None
    prompt_logprobs: bool = False
    echo_prompt: bool = False
    skip_special_tokens: bool = True
    strip: bool = False  # a deployment's choice; callers can strip for themselves

    def __post_init__(self) -> None:
        if self.top_logprobs is not None:
            check_range("output.top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)


class Truncation(Enum):
    REFUSE = auto()
    KEEP_START = auto()
    KEEP_END = auto()


@dataclass(frozen=True, slots=True)
class TokenIds:
    ids: Sequence[int]


Input = str | Chat | TokenIds


@dataclass(frozen=True, slots=True)
class Constraint:
    kind: Literal["json_schema", "regex", "choices", "lark_grammar"]  # the name of the request's field
    texts: Sequence[str]  # one, but for choices


@dataclass(frozen=True, slots=True)
class Options:
    """Only the values that were set: by a caller, or as a deployment's defaults or fixed values."""

    sampling: Mapping[str, Any] = field(default_factory=dict)
    output: Mapping[str, Any] = field(default_factory=dict)
    truncation: Truncation | None = None

    def __post_init__(self) -> None:
        # Before anything copies them: a message can hold millions.
        for name, limit in _LIST_LIMITS.items():
            check_size(f"sampling.{name}", len(self.sampling.get(name, ())), limit, "entries")

    def by_field(self) -> dict[str, Any]:
        return {
            **{f"sampling.{name}": value for name, value in self.sampling.items()},
            **{f"output.{name}": value for name, value in self.output.items()},
            **({"truncation": self.truncation} if self.truncation else {}),
        }

    def without(self, fixed: "Options") -> tuple["Options", list[str]]:
        """The values that `fixed` leaves free, and the fields where it has another."""
        pinned = fixed.by_field()
        overridden = [
            name for name, value in self.by_field().items() if name in pinned and value != pinned[name]
        ]
        free = Options(
            {name: value for name, value in self.sampling.items() if name not in fixed.sampling},
            {name: value for name, value in self.output.items() if name not in fixed.output},
            None if fixed.truncation else self.truncation,
        )
        return free, overridden


@dataclass(frozen=True, slots=True)
class RawRequest:
    """A request as a transport hands it over, not yet tokenized."""

    input: Input
    request_id: str
    options: Options
    constraint: Constraint | None = None
    cache_salt: str = ""
    adapter: str = ""
    caller: str = ""  # callers share no cached prefixes; it holds no colon
    arrival: float = field(default_factory=time.monotonic)
    deadline: float = math.inf  # on the same clock

    def __post_init__(self) -> None:
        check_size("request_id", len(self.request_id.encode()), MAX_LABEL_BYTES, "bytes")
        check_size("cache_salt", len(self.cache_salt.encode()), MAX_LABEL_BYTES, "bytes")


@dataclass(frozen=True, slots=True)
class Adapter:
    """One version of an adapter. A request keeps it alive through a replacement or an unload."""

    version: int  # never used twice in a process, so the prefix cache can key on it
    weights: Any  # in the form that the backend computes with


@dataclass(frozen=True, slots=True)
class Request:
    """A request that is known to fit the model, with every default filled in."""

    request_id: str
    prompt_ids: Sequence[int]
    sampling: Sampling
    output: Output
    seed: int
    room: int  # new tokens that the context can hold; at least 1
    rules: TokenRules = TokenRules()
    adapter: Adapter | None = None
    overridden: Sequence[str] = ()
    truncated_tokens: int = 0
    cache_salt: str = ""
    arrival: float = field(default_factory=time.monotonic)
    deadline: float = math.inf

    @property
    def token_limit(self) -> int:
        return min(self.sampling.max_new_tokens, self.room)
