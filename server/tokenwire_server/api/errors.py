"""The errors whose text is written for a caller or an operator. Any other exception is a bug."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_CAUSE_CHARACTERS = 600


class _PortableError(Exception):
    """An error that can go from the engine process to the front end."""

    def __reduce__(self) -> tuple[object, ...]:
        """Unpickle without `__init__`, whose arguments differ from `args` in most subclasses."""
        return _rebuilt, (type(self), self.args), self.__dict__


def _rebuilt(kind: type[_PortableError], args: tuple[object, ...]) -> _PortableError:
    return kind.__new__(kind, *args)


class RequestError(_PortableError):
    """An error that ends one request. Its message is safe to send to the caller."""

    status: str  # the name of a gRPC status, which the log and the metrics use for HTTP too


class InvalidRequestError(RequestError):
    """A field of the request has a value that cannot be served."""

    status = "INVALID_ARGUMENT"

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class UnsupportedFieldError(InvalidRequestError):
    """A field that the API does not have. Its name is the caller's own text, and so stays out of the log."""


class ContextLengthError(InvalidRequestError):
    """A prompt that does not fit the context. OpenAI's callers match on a code for it."""


class NotFoundError(RequestError):
    """No adapter has that name."""

    status = "NOT_FOUND"


class UnauthenticatedError(RequestError):
    """The call has no key, or a wrong one."""

    status = "UNAUTHENTICATED"


class ForbiddenError(RequestError):
    """The caller's key or the server's settings do not permit the call."""

    status = "PERMISSION_DENIED"


class NoRoomError(RequestError):
    """The server is at --max-adapters, or has no memory for a reload. Unlike overload, retrying is no use."""

    status = "FAILED_PRECONDITION"


class WrongTaskError(RequestError):
    """The call does not fit what the model does."""

    status = "FAILED_PRECONDITION"


class OverloadedError(RequestError):
    """The queue is full, or the caller holds its share of the buffers or the connections."""

    status = "RESOURCE_EXHAUSTED"
    retry_seconds = 1.0


class TooLargeError(RequestError):
    """A request or its reply is too large for any retry to succeed."""

    status = "RESOURCE_EXHAUSTED"


class UnavailableError(RequestError):
    """The server is loading or draining, or its backend is dead or stuck."""

    status = "UNAVAILABLE"


class DeadlineError(RequestError):
    """The request's deadline passed."""

    status = "DEADLINE_EXCEEDED"

    def __init__(self) -> None:
        super().__init__("the deadline has passed")


class UnreadError(RequestError):
    """A finished reply was dropped to free memory, because its caller stopped reading."""

    status = "ABORTED"


class InternalError(RequestError):
    """A server-side failure. The caller gets the request id, and the details stay in the log."""

    status = "INTERNAL"

    def __init__(self, request_id: str, hint: str = "the server's log has the details") -> None:
        super().__init__(f"request {request_id!r} failed: {hint}")
        self.request_id = request_id


def forget_frames(error: BaseException | None) -> None:
    """Drop the tracebacks of an error and its causes, whose cycles would keep a request until the next GC."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__


class NonFiniteLogitsError(ArithmeticError):
    """The model gave NaN or infinite logits."""

    def __init__(self) -> None:
        super().__init__(
            "the model gave non-finite logits; its weights are damaged or it overflows in this dtype, "
            "so try --dtype float32 or --dtype bfloat16"
        )


class DeviceLostError(Exception):
    """A GPU or a rank has failed, and this process cannot use it again."""


class StartupError(_PortableError):
    """The server cannot start, or cannot go on. Its message is one line for the operator."""


class ListenError(StartupError):
    def __init__(self, address: str) -> None:
        super().__init__(f"cannot listen on {address}: it is in use, or not this machine's")


class NoMemoryError(StartupError):
    """A model's weights exceed the free memory."""


class LoadError(StartupError):
    """A checkpoint or an adapter cannot be loaded. It ends start-up, or the call that asked for the load."""


def tells_of_full_disk(message: object) -> bool:
    """Whether a message reports a full disk. Compilers and Rust libraries pass on only text, and no errno."""
    return any(os.strerror(number) in str(message) for number in (errno.ENOSPC, errno.EDQUOT))


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn any failure of `action` into a one-line LoadError. Damaged files raise many exception types."""
    try:
        yield
    except (StartupError, RequestError):
        raise
    except Exception as error:
        logging.getLogger(__name__).debug("%s", action, exc_info=True)
        cause = " ".join(str(error).split()).replace("`trust_remote_code=True`", "--trust-remote-code")
        raise LoadError(f"{action}: {cause[:_MAX_CAUSE_CHARACTERS] or type(error).__name__}") from error


class UnsupportedError(Exception):
    """A runner cannot serve this model on this machine. Start-up may fall back to a slower one."""


def cause_of(error: Exception) -> str:
    """Why a runner cannot serve a model, in one line. The traceback goes to the debug log."""
    logging.getLogger(__name__).debug("a runner failed", exc_info=error)
    is_worded = isinstance(error, UnsupportedError | StartupError | DeviceLostError)
    return str(error) if is_worded else f"it raised {error!r:.200}"
