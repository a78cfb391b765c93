"""Turns gRPC's statuses into the client's errors."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from tokenwire._errors import (
    DeadlineExceededError,
    InternalError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    TokenwireError,
    UnauthenticatedError,
    UnavailableError,
)
from tokenwire._interrupts import unmasked_interrupts

_DETAILS_KEY = "grpc-status-details-bin"
_ERRORS_BY_CODE = {
    "NOT_FOUND": NotFoundError,
    "UNAUTHENTICATED": UnauthenticatedError,
    "PERMISSION_DENIED": PermissionDeniedError,
    "UNAVAILABLE": UnavailableError,
    "DEADLINE_EXCEEDED": DeadlineExceededError,
    "INTERNAL": InternalError,
}


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        with unmasked_interrupts():
            yield
    except grpc.RpcError as failure:
        raise _to_error(failure) from None


@contextmanager
def translated_async_errors() -> Iterator[None]:
    try:
        with translated_errors():
            yield
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise
        # grpc.aio reports a closed call this way too, which would silently end a task that nobody cancelled.
        raise cancelled_error() from None


@contextmanager
def explained_missing_adapter_service() -> Iterator[None]:
    try:
        yield
    except TokenwireError as error:
        if error.code != "UNIMPLEMENTED":
            raise
        # gRPC itself gives this answer, and says only that it found no such method.
        message = "the server was started without --admin-key-file, so it has no adapter service"
        raise TokenwireError(error.code, message) from None


def cancelled_error() -> TokenwireError:
    return TokenwireError("CANCELLED", "the call was closed before it ended")


def _to_error(failure: grpc.RpcError) -> TokenwireError:
    code, message = failure.code().name, failure.details() or ""
    request_info = _detail(failure, error_details_pb2.RequestInfo())
    request_id = request_info.request_id if request_info else None

    if code == "RESOURCE_EXHAUSTED" and (retry := _detail(failure, error_details_pb2.RetryInfo())):
        return OverloadedError(code, message, request_id, retry.retry_delay.ToNanoseconds() / 1e9)
    # Without a RetryInfo, RESOURCE_EXHAUSTED is gRPC's own answer to an oversized message.
    if code in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"):
        bad_request = _detail(failure, error_details_pb2.BadRequest())
        violations = bad_request.field_violations if bad_request else ()
        return InvalidRequestError(code, message, request_id, violations[0].field if violations else None)
    return _ERRORS_BY_CODE.get(code, TokenwireError)(code, message, request_id)


def _detail(failure: grpc.RpcError, detail: Any) -> Any:
    """Fills in and returns `detail`, or returns None if the status carries none of its type."""
    # Not grpc_status.from_call: it raises when a proxy has reworded the message.
    metadata: Any = failure.trailing_metadata()
    for key, value in metadata or ():
        if key == _DETAILS_KEY:
            with suppress(DecodeError):
                if any(packed.Unpack(detail) for packed in status_pb2.Status.FromString(value).details):
                    return detail
    return None
