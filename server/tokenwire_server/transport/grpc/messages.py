"""Converts between protobuf messages and the types of the `api` package."""

import math
import time
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

from google.protobuf.message import Message as ProtoMessage

from tokenwire.v1 import inference_pb2 as pb
from tokenwire_server.api import limits
from tokenwire_server.api import request as core
from tokenwire_server.api.conversation import Chat, Message, Role, Tool, ToolCall, ToolMode
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.image_inputs import Image
from tokenwire_server.api.reply import VERSION, Chunk, ModelInfo, Summary, Tokenized, TokenLogprob
from tokenwire_server.serving.served_models import ModelCard, ServedModels
from tokenwire_server.transport.grpc.grpc_call import GrpcCall

Response = TypeVar("Response", pb.GenerateResponse, pb.GenerateStreamResponse)

_IDS_AT_ONCE = 2**14
_CONSTANT_LIMITS = {
    name.lower(): value
    for name, value in vars(limits).items()
    if name.lower() in pb.Limits.DESCRIPTOR.fields_by_name
}
_ROLES: dict[int, Role] = {
    pb.ROLE_SYSTEM: "system",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
    pb.ROLE_TOOL: "tool",
}
_TOOL_MODES = {
    pb.TOOL_MODE_UNSPECIFIED: ToolMode.AUTO,
    pb.TOOL_MODE_AUTO: ToolMode.AUTO,
    pb.TOOL_MODE_NONE: ToolMode.NONE,
    pb.TOOL_MODE_REQUIRED: ToolMode.REQUIRED,
}
_TRUNCATIONS = {
    pb.TRUNCATION_UNSPECIFIED: None,
    pb.TRUNCATION_REFUSE: core.Truncation.REFUSE,
    pb.TRUNCATION_KEEP_START: core.Truncation.KEEP_START,
    pb.TRUNCATION_KEEP_END: core.Truncation.KEEP_END,
}


def read_input(message: pb.GenerateRequest | pb.ScoreRequest | pb.TokenizeRequest) -> core.Input:
    match message.WhichOneof("input"):
        case "prompt":
            return message.prompt
        case "token_ids":
            return read_token_ids(message.token_ids)
        case "chat":
            return read_chat(message.chat)
    raise InvalidRequestError("input", "set one of prompt, chat and token_ids")


def read_token_ids(message: pb.TokenIds) -> core.TokenIds:
    """Copy the ids in slices, so that other threads get the GIL while millions are read."""
    ids = array("i")
    for start in range(0, len(message.ids), _IDS_AT_ONCE):
        ids.fromlist(message.ids[start : start + _IDS_AT_ONCE])
    return core.TokenIds(ids)


def read_chat(chat: pb.Chat) -> Chat:
    # Check the counts before the messages are copied. `Chat.checked` comes too late for that.
    limits.check_size("chat.messages", len(chat.messages), limits.MAX_MESSAGES, "messages")
    limits.check_size("chat.tools", len(chat.tools), limits.MAX_TOOLS, "tools")
    calls = sum(len(message.tool_calls) for message in chat.messages)
    limits.check_size("chat.messages", calls, limits.MAX_MESSAGES, "tool calls")
    choice = chat.tool_choice
    if choice.mode not in _TOOL_MODES:
        raise InvalidRequestError("chat.tool_choice.mode", f"{choice.mode} is not a known value")
    return Chat(
        [read_message(f"chat.messages[{index}]", entry) for index, entry in enumerate(chat.messages)],
        [Tool(**_same_fields(pb.Tool, tool)) for tool in chat.tools],
        choice.name if choice.HasField("name") else _TOOL_MODES[choice.mode],
        chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        chat.thinking if chat.HasField("thinking") else None,
        chat.reasoning_effort,
        chat.template_kwargs_json,
        chat.continue_final_message if chat.HasField("continue_final_message") else None,
    )


def read_message(field: str, message: pb.Message) -> Message:
    if message.role not in _ROLES:
        raise InvalidRequestError(
            f"{field}.role", f"must be system, user, assistant or tool, got {message.role}"
        )
    calls = [ToolCall(**_same_fields(pb.ToolCall, call)) for call in message.tool_calls]
    role = _ROLES[message.role]
    read = Message(role, message.content, calls, message.tool_call_id, "", message.reasoning, message.name)
    if not message.parts:
        return read
    if message.content:
        raise InvalidRequestError(f"{field}.parts", "cannot go with content")
    return read.with_parts([_read_part(f"{field}.parts[{n}]", part) for n, part in enumerate(message.parts)])


def _read_part(field: str, part: pb.Part) -> str | Image:
    if part.WhichOneof("kind") is None:
        raise InvalidRequestError(field, "set one of text and image")
    return Image(part.image, f"{field}.image") if part.HasField("image") else part.text


def _read_constraint(message: pb.GenerateRequest) -> core.Constraint | None:
    kind: Any = message.WhichOneof("constraint")
    if kind is None:
        return None
    return core.Constraint(kind, [*message.choices.values] if kind == "choices" else [getattr(message, kind)])


def read_truncation(value: pb.Truncation) -> core.Truncation | None:
    if value not in _TRUNCATIONS:
        raise InvalidRequestError("truncation", f"{value} is not a known value")
    return _TRUNCATIONS[value]


def read_envelope(
    call: GrpcCall, message: pb.GenerateRequest | pb.ScoreRequest | pb.ClassifyRequest | pb.EmbedRequest
) -> core.Envelope:
    seconds_left = call.context.time_remaining()
    deadline = math.inf if seconds_left is None else time.monotonic() + seconds_left
    return call.record.envelope(message.adapter, message.cache_salt, deadline)


def read_request(call: GrpcCall, message: pb.GenerateRequest) -> core.RawRequest:
    source, options, constraint = read_input(message), _read_options(message), _read_constraint(message)
    limit = message.max_prompt_tokens if message.HasField("max_prompt_tokens") else None
    envelope = read_envelope(call, message)
    return core.RawRequest(envelope, source, options, constraint, limit, prompt_only=message.prompt_only)


def read_tokenize(message: pb.TokenizeRequest) -> tuple[core.Input, str, bool, bool]:
    """The input, the adapter, and whether special tokens are added and spans returned."""
    adds = message.add_special_tokens or not message.HasField("add_special_tokens")
    return read_input(message), message.adapter, adds, message.return_spans


def _read_options(message: pb.GenerateRequest) -> core.Options:
    """Options checks the sizes of protobuf's containers, and only then are they copied into Python's own."""
    truncation = read_truncation(message.truncation)
    options = core.Options(_set_fields(message.sampling), _set_fields(message.output), truncation)
    copies = {
        name: dict(value) if isinstance(value, Mapping) else [*value]
        for name, value in options.sampling.items()
        if isinstance(value, Mapping | Sequence)
    }
    return replace(options, sampling={**options.sampling, **copies}) if copies else options


def _set_fields(message: ProtoMessage) -> dict[str, Any]:
    return {descriptor.name: value for descriptor, value in message.ListFields()}


def write_chunk(kind: type[Response], chunk: Chunk, with_prompt: bool) -> Response:
    message = kind(text=chunk.text, reasoning=chunk.reasoning, token_ids=chunk.token_ids)
    if with_prompt:
        message.prompt_token_ids.extend(chunk.prompt_ids)
    if chunk.logprobs:
        message.logprobs.extend(_write_logprobs(chunk.logprobs))
    if chunk.prompt_logprobs:
        message.prompt_logprobs.extend(_write_logprobs(chunk.prompt_logprobs))
    if chunk.tool_calls:
        message.tool_calls.extend(pb.ToolCall(**asdict(call)) for call in chunk.tool_calls)
    if chunk.call_deltas and isinstance(message, pb.GenerateStreamResponse):
        for delta in chunk.call_deltas:
            message.tool_call_deltas.add(**delta._asdict() | {"state": f"TOOL_CALL_STATE_{delta.state.name}"})
    if chunk.summary is not None:
        message.summary.CopyFrom(_write_summary(chunk.summary))
    return message


def _write_logprobs(entries: Iterable[TokenLogprob]) -> list[pb.TokenLogprob]:
    return [
        pb.TokenLogprob(
            token_id=entry.token_id,
            logprob=entry.logprob,
            token_bytes=entry.token_bytes,
            top_logprobs=[
                pb.TopLogprob(token_id=top.token_id, logprob=top.logprob, token_bytes=top.token_bytes)
                for top in entry.top
            ],
        )
        for entry in entries
    ]


def _write_summary(summary: Summary) -> pb.Summary:
    values = asdict(summary)
    values["finish_reason"] = f"FINISH_REASON_{summary.finish_reason.name}"
    return pb.Summary(**values)


def write_tokenized(tokenized: Tokenized) -> pb.TokenizeResponse:
    return pb.TokenizeResponse(**_same_fields(pb.TokenizeResponse, tokenized))


def _same_fields(kind: type[ProtoMessage], source: object) -> dict[str, Any]:
    return {name: getattr(source, name) for name in kind.DESCRIPTOR.fields_by_name}


def write_info(info: ModelInfo, models: ServedModels[ModelCard]) -> pb.GetModelInfoResponse:
    execution = info.execution
    adapter_fingerprints = {name: card.fingerprint for name, card in models.named.items()}
    response = pb.GetModelInfoResponse(
        model=info.model,
        model_type=info.model_type,
        encoder_decoder=info.encoder_decoder,
        context_tokens=execution.context_tokens,
        vocab_size=info.vocab_size,
        eos_token_ids=info.eos_token_ids,
        special_tokens={name: text for name, text in models.served.named_tokens.items() if text},
        has_chat_template=info.has_chat_template,
        supports_thinking=info.supports_thinking,
        supports_tools=info.supports_tools,
        backend=execution.backend,
        runner=execution.runner,
        backend_reason=execution.reason,
        device=execution.device,
        dtype=execution.dtype,
        instruction_set=execution.instruction_set,
        default_sampling=pb.SamplingParams(**_same_fields(pb.SamplingParams, info.default_sampling)),
        limits=pb.Limits(
            max_running=execution.max_running,
            max_queued=info.max_queued,
            max_prompt_bytes=info.max_prompt_bytes,
            max_prompt_token_ids=info.max_prompt_token_ids,
            max_prompt_logprobs=execution.max_prompt_logprobs,
            **_CONSTANT_LIMITS,
        ),
        server_version=VERSION,
        base_model=info.base_model,
        quantization=info.quantization,
        adapters=sorted(adapter_fingerprints),
        fingerprint=info.fingerprint,
        adapter_fingerprints=adapter_fingerprints,
        default_output=pb.OutputOptions(**_same_fields(pb.OutputOptions, info.default_output)),
        default_truncation=f"TRUNCATION_{info.default_truncation.name}",
        fixed=info.fixed,
        task=f"TASK_{info.task.upper()}",
        base_fingerprint=models.base.fingerprint if models.base else "",
    )
    if pooling := info.pooling:
        for name in ("default_sampling", "default_output", "eos_token_ids"):
            response.ClearField(name)
        response.labels.extend(pooling.labels)
        response.classifies_tokens = pooling.classifies_tokens
        response.embedding_dimensions = 0 if pooling.labels else pooling.width
        response.embedding_prompts.update(pooling.prompts)
    return response
