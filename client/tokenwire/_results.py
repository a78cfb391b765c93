"""The result types of the client's calls. Fields have the same names and meanings as in the protos."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Literal

from tokenwire._options import TaskName, TruncationName


class FinishReason(StrEnum):
    """Why a reply ended. A reason that only a newer server knows is UNKNOWN."""

    EOS = "eos"
    STOP = "stop"
    MAX_TOKENS = "max_tokens"
    CONTEXT_FULL = "context_full"
    TOOL_CALL = "tool_call"
    UNKNOWN = "unknown"


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Token counts of one request."""

    prompt_tokens: int
    completion_tokens: int
    cached_prompt_tokens: int
    truncated_prompt_tokens: int
    reasoning_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Server-side timings in seconds, each counted from the request's arrival."""

    queue_seconds: float
    first_token_seconds: float
    total_seconds: float


@dataclass(frozen=True, kw_only=True)
class Summary:
    """A reply's finish reason, token usage and timings."""

    finish_reason: FinishReason
    matched_stop: str
    usage: Usage
    seed: int
    request_id: str
    timings: Timings
    overridden: tuple[str, ...]
    fingerprint: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class TopLogprob:
    """One of the likeliest tokens at a position."""

    token_id: int
    logprob: float
    token_bytes: bytes


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenLogprob:
    """A token's log probability. `logprob` is None for a prompt's first token."""

    token_id: int
    logprob: float | None
    token_bytes: bytes
    top_logprobs: tuple[TopLogprob, ...]


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A tool call that the model made."""

    id: str
    name: str
    arguments_json: str

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(json.loads(self.arguments_json))


@dataclass(frozen=True, kw_only=True)
class ToolCallDelta:
    """More of a call that the model is writing. Only the first has a `name`.

    An "abandoned" call turned out malformed or was cut short, and is in the chunk's text.
    """

    id: str
    name: str
    arguments_json: str
    state: Literal["open", "complete", "abandoned"]


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A whole reply."""

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    prompt_logprobs: tuple[TokenLogprob, ...]
    summary: Summary
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    prompt_token_ids: tuple[int, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next entry of `messages`."""
        calls = {"tool_calls": [asdict(call) for call in self.tool_calls]} if self.tool_calls else {}
        reasoning = {"reasoning": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.text, **reasoning, **calls}


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """A part of a streamed reply. Only the last one has a summary."""

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    prompt_logprobs: tuple[TokenLogprob, ...]
    summary: Summary | None
    prompt_token_ids: tuple[int, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    tool_call_deltas: tuple[ToolCallDelta, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Tokenization:
    """A prompt as the model would get it: token ids, rendered text and each token's bytes."""

    token_ids: tuple[int, ...]
    rendered_prompt: str
    token_bytes: tuple[bytes, ...]
    token_starts: tuple[int, ...] = ()
    token_ends: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The server's default sampling parameters; None where it has no default."""

    max_new_tokens: int | None
    min_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    ignore_eos: bool | None
    logit_bias: Mapping[int, float]
    stop: tuple[str, ...]
    stop_token_ids: tuple[int, ...]
    max_reasoning_tokens: int | None = None
    typical_p: float | None = None
    no_repeat_ngram_size: int | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | None = None


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """The server's default output options; None where it has no default."""

    top_logprobs: int | None
    prompt_logprobs: bool | None
    echo_prompt: bool | None
    skip_special_tokens: bool | None
    separate_reasoning: bool | None = None
    processed_logprobs: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The server's limits on request size and concurrency."""

    max_running: int
    max_queued: int
    max_prompt_bytes: int
    max_prompt_token_ids: int
    max_messages: int
    max_stops: int
    max_stop_bytes: int
    max_stop_token_ids: int
    max_logit_biases: int
    max_top_logprobs: int
    max_prompt_logprobs: int
    max_label_bytes: int
    max_typed_control_tokens: int
    max_constraint_bytes: int
    max_choices: int
    max_tools: int
    max_nesting: int
    max_request_bytes: int
    max_request_fields: int
    max_buffer_bytes: int
    max_connections: int
    max_header_seconds: int
    max_body_seconds: int
    max_integer_digits: int
    max_connection_calls: int
    max_inputs: int
    max_input_tokens: int


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The model, how it is run, and the server's defaults and limits.

    `default_truncation` is None if the server names none, or one that only a newer client knows.
    So is a `task` that only a newer client knows.
    """

    model: str
    base_model: str
    adapters: tuple[str, ...]
    model_type: str
    encoder_decoder: bool
    context_tokens: int
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    has_chat_template: bool
    backend: str
    runner: str
    backend_reason: str
    device: str
    dtype: str
    quantization: str
    instruction_set: str
    default_sampling: SamplingParams
    default_output: OutputOptions
    default_truncation: TruncationName | None
    fixed: tuple[str, ...]
    limits: Limits
    server_version: str
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    supports_thinking: bool = False
    supports_tools: bool = False
    fingerprint: str = ""
    adapter_fingerprints: Mapping[str, str] = field(default_factory=dict)
    task: TaskName | None
    base_fingerprint: str = ""
    labels: tuple[str, ...] = ()
    embedding_dimensions: int = 0
    embedding_prompts: Mapping[str, str] = field(default_factory=dict)
    classifies_tokens: bool = False


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """An adapter that requests can choose."""

    name: str
    source: str
    version: int
    rank: int
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class AdapterList:
    """The adapters in order of name, and the limits on them."""

    adapters: tuple[Adapter, ...]
    max_adapters: int
    max_adapter_bytes: int


@dataclass(frozen=True, kw_only=True)
class ReloadedModel:
    """The model that a reload has put in service. `changed` is what differs beside its weights."""

    model: str
    fingerprint: str
    changed: tuple[str, ...]
    adapters: tuple[str, ...]
