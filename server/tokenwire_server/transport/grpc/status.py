"""Ends a gRPC call with the status and the google.rpc details of its error."""

from datetime import timedelta
from typing import Any

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from tokenwire_server.api.errors import InternalError, InvalidRequestError, OverloadedError, RequestError
from tokenwire_server.api.limits import MAX_LABEL_BYTES, shortened

Context = grpc.aio.ServicerContext[Any, Any]

# Clients refuse a status over 8 KiB. It holds the message three times, and one of those may triple in size.
_MESSAGE_BYTES = 1024


def set_status(context: Context, error: RequestError) -> None:
    """Set the status that the call ends with. `abort` would keep the request in a reference cycle."""
    status = rpc_status.to_status(_status_of(error))
    context.set_code(status.code)
    context.set_details(status.details)
    context.set_trailing_metadata(status.trailing_metadata)


def _status_of(error: RequestError) -> status_pb2.Status:
    details: list[Message] = []
    match error:
        case InvalidRequestError():
            violation = {
                "field": shortened(error.field, MAX_LABEL_BYTES),
                "description": shortened(error.problem, _MESSAGE_BYTES),
            }
            details.append(error_details_pb2.BadRequest(field_violations=[violation]))
        case OverloadedError():
            details.append(error_details_pb2.RetryInfo(retry_delay=timedelta(seconds=error.retry_seconds)))
        case InternalError():
            details.append(error_details_pb2.RequestInfo(request_id=error.request_id))
    message = shortened(str(error), _MESSAGE_BYTES)
    status = status_pb2.Status(code=grpc.StatusCode[error.status].value[0], message=message)
    for detail in details:
        status.details.add().Pack(detail)
    return status
