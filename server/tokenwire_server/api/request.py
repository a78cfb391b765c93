"""Requests and their parameters, independent of the transport. Each type validates itself when built."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from enum import Enum, auto
from typing import Any, Literal, Self

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.image_inputs import PromptImages
from tokenwire_server.api.limits import (
    MAX_BEAMS,
    MAX_INT32,
    MAX_LABEL_BYTES,
    MAX_LOGIT_BIASES,
    MAX_NGRAM,
    MAX_STOP_BYTES,
    MAX_STOP_TOKEN_IDS,
    MAX_STOPS,
    MAX_TOP_LOGPROBS,
    check_range,
    check_size,
)

_LIST_LIMITS = {"stop": MAX_STOPS, "stop_token_ids": MAX_STOP_TOKEN_IDS, "logit_bias": MAX_LOGIT_BIASES}


def _ranged(default: float | None, low: float, high: float, warper: bool = False) -> Any:
    return field(default=default, metadata={"range": (low, high), "warper": warper})


@dataclass(frozen=True, slots=True)
class Sampling:
    """The sampling parameters, each with its type, its range and its built-in default, which is `generate`'s.

    The config file's tables and the HTTP bodies take their types from here.
    """

    max_new_tokens: int | None = _ranged(None, low=1, high=MAX_INT32)
    min_new_tokens: int = _ranged(0, low=0, high=MAX_INT32)
    temperature: float = _ranged(0.0, low=0, high=100, warper=True)
    top_k: int = _ranged(50, low=0, high=MAX_INT32, warper=True)
    top_p: float = _ranged(1.0, low=0, high=1, warper=True)
    min_p: float = _ranged(0.0, low=0, high=1, warper=True)
    typical_p: float = _ranged(1.0, low=0, high=1, warper=True)
    repetition_penalty: float = _ranged(1.0, low=0.01, high=100)
    presence_penalty: float = _ranged(0.0, low=-2, high=2)
    frequency_penalty: float = _ranged(0.0, low=-2, high=2)
    max_reasoning_tokens: int | None = _ranged(None, low=0, high=MAX_INT32)
    seed: int | None = None
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    no_repeat_ngram_size: int = _ranged(0, low=0, high=MAX_NGRAM)
    num_beams: int = _ranged(1, low=1, high=MAX_BEAMS)
    length_penalty: float = _ranged(1.0, low=-10, high=10)
    early_stopping: bool = False

    def __post_init__(self) -> None:
        for parameter in fields(self):
            value = getattr(self, parameter.name)
            if (bounds := parameter.metadata.get("range")) and value is not None:
                check_range(f"sampling.{parameter.name}", value, *bounds)
        if self.min_new_tokens > (self.max_new_tokens or MAX_INT32):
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


SAMPLING_TYPES: dict[str, Any] = {parameter.name: parameter.type for parameter in fields(Sampling)}
# transformers' logits warpers: the parameters that shape a distribution without looking at earlier tokens.
WARPERS = [parameter.name for parameter in fields(Sampling) if parameter.metadata.get("warper")]


@dataclass(frozen=True, slots=True)
class TokenRules:
    """The settings of a checkpoint's generation_config that requests have no field for."""

    first: int | None = None  # the forced first token, such as a translation model's target language
    last: int | None = None  # the token that is forced at the length limit
    never: Sequence[int] = ()  # suppressed tokens
    not_first: Sequence[int] = ()  # suppressed for the first token that is not forced
    # By the tokens that come just before, the bias of each token. That of a bad word is -inf.
    biases_after: Mapping[tuple[int, ...], Mapping[int, float]] = field(default_factory=dict)
    no_prompt_ngram_size: int = 0  # the reply may copy no n-gram of this size from the prompt
    # These lengths count the prompt, or an encoder-decoder model's start token.
    max_length: int | None = None
    min_length: int = 0
    do_sample_temperature: float = 1.0  # for a caller who asks to sample and gives no temperature
    # Only beam search reads these.
    renormalize: bool = False
    never_stops_early: bool = False


@dataclass(frozen=True, slots=True)
class Output:
    top_logprobs: int | None = None
    prompt_logprobs: bool = False
    echo_prompt: bool = False
    skip_special_tokens: bool = True
    separate_reasoning: bool = False
    processed_logprobs: bool = False
    strip: bool = False  # a deployment's choice; callers can strip for themselves

    def __post_init__(self) -> None:
        if self.top_logprobs is not None:
            check_range("output.top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)


class Truncation(Enum):
    REFUSE = auto()
    KEEP_START = auto()
    KEEP_END = auto()


TRUNCATIONS = {mode.name.lower(): mode for mode in Truncation}  # as the config file and HTTP spell them


@dataclass(frozen=True, slots=True)
class TokenIds:
    ids: Sequence[int]


Input = str | Chat | TokenIds


@dataclass(frozen=True, slots=True)
class Constraint:
    kind: Literal["json_schema", "regex", "choices", "lark_grammar"]  # the name of the request's field
    texts: Sequence[str]  # a single text, except for choices


@dataclass(frozen=True, slots=True)
class Options:
    """The parameters that were set explicitly: by a caller, or in the [defaults] or [fixed] table."""

    sampling: Mapping[str, Any] = field(default_factory=dict)
    output: Mapping[str, Any] = field(default_factory=dict)
    truncation: Truncation | None = None
    chat: Mapping[str, Any] = field(default_factory=dict)  # set only by a table; a request uses its Chat

    def __post_init__(self) -> None:
        # Check the lists before anything copies them, since a message can hold millions of entries.
        for name, limit in _LIST_LIMITS.items():
            check_size(f"sampling.{name}", len(self.sampling.get(name, ())), limit, "entries")

    def by_field(self) -> dict[str, Any]:
        return {
            **{f"sampling.{name}": value for name, value in self.sampling.items()},
            **{f"output.{name}": value for name, value in self.output.items()},
            **{f"chat.{name}": value for name, value in self.chat.items()},
            **({"truncation": self.truncation} if self.truncation else {}),
        }

    def without(self, fixed: "Options") -> tuple["Options", list[str]]:
        """These options minus the fields in `fixed`, and the names of those where the two conflict."""
        pinned = fixed.by_field()
        overridden = [
            name for name, value in self.by_field().items() if name in pinned and value != pinned[name]
        ]
        free = Options(
            {name: value for name, value in self.sampling.items() if name not in fixed.sampling},
            {name: value for name, value in self.output.items() if name not in fixed.output},
            None if fixed.truncation else self.truncation,
        )
        if fixed.sampling.get("min_new_tokens", 0) > free.sampling.get("max_new_tokens", MAX_INT32):
            overridden = list(dict.fromkeys([*overridden, "sampling.min_new_tokens"]))  # `overlaid` lowers it
        return free, overridden


@dataclass(frozen=True, slots=True)
class Envelope:
    """What every request that runs the model has: who sent it, for which adapter, and when."""

    request_id: str
    adapter: str = ""
    cache_salt: str = ""
    principal: str = ""  # owns the prefix cache's entries; see Record.principal
    tenant: str = ""  # takes turns in the queues; see Record.tenant
    arrival: float = field(default_factory=time.monotonic)
    deadline: float = math.inf  # by time.monotonic, like arrival

    def __post_init__(self) -> None:
        check_size("request_id", len(self.request_id.encode()), MAX_LABEL_BYTES, "bytes")
        check_size("cache_salt", len(self.cache_salt.encode()), MAX_LABEL_BYTES, "bytes")

    @property
    def cache_scope(self) -> str:
        """Requests share cached prefixes and images only if this is equal."""
        return f"{self.principal}:{self.cache_salt}"


@dataclass(frozen=True, slots=True)
class RawRequest:
    """A request to generate, as a transport hands it over: not yet tokenized."""

    envelope: Envelope
    input: Input
    options: Options
    constraint: Constraint | None = None
    max_prompt_tokens: int | None = None  # truncation cuts to this, even if the context has room for more
    # The sampling defaults of the caller's API, for what neither the checkpoint nor a table sets.
    api_defaults: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    streamed: bool = False  # whether the caller reads the reply as it comes; the service sets it
    prompt_only: bool = False  # the reply has no new token

    def implied_options(self) -> Options:
        """The options, with what `max_prompt_tokens` and `prompt_only` mean for them."""
        options = self.options
        if self.max_prompt_tokens is not None:
            check_range("max_prompt_tokens", self.max_prompt_tokens, 1, MAX_INT32)
            if options.truncation is Truncation.REFUSE:
                raise InvalidRequestError("max_prompt_tokens", "cannot go with a truncation of refuse")
            options = replace(options, truncation=options.truncation or Truncation.KEEP_END)
        if self.prompt_only:
            for name in ("max_new_tokens", "min_new_tokens"):
                if options.sampling.get(name):
                    raise InvalidRequestError(f"sampling.{name}", "must not be set for a prompt alone")
            # Every prefill gives a token, which the job then leaves out.
            options = replace(options, sampling={**options.sampling, "max_new_tokens": 1})
        return options


@dataclass(frozen=True, slots=True)
class Adapter:
    """One version of a LoRA adapter. A request keeps it alive through a replacement or an unload."""

    version: int  # never used twice in a process, so the prefix cache can key on it
    weights: Any  # in the form that the backend computes with


@dataclass(frozen=True, slots=True)
class Request:
    """A tokenized, validated request that fits the context, with every default filled in."""

    envelope: Envelope
    prompt_ids: Sequence[int]
    sampling: Sampling
    output: Output
    seed: int
    room: int  # new tokens that the context can hold; at least 1
    rules: TokenRules = TokenRules()
    adapter: Adapter | None = None
    overridden: Sequence[str] = ()
    truncated_tokens: int = 0
    fingerprint: str = ""  # of the weights that answer it
    images: PromptImages | None = None
    prompt_only: bool = False
    # Only for a job that generates nothing.
    type_ids: Sequence[int] = ()  # the segment of each prompt token, if the tokenizer gives them
    encoder_ids: Sequence[int] = ()  # an encoder-decoder model's input; `prompt_ids` then go to its decoder

    @property
    def token_limit(self) -> int:
        return min(self.sampling.max_new_tokens or self.room, self.room)
