"""Protobuf messages to core types and back."""

import math
import time
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, TypeVar

from google.protobuf.message import Message as ProtoMessage

from tokenwire.v1 import inference_pb2 as pb
from tokenwire_server import request as core
from tokenwire_server.errors import InvalidRequestError
from tokenwire_server.observing.record import Record
from tokenwire_server.reply import Chunk, ModelInfo, Summary, Tokenized, TokenLogprob

Response = TypeVar("Response", pb.GenerateResponse, pb.GenerateStreamResponse)

_VERSION = version("tokenwire")
_ROLES: dict[int, core.Role] = {
    pb.ROLE_SYSTEM: "system",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
}
_TRUNCATIONS = {
    pb.TRUNCATION_UNSPECIFIED: None,
    pb.TRUNCATION_REFUSE: core.Truncation.REFUSE,
    pb.TRUNCATION_KEEP_START: core.Truncation.KEEP_START,
    pb.TRUNCATION_KEEP_END: core.Truncation.KEEP_END,
}


def refuse_unknown_fields(message: ProtoMessage) -> None:
    """A caller with newer stubs must not have a parameter ignored."""
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise InvalidRequestError("request", f"has a field that tokenwire {_VERSION} does not know")


def read_input(message: pb.GenerateRequest | pb.TokenizeRequest) -> core.Input:
    match message.WhichOneof("input"):
        case "prompt":
            return message.prompt
        case "token_ids":
            return core.TokenIds(message.token_ids.ids)
        case "chat":
            messages = message.chat.messages
            # Checked here too, because this copy is made on the event loop.
            core.check_size("chat.messages", len(messages), core.MAX_MESSAGES, "messages")
            return core.Chat([_read_message(index, entry) for index, entry in enumerate(messages)])
    raise InvalidRequestError("input", "set one of prompt, chat and token_ids")


def _read_message(index: int, message: pb.Message) -> core.Message:
    if message.role not in _ROLES:
        raise InvalidRequestError(
            f"chat.messages[{index}].role", f"must be system, user or assistant, got {message.role}"
        )
    return core.Message(_ROLES[message.role], message.content)


def read_request(message: pb.GenerateRequest, record: Record, seconds_left: float | None) -> core.RawRequest:
    refuse_unknown_fields(message)
    if message.truncation not in _TRUNCATIONS:
        raise InvalidRequestError("truncation", f"{message.truncation} is not a known value")
    return core.RawRequest(
        input=read_input(message),
        request_id=record.request_id,
        options=core.Options(
            _set_fields(message.sampling), _set_fields(message.output), _TRUNCATIONS[message.truncation]
        ),
        adapter=message.adapter,
        cache_salt=message.cache_salt,
        caller=record.caller,
        arrival=record.arrival,
        deadline=math.inf if seconds_left is None else time.monotonic() + seconds_left,
    )


def _set_fields(message: ProtoMessage) -> dict[str, Any]:
    return {descriptor.name: value for descriptor, value in message.ListFields()}


def write_chunk(kind: type[Response], chunk: Chunk) -> Response:
    message = kind(text=chunk.text, token_ids=chunk.token_ids)
    if chunk.logprobs:
        message.logprobs.extend(_write_logprobs(chunk.logprobs))
    if chunk.prompt_logprobs:
        message.prompt_logprobs.extend(_write_logprobs(chunk.prompt_logprobs))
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
    return pb.TokenizeResponse(
        token_ids=tokenized.token_ids,
        rendered_prompt=tokenized.rendered_prompt,
        token_bytes=tokenized.token_bytes,
    )


def _same_fields(kind: type[ProtoMessage], source: object) -> dict[str, Any]:
    return {name: getattr(source, name) for name in kind.DESCRIPTOR.fields_by_name}


def write_info(info: ModelInfo, adapters: list[str]) -> pb.GetModelInfoResponse:
    execution = info.execution
    return pb.GetModelInfoResponse(
        model=info.model,
        model_type=info.model_type,
        encoder_decoder=info.encoder_decoder,
        context_tokens=execution.context_tokens,
        vocab_size=info.vocab_size,
        eos_token_ids=info.eos_token_ids,
        has_chat_template=info.has_chat_template,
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
            max_messages=core.MAX_MESSAGES,
            max_stops=core.MAX_STOPS,
            max_stop_bytes=core.MAX_STOP_BYTES,
            max_stop_token_ids=core.MAX_STOP_TOKEN_IDS,
            max_logit_biases=core.MAX_LOGIT_BIASES,
            max_top_logprobs=core.MAX_TOP_LOGPROBS,
            max_prompt_logprobs=execution.max_prompt_logprobs,
            max_label_bytes=core.MAX_LABEL_BYTES,
            max_typed_control_tokens=core.MAX_TYPED_CONTROL_TOKENS,
        ),
        server_version=_VERSION,
        base_model=info.base_model,
        quantization=info.quantization,
        adapters=adapters,
        default_output=pb.OutputOptions(**_same_fields(pb.OutputOptions, info.default_output)),
        default_truncation=f"TRUNCATION_{info.default_truncation.name}",
        fixed=info.fixed,
    )
