"""Turns response messages into the client's results."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any, TypeVar

from google.protobuf.message import Message
from grpc_health.v1 import health_pb2

from tokenwire._results import (
    Adapter,
    AdapterList,
    Chunk,
    FinishReason,
    Limits,
    ModelInfo,
    OutputOptions,
    ReloadedModel,
    Reply,
    SamplingParams,
    Summary,
    Timings,
    Tokenization,
    TokenLogprob,
    ToolCall,
    ToolCallDelta,
    TopLogprob,
    Usage,
)
from tokenwire._wire.requests import TRUNCATIONS
from tokenwire.v1 import adapters_pb2
from tokenwire.v1 import inference_pb2 as pb

_Result = TypeVar("_Result")

_FINISH_REASONS = {
    pb.FINISH_REASON_EOS: FinishReason.EOS,
    pb.FINISH_REASON_STOP: FinishReason.STOP,
    pb.FINISH_REASON_MAX_TOKENS: FinishReason.MAX_TOKENS,
    pb.FINISH_REASON_CONTEXT_FULL: FinishReason.CONTEXT_FULL,
    pb.FINISH_REASON_TOOL_CALL: FinishReason.TOOL_CALL,
}
_CALL_STATES = {pb.TOOL_CALL_STATE_COMPLETE: "complete", pb.TOOL_CALL_STATE_ABANDONED: "abandoned"}
_TASKS = {
    pb.TASK_GENERATE: "generate",
    pb.TASK_CLASSIFY: "classify",
    pb.TASK_EMBED: "embed",
}
_TRUNCATION_NAMES = {number: name for name, number in TRUNCATIONS.items()}


def to_reply(response: pb.GenerateResponse) -> Reply:
    return Reply(**_generated_fields(response), summary=_to_summary(response.summary))


def to_chunk(response: pb.GenerateStreamResponse) -> Chunk:
    summary = _to_summary(response.summary) if response.HasField("summary") else None
    deltas = tuple(
        to_dataclass(ToolCallDelta, delta, state=_CALL_STATES.get(delta.state, "open"))
        for delta in response.tool_call_deltas
    )
    return Chunk(**_generated_fields(response), summary=summary, tool_call_deltas=deltas)


def to_tokenization(response: pb.TokenizeResponse) -> Tokenization:
    return Tokenization(
        token_ids=tuple(response.token_ids),
        rendered_prompt=response.rendered_prompt,
        token_bytes=tuple(response.token_bytes),
        token_starts=tuple(response.token_starts),
        token_ends=tuple(response.token_ends),
    )


def to_model_info(response: pb.GetModelInfoResponse) -> ModelInfo:
    sampling = response.default_sampling
    return to_dataclass(
        ModelInfo,
        response,
        eos_token_ids=tuple(response.eos_token_ids),
        special_tokens=dict(sorted(response.special_tokens.items())),
        adapters=tuple(response.adapters),
        adapter_fingerprints=dict(sorted(response.adapter_fingerprints.items())),
        fixed=tuple(response.fixed),
        task=_TASKS.get(response.task),
        labels=tuple(response.labels),
        embedding_prompts=dict(sorted(response.embedding_prompts.items())),
        default_output=to_dataclass(OutputOptions, response.default_output),
        default_truncation=_TRUNCATION_NAMES.get(response.default_truncation),
        limits=to_dataclass(Limits, response.limits),
        default_sampling=to_dataclass(
            SamplingParams,
            sampling,
            logit_bias=dict(sorted(sampling.logit_bias.items())),
            stop=tuple(sampling.stop),
            stop_token_ids=tuple(sampling.stop_token_ids),
        ),
    )


def to_adapter(adapter: adapters_pb2.Adapter) -> Adapter:
    return to_dataclass(Adapter, adapter)


def to_adapter_list(response: adapters_pb2.ListAdaptersResponse) -> AdapterList:
    return to_dataclass(AdapterList, response, adapters=tuple(map(to_adapter, response.adapters)))


def to_reloaded_model(response: adapters_pb2.ReloadModelResponse) -> ReloadedModel:
    return to_dataclass(
        ReloadedModel, response, changed=tuple(response.changed), adapters=tuple(response.adapters)
    )


def is_serving(response: health_pb2.HealthCheckResponse) -> bool:
    return response.status == health_pb2.HealthCheckResponse.SERVING


def _generated_fields(response: pb.GenerateResponse | pb.GenerateStreamResponse) -> dict[str, Any]:
    return {
        "text": response.text,
        "reasoning": response.reasoning,
        "token_ids": tuple(response.token_ids),
        "prompt_token_ids": tuple(response.prompt_token_ids),
        "logprobs": _to_logprobs(response.logprobs),
        "prompt_logprobs": _to_logprobs(response.prompt_logprobs),
        "tool_calls": tuple(to_dataclass(ToolCall, call) for call in response.tool_calls),
    }


def _to_logprobs(entries: Iterable[pb.TokenLogprob]) -> tuple[TokenLogprob, ...]:
    # The fields are written out, because to_dataclass is too slow for a long prompt's 100,000 entries.
    return tuple(
        TokenLogprob(
            token_id=entry.token_id,
            logprob=entry.logprob if entry.HasField("logprob") else None,
            token_bytes=entry.token_bytes,
            top_logprobs=tuple(
                TopLogprob(token_id=top.token_id, logprob=top.logprob, token_bytes=top.token_bytes)
                for top in entry.top_logprobs
            ),
        )
        for entry in entries
    )


def _to_summary(summary: pb.Summary) -> Summary:
    return to_dataclass(
        Summary,
        summary,
        finish_reason=_FINISH_REASONS.get(summary.finish_reason, FinishReason.UNKNOWN),
        usage=to_dataclass(Usage, summary.usage),
        timings=to_dataclass(Timings, summary.timings),
        overridden=tuple(summary.overridden),
    )


def to_dataclass(result_type: type[_Result], message: Message, **converted: object) -> _Result:
    """Builds a dataclass from the message's scalars of the same names, and from the `converted` fields."""
    names = (field.name for field in fields(result_type) if field.name not in converted)  # type: ignore[arg-type]
    return result_type(**{name: _scalar(message, name) for name in names}, **converted)


def _scalar(message: Message, name: str) -> object:
    unset = message.DESCRIPTOR.fields_by_name[name].has_presence and not message.HasField(name)
    return None if unset else getattr(message, name)
