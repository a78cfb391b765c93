"""Errors to gRPC statuses with google.rpc details."""

import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

import grpc
from google.protobuf.message import Message
from google.rpc import code_pb2, error_details_pb2, status_pb2
from grpc_status import rpc_status

from tokenwire_server.errors import (
    ForbiddenError,
    InternalError,
    InvalidRequestError,
    NoRoomError,
    NotFoundError,
    OverloadedError,
    RequestError,
    UnauthenticatedError,
    UnavailableError,
)

log = logging.getLogger(__name__)

_CODES: dict[type[RequestError], int] = {
    InvalidRequestError: code_pb2.INVALID_ARGUMENT,
    NotFoundError: code_pb2.NOT_FOUND,
    UnauthenticatedError: code_pb2.UNAUTHENTICATED,
    ForbiddenError: code_pb2.PERMISSION_DENIED,
    NoRoomError: code_pb2.FAILED_PRECONDITION,
    OverloadedError: code_pb2.RESOURCE_EXHAUSTED,
    UnavailableError: code_pb2.UNAVAILABLE,
    InternalError: code_pb2.INTERNAL,
}

Context = grpc.aio.ServicerContext[Any, Any]


def new_request_id() -> str:
    return uuid.uuid4().hex


@asynccontextmanager
async def reporting_errors(context: Context, request_id: str) -> AsyncIterator[None]:
    """gRPC would send the text of an uncaught exception to the caller, so none gets past this."""
    try:
        yield
    except RequestError as error:
        await _abort(context, error)
    except grpc.aio.BaseError:
        # A write fails when the caller has gone, and then there is nobody to tell.
        log.debug("request %r lost its caller", request_id)
    except Exception:
        log.exception("request %r failed", request_id)
        await _abort(context, InternalError(request_id))


async def _abort(context: Context, error: RequestError) -> None:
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
