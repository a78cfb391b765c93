"""The errors of a failed call, and of a failed start."""


class TokenwireError(Exception):
    """A call failed.

    `code` is the name of the gRPC status, such as "NOT_FOUND". `request_id` finds the request in the
    server's log, and is None unless the server sent it.
    """

    def __init__(self, code: str, message: str, request_id: str | None = None) -> None:
        # Pickle rebuilds an exception from these, so that it can leave a worker process.
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.request_id = request_id

    def __str__(self) -> str:
        if self.request_id and self.request_id not in self.message:
            return f"{self.code}: {self.message} (request {self.request_id})"
        return f"{self.code}: {self.message}"


class InvalidRequestError(TokenwireError):
    """The request has a bad value or is too large, so sending it again cannot help.

    `field` is the path of the field at fault, if the server named one.
    """

    def __init__(
        self, code: str, message: str, request_id: str | None = None, field: str | None = None
    ) -> None:
        super().__init__(code, message, request_id)
        self.field = field


class OverloadedError(TokenwireError):
    """The server's queue is full. Try again after `retry_delay` seconds."""

    def __init__(
        self, code: str, message: str, request_id: str | None = None, retry_delay: float = 0.0
    ) -> None:
        super().__init__(code, message, request_id)
        self.retry_delay = retry_delay


class NotFoundError(TokenwireError):
    """The server has no adapter, or no health service, of that name."""


class UnauthenticatedError(TokenwireError):
    """The API key or the admin key is missing or wrong."""


class PermissionDeniedError(TokenwireError):
    """An adapter call had an API key, or a source outside the server's `--adapter-root`."""


class UnavailableError(TokenwireError):
    """The server cannot be reached, or is loading or draining."""


class DeadlineExceededError(TokenwireError):
    """The timeout passed before the call ended."""


class InternalError(TokenwireError):
    """An internal server error. The server's log has the cause, under `request_id`."""


class StartupError(RuntimeError):
    """`serve` could not start the server. The message is the server's own."""
