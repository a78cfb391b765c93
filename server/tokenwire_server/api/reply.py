"""Replies, chunks and model information, independent of the transport."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from importlib.metadata import version
from typing import NamedTuple, Self

from tokenwire_server.api.conversation import ToolCall
from tokenwire_server.api.pooling import Pooling, Task
from tokenwire_server.api.request import Output, Sampling, Truncation

VERSION = version("tokenwire")
_MOST_PARTS = 256


class FinishReason(Enum):
    EOS = auto()
    STOP = auto()
    MAX_TOKENS = auto()
    CONTEXT_FULL = auto()
    TOOL_CALL = auto()

    @property
    def is_a_limit(self) -> bool:
        return self in (FinishReason.MAX_TOKENS, FinishReason.CONTEXT_FULL)


class CallState(Enum):
    OPEN = auto()
    COMPLETE = auto()
    ABANDONED = auto()  # it turned out malformed or was cut short, and is in the reply's text


class CallDelta(NamedTuple):
    """More of a call. Every call has deltas, and a call's last comes before the next one's first."""

    id: str
    name: str  # in a call's first delta alone
    arguments_json: str  # joined, it is the call's. It is not whole JSON unless the call is complete
    state: CallState = CallState.OPEN


class TokenLogprob(NamedTuple):
    token_id: int
    logprob: float | None
    token_bytes: bytes
    top: tuple["TokenLogprob", ...] = ()
    text_offset: int = 0  # characters of the scored tokens before this one; unset in `top`

    @property
    def text(self) -> str:
        return self.token_bytes.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_prompt_tokens: int
    truncated_prompt_tokens: int
    reasoning_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Timings:
    queue_seconds: float
    first_token_seconds: float
    total_seconds: float


@dataclass(frozen=True, slots=True)
class Summary:
    finish_reason: FinishReason
    matched_stop: str
    usage: Usage
    seed: int
    request_id: str
    timings: Timings
    overridden: list[str]
    fingerprint: str = ""


@dataclass(slots=True)
class Chunk:
    """A part of a reply. Only the last one has a summary."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    summary: Summary | None = None
    reasoning: str = ""
    prompt_ids: Sequence[int] = ()  # in the first chunk that the service yields
    fingerprint: str = ""  # likewise, since the summary comes too late for a stream
    # In order, a delta without a name comes before the reasoning and the text, and the others come after.
    call_deltas: list[CallDelta] = field(default_factory=list)

    def add_delta(self, delta: CallDelta) -> None:
        """A chunk has one delta for each call: OpenAI's client garbles two in the same event."""
        if not delta.name and self.call_deltas:
            start = self.call_deltas.pop()
            delta = delta._replace(
                name=start.name, arguments_json=start.arguments_json + delta.arguments_json
            )
        self.call_deltas.append(delta)

    @classmethod
    def gather(cls, parts: list[Self], chunk: Self) -> None:
        """Add a chunk to a reply's parts. Join them periodically, as a chunk costs more than its token."""
        parts.append(chunk)
        if len(parts) > _MOST_PARTS:
            parts[:] = [cls.join(parts)]

    @classmethod
    def join(cls, chunks: Iterable[Self]) -> Self:
        whole = cls()
        texts, thoughts = [], []
        for chunk in chunks:
            texts.append(chunk.text)
            thoughts.append(chunk.reasoning)
            whole.token_ids += chunk.token_ids
            whole.logprobs += chunk.logprobs
            whole.prompt_logprobs += chunk.prompt_logprobs
            whole.tool_calls += chunk.tool_calls
            for delta in chunk.call_deltas:
                whole.add_delta(delta)
            whole.prompt_ids = whole.prompt_ids or chunk.prompt_ids
            whole.fingerprint = whole.fingerprint or chunk.fingerprint
            whole.summary = chunk.summary
        whole.text, whole.reasoning = "".join(texts), "".join(thoughts)
        return whole


@dataclass(frozen=True, slots=True)
class Tokenized:
    token_ids: list[int]
    rendered_prompt: str
    token_bytes: list[bytes]
    token_starts: Sequence[int] = ()
    token_ends: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Execution:
    """The backend, device and dtype that run the model, and the limits that follow from them."""

    backend: str
    reason: str
    device: str
    dtype: str
    context_tokens: int
    max_running: int
    max_prompt_logprobs: int
    runner: str = ""
    instruction_set: str = ""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    model: str
    model_type: str
    encoder_decoder: bool
    vocab_size: int
    eos_token_ids: list[int]
    has_chat_template: bool
    supports_thinking: bool
    supports_tools: bool
    execution: Execution
    base_model: str
    fingerprint: str
    quantization: str
    default_sampling: Sampling
    default_output: Output
    default_truncation: Truncation
    fixed: list[str]
    max_queued: int
    max_prompt_bytes: int
    max_prompt_token_ids: int
    pooling: Pooling | None = None

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    @property
    def precision(self) -> str:
        """The quantization and the dtype for display, such as "nf4 and bfloat16"."""
        return " and ".join(filter(None, [self.quantization, self.execution.dtype]))


@dataclass(frozen=True, slots=True)
class AdapterInfo:
    name: str
    source: str
    version: int
    rank: int
    size_bytes: int
