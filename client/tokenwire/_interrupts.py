"""Keeps Ctrl-C a KeyboardInterrupt, wherever it lands."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def unmasked_interrupts() -> Iterator[None]:
    """Wrap this around a blocking wait, as grpc's and a future's are.

    If a signal's handler raises just as `Condition.wait` lets go of its lock, the lock is released a second
    time on the way out, and that error takes the place of the handler's.
    """
    try:
        yield
    except RuntimeError as error:
        if error.args == ("cannot release un-acquired lock",) and error.__context__:
            raise error.__context__ from None
        raise
