"""Maps an error to an HTTP status, headers, and a body in the format of either API."""

import math

from tokenwire_server.api.errors import (
    ContextLengthError,
    InvalidRequestError,
    OverloadedError,
    RequestError,
    TooLargeError,
    UnauthenticatedError,
    UnavailableError,
)
from tokenwire_server.transport.http.body.base import Json

_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ABORTED": 408,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
}
_OPENAI_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_OPENAI_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
_HUGGING_FACE_TYPES = {429: "overloaded", 500: "generation", 503: "overloaded"}


def status_of(error: RequestError) -> int:
    return 413 if isinstance(error, TooLargeError) else _STATUSES.get(error.status, 500)


def headers_of(error: RequestError) -> dict[str, str]:
    match error:
        case OverloadedError():
            return {"retry-after": str(math.ceil(error.retry_seconds))}
        case UnauthenticatedError():
            return {"www-authenticate": "Bearer"}
        case UnavailableError():
            return {"connection": "close"}  # so that a retry can reach another replica
    return {}


def openai_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = _OPENAI_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def for_openai(error: RequestError) -> Json:
    status = status_of(error)
    param = error.field if isinstance(error, InvalidRequestError) else None
    if isinstance(error, ContextLengthError):  # LiteLLM looks for these words, and not at the code
        return openai_body(status, f"{error} (the prompt is too long)", param, "context_length_exceeded")
    return openai_body(status, str(error), param, _OPENAI_CODES.get(status))


def for_hugging_face(error: RequestError) -> Json:
    return {"error": str(error), "error_type": _HUGGING_FACE_TYPES.get(status_of(error), "validation")}
