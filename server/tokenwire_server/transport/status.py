"""Errors to gRPC statuses with google.rpc details."""

from datetime import timedelta
from typing import Any

import grpc
from google.protobuf.message import Message
from google.rpc import code_pb2, error_details_pb2, status_pb2
from grpc_status import rpc_status

from tokenwire_server.errors import (
    DeadlineError,
    ForbiddenError,
    InternalError,
    InvalidRequestError,
    NoRoomError,
    NotFoundError,
    OverloadedError,
    RequestError,
    UnauthenticatedError,
    UnavailableError,
    UnreadError,
)

_CODES: dict[type[RequestError], int] = {
    InvalidRequestError: code_pb2.INVALID_ARGUMENT,
    NotFoundError: code_pb2.NOT_FOUND,
    UnauthenticatedError: code_pb2.UNAUTHENTICATED,
    ForbiddenError: code_pb2.PERMISSION_DENIED,
    NoRoomError: code_pb2.FAILED_PRECONDITION,
    OverloadedError: code_pb2.RESOURCE_EXHAUSTED,
    UnavailableError: code_pb2.UNAVAILABLE,
    DeadlineError: code_pb2.DEADLINE_EXCEEDED,
    UnreadError: code_pb2.ABORTED,
    InternalError: code_pb2.INTERNAL,
}

Context = grpc.aio.ServicerContext[Any, Any]


def status_name(error: RequestError) -> str:
    return str(code_pb2.Code.Name(_CODES[type(error)]))


async def abort(context: Context, error: RequestError) -> None:
    details: list[Message] = []
    match error:
        case InvalidRequestError():
            violation = {"field": error.field, "description": error.problem}
            details.append(error_details_pb2.BadRequest(field_violations=[violation]))
        case OverloadedError():
            details.append(error_details_pb2.RetryInfo(retry_delay=timedelta(seconds=error.retry_seconds)))
        case InternalError():
            details.append(error_details_pb2.RequestInfo(request_id=error.request_id))
    status = status_pb2.Status(code=_CODES[type(error)], message=str(error))
    for detail in details:
        status.details.add().Pack(detail)
    await context.abort_with_status(rpc_status.to_status(status))
