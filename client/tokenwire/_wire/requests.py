"""Builds request messages from a call's arguments."""

import copy
import difflib
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2

from tokenwire._options import CHAT_OPTIONS, CONSTRAINTS, GenerateOptions, TokenizeOptions
from tokenwire._wire.chats import as_message, set_chat_option
from tokenwire._wire.values import (
    as_bool,
    as_choice,
    as_double,
    as_int32,
    as_int64,
    as_list,
    as_schema,
    as_text,
    wrong_type,
)
from tokenwire.v1 import adapters_pb2
from tokenwire.v1 import inference_pb2 as pb

TRUNCATIONS = {
    "refuse": pb.TRUNCATION_REFUSE,
    "keep_start": pb.TRUNCATION_KEEP_START,
    "keep_end": pb.TRUNCATION_KEEP_END,
}
_MAX_REPLIES = 1024  # as over HTTP
_SCALAR_CHECKS: dict[int, Callable[[str, object], object]] = {
    FieldDescriptor.TYPE_BOOL: as_bool,
    FieldDescriptor.TYPE_INT32: as_int32,
    FieldDescriptor.TYPE_INT64: as_int64,
    FieldDescriptor.TYPE_DOUBLE: as_double,
    FieldDescriptor.TYPE_STRING: as_text,
}


def generate_request(
    prompt: object, messages: object, token_ids: object, options: Mapping[str, object]
) -> pb.GenerateRequest:
    if "n" in options:
        raise TypeError("a stream is one reply, so it takes no n; use generate, or open several streams")
    # Keywords first: a misspelt `messages` should be reported as such, not as a missing input.
    check_keywords(options, GenerateOptions.__annotations__)
    if len(constraints := [name for name in CONSTRAINTS if options.get(name) is not None]) > 1:
        raise TypeError(f"give at most one of {', '.join(CONSTRAINTS)}; got {' and '.join(constraints)}")
    request = pb.GenerateRequest(**input_field(prompt, messages, token_ids))
    for name, value in options.items():
        if value is not None:
            _set_option(request, name, value)
    return request


def repeated_requests(request: pb.GenerateRequest, n: object) -> list[pb.GenerateRequest]:
    """`n` copies of a request. Copy i has `seed + i`, as over HTTP, or the replies would all be the same."""
    count = as_int32("n", n)
    if not 1 <= count <= _MAX_REPLIES:
        raise ValueError(f"n must be from 1 to {_MAX_REPLIES}, not {count}")
    copies = [copy.deepcopy(request) for _ in range(count)]
    if request.sampling.HasField("seed"):
        for offset, each in enumerate(copies):
            each.sampling.seed = (request.sampling.seed + offset + 2**63) % 2**64 - 2**63  # wraps as an int64
    return copies


def tokenize_request(
    prompt: object, messages: object, token_ids: object, adapter: object, options: Mapping[str, object]
) -> pb.TokenizeRequest:
    check_keywords(options, ["adapter", "tools", *TokenizeOptions.__annotations__])
    name = None if adapter is None else as_text("adapter", adapter)
    request = pb.TokenizeRequest(**input_field(prompt, messages, token_ids), adapter=name)
    for option, value in options.items():
        if value is not None:
            (set_chat_option if option in CHAT_OPTIONS else set_scalar)(request, option, value)
    return request


def load_adapter_request(name: object, source: object, is_local: bool) -> adapters_pb2.LoadAdapterRequest:
    return adapters_pb2.LoadAdapterRequest(name=as_text("name", name), source=_source(source, is_local))


def reload_request(source: object, is_local: bool) -> adapters_pb2.ReloadModelRequest:
    return adapters_pb2.ReloadModelRequest(source=_source(source, is_local))


def _source(source: object, is_local: bool) -> str:
    """A local server gets a folder's absolute path, since it does not follow our working directory."""
    text = as_text("source", os.fspath(source) if isinstance(source, os.PathLike) else source)
    return str(Path(text).absolute()) if is_local and text and os.path.isdir(text) else text  # noqa: PTH112


def set_paused_request(paused: object) -> adapters_pb2.SetPausedRequest:
    return adapters_pb2.SetPausedRequest(paused=as_bool("paused", paused))


def unload_adapter_request(name: object) -> adapters_pb2.UnloadAdapterRequest:
    return adapters_pb2.UnloadAdapterRequest(name=as_text("name", name))


def health_request(service: object) -> health_pb2.HealthCheckRequest:
    return health_pb2.HealthCheckRequest(service=as_text("service", service))


def check_keywords(
    given: Collection[str],
    options: Collection[str],
    inputs: Collection[str] = ("prompt", "messages", "token_ids"),
) -> None:
    for name in given:
        if name not in options:
            known = [*inputs, "timeout", *options]
            if nearest := difflib.get_close_matches(name, known, n=1):
                raise TypeError(f"unknown keyword {name!r}; did you mean {nearest[0]!r}?")
            raise TypeError(f"unknown keyword {name!r}; the keywords are {', '.join(known)}")


def input_field(prompt: object, messages: object, token_ids: object) -> dict[str, Any]:
    inputs = {"prompt": prompt, "messages": messages, "token_ids": token_ids}
    present = [name for name, value in inputs.items() if value is not None]
    if len(present) != 1:
        raise TypeError(
            f"give exactly one of prompt, messages and token_ids; got {' and '.join(present) or 'none'}"
        )
    if messages is not None:
        return {"chat": pb.Chat(messages=as_list("messages", messages, as_message))}
    if token_ids is not None:
        return {"token_ids": pb.TokenIds(ids=as_list("token_ids", token_ids, as_int32))}
    if isinstance(prompt, list | tuple):
        raise TypeError("prompt must be a string; pass a list as messages= or token_ids=")
    return {"prompt": as_text("prompt", prompt)}


def _set_option(request: pb.GenerateRequest, name: str, value: object) -> None:
    match name:
        case "truncation":
            request.truncation = as_choice(name, value, TRUNCATIONS)
        case _ if name in CHAT_OPTIONS:
            set_chat_option(request, name, value)
        case "json_schema":
            request.json_schema = as_schema(name, value)
        case "choices":
            request.choices.CopyFrom(pb.Choices(values=as_list(name, value, as_text)))
        case "stop":
            request.sampling.stop.extend(as_list(name, [value] if isinstance(value, str) else value, as_text))
        case "stop_token_ids":
            request.sampling.stop_token_ids.extend(as_list(name, value, as_int32))
        case "logit_bias":
            request.sampling.logit_bias.update(_as_biases(name, value))
        case _:
            parts = (request.sampling, request.output, request)
            set_scalar(next(part for part in parts if name in part.DESCRIPTOR.fields_by_name), name, value)


def set_scalar(message: Message, name: str, value: object) -> None:
    setattr(message, name, _SCALAR_CHECKS[message.DESCRIPTOR.fields_by_name[name].type](name, value))


def _as_biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise wrong_type(name, "a mapping of token ids to numbers", value)
    return {
        as_int32(f"a key of {name}", token_id): as_double(f"{name}[{token_id}]", bias)
        for token_id, bias in value.items()
    }
