"""Errors to gRPC statuses with google.rpc details."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

import grpc
from google.protobuf.message import Message
from google.rpc import code_pb2, error_details_pb2, status_pb2
from grpc_status import rpc_status

from tokenwire_server.errors import (
    InternalError,
    InvalidRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
)

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]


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
    code = code_pb2.INTERNAL
    match error:
        case InvalidRequestError():
            code = code_pb2.INVALID_ARGUMENT
            violation = {"field": error.field, "description": error.problem}
            details.append(error_details_pb2.BadRequest(field_violations=[violation]))
        case OverloadedError():
            code = code_pb2.RESOURCE_EXHAUSTED
            details.append(error_details_pb2.RetryInfo(retry_delay=timedelta(seconds=error.retry_seconds)))
        case UnavailableError():
            code = code_pb2.UNAVAILABLE
        case InternalError():
            details.append(error_details_pb2.RequestInfo(request_id=error.request_id))
    status = status_pb2.Status(code=code, message=str(error))
    for detail in details:
        status.details.add().Pack(detail)
    await context.abort_with_status(rpc_status.to_status(status))
