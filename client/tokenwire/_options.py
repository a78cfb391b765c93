"""The keywords of the calls that run the model."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

TruncationName = Literal["refuse", "keep_start", "keep_end"]
ActivationName = Literal["softmax", "sigmoid", "none"]
AggregationName = Literal["none", "simple", "first", "average", "max"]
TaskName = Literal["generate", "classify", "embed"]
# What the commands call the base and the served model. A request asks for the latter with no adapter.
BASE, SERVED = "@base", "@model"
CONSTRAINTS = ("json_schema", "regex", "choices", "lark_grammar")
TOOL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls")


class PydanticModel(Protocol):
    def model_json_schema(self) -> dict[str, Any]: ...


# JSON text, a dict, or a pydantic model's class.
Schema = str | Mapping[str, Any] | PydanticModel


class TemplateOptions(TypedDict, total=False):
    """The keywords that change how a chat is rendered."""

    thinking: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None  # sent as template_kwargs_json
    continue_final_message: bool | None


CHAT_OPTIONS = (*TOOL_OPTIONS, *TemplateOptions.__annotations__)


class TokenizeOptions(TemplateOptions, total=False):
    """The keywords of `tokenize`."""

    add_special_tokens: bool | None
    return_spans: bool | None
    tool_choice: str | Mapping[str, Any] | None


class GenerateOptions(TemplateOptions, total=False):
    """The keywords of `generate` and `stream`, each named after its field in inference.proto.

    A keyword that is left out or None takes the server's default. 0 and False are values.
    """

    max_new_tokens: int | None
    min_new_tokens: int | None
    max_reasoning_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    ignore_eos: bool | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    no_repeat_ngram_size: int | None
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | None

    top_logprobs: int | None
    prompt_logprobs: bool | None
    echo_prompt: bool | None
    skip_special_tokens: bool | None
    separate_reasoning: bool | None
    processed_logprobs: bool | None

    truncation: TruncationName | None
    max_prompt_tokens: int | None
    prompt_only: bool | None
    return_prompt_token_ids: bool | None
    request_id: str | None
    cache_salt: str | None
    adapter: str | None

    json_schema: Schema | None
    regex: str | None
    choices: Sequence[str] | None
    lark_grammar: str | None

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


MAX_CONCURRENCY = 1024


class ManyOptions(GenerateOptions, total=False):
    """The keywords of `generate_many`."""

    concurrency: int | None  # calls kept open; by default as many as the server runs at once
    wait: float | None  # seconds to wait for a server that went away
    progress: bool | None  # whether to draw a bar; by default in a terminal or a notebook


class _CallOptions(TypedDict, total=False):
    request_id: str | None
    cache_salt: str | None
    adapter: str | None


class ScoreOptions(TemplateOptions, _CallOptions, total=False):
    """The keywords of `score`."""

    open_ended: bool | None
    tools: Sequence[Mapping[str, Any]] | None


class _PoolingOptions(_CallOptions, total=False):
    truncation: TruncationName | None
    max_text_tokens: int | None


class ClassifyOptions(_PoolingOptions, total=False):
    """The keywords of `classify`."""

    activation: ActivationName | None
    # Zero-shot classification.
    candidate_labels: Sequence[str] | None
    hypothesis_template: str | None
    multi_label: bool | None
    # Token classification.
    aggregation: AggregationName | None
    ignore_labels: Sequence[str] | None
    stride: int | None


class EmbedOptions(_PoolingOptions, total=False):
    """The keywords of `embed`."""

    prompt_name: str | None
    dimensions: int | None
    normalize: bool | None


# Raw text, a list of messages, token ids, or a mapping of `generate`'s keywords.
GenerateInput = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any]
# Text, an assistant's message, or token ids.
Candidate = str | Mapping[str, Any] | Sequence[int]
# Text, a pair of texts, a list of messages, a mapping of `messages` and their chat options, or token ids.
ClassifyInput = str | Sequence[str] | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Sequence[int]
EmbedInput = str | Sequence[int]


def uses_tools(options: Mapping[str, object]) -> bool:
    return any(options.get(name) is not None for name in TOOL_OPTIONS)


def chat_option(options: Mapping[str, object]) -> str | None:
    """The name of an option that is set and that only a chat has, if there is one."""
    return next((name for name in CHAT_OPTIONS if options.get(name) is not None), None)
