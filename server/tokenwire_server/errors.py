"""The errors whose text is written for a caller or an operator. Any other exception is a bug."""


class RequestError(Exception):
    """Ends one request. Its message is safe to send to the caller."""


class InvalidRequestError(RequestError):
    """A field of the request has a value that cannot be served."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class OverloadedError(RequestError):
    """The queue is full."""

    def __init__(self, message: str, retry_seconds: float) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class UnavailableError(RequestError):
    """The server is loading or draining."""


class InternalError(RequestError):
    """Our fault. The caller gets an id to quote, and the details stay in the log."""

    def __init__(self, request_id: str, hint: str = "the server's log has the details") -> None:
        super().__init__(f"request {request_id!r} failed: {hint}")
        self.request_id = request_id


class NonFiniteLogitsError(ArithmeticError):
    """The model gave NaN or infinite logits."""

    def __init__(self) -> None:
        super().__init__(
            "the model gave non-finite logits; its weights are damaged or it overflows in this dtype, "
            "so try --dtype float32 or --dtype bfloat16"
        )


class StartupError(Exception):
    """The server cannot start. Its message is one line for the operator."""


class UnsupportedError(Exception):
    """A runner cannot serve this model on this machine, though a slower path may."""
