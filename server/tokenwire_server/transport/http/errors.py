"""Maps an error to an HTTP status, headers, and a body in the format of each API."""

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
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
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


def _message_of(error: RequestError) -> str:
    """Clients such as LiteLLM know a full context by these words, and not by a code."""
    return f"{error} (the prompt is too long)" if isinstance(error, ContextLengthError) else str(error)


def for_openai(error: RequestError) -> Json:
    status = status_of(error)
    param = error.field if isinstance(error, InvalidRequestError) else None
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else _OPENAI_CODES.get(status)
    return openai_body(status, _message_of(error), param, code)


def for_anthropic(error: RequestError) -> Json:
    kind = _ANTHROPIC_TYPES.get(status_of(error), "invalid_request_error")
    described: Json = {"type": kind, "message": _message_of(error)}
    if isinstance(error, InvalidRequestError) and error.field == "thread":
        # On this code, the SDK's tool runner goes on without a thread.
        described["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": described}


def for_hugging_face(error: RequestError) -> Json:
    return {"error": str(error), "error_type": _HUGGING_FACE_TYPES.get(status_of(error), "validation")}
