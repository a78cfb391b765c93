"""Exit statuses, and the line that explains a failed call."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tokenwire import OverloadedError, TokenwireError, UnavailableError

FAILED = 1
BAD_USAGE = 2
# As a shell reports SIGINT and SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141

# A server that is loading is UNAVAILABLE too; only gRPC's wording shows that nothing answered.
_NO_CONNECTION = re.compile("failed to connect|errors resolving|DNS resolution failed", re.IGNORECASE)


class WriteError(OSError):
    """Output did not reach its place. The message names that place and the cause."""


@contextmanager
def writing(place: object) -> Iterator[None]:
    try:
        yield
    except (BrokenPipeError, WriteError):
        raise
    except OSError as error:
        raise WriteError(f"cannot write {place}: {error.strerror}") from None


def describe(error: TokenwireError, address: str) -> str:
    if isinstance(error, UnavailableError):
        if _NO_CONNECTION.search(error.message):
            # gRPC ends a failed TLS handshake's message with the status of its socket.
            cause = error.message.removesuffix(": OK").rpartition(": ")[2]
            return (
                f"cannot connect to {address} ({cause}); "
                "start a server with `tokenwire-server --model MODEL`, or set --address and any --tls flags"
            )
        return f"{address} is unavailable: {error.message}"
    if isinstance(error, OverloadedError):
        return f"{error}; try again in {error.retry_delay:g} s"
    return str(error)
