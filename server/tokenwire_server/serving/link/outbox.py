"""Sends events from any thread of the engine process, and its log, to the front end."""

import io
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenwire_server.serving.link.messages import NO_CALL, Logged, framed

_STDERR = 2


class _Held(threading.local):
    events: list[tuple[int, object]] | None = None


class Outbox:
    """A write blocks only while the front end lags by a whole socket buffer, which bounds the backlog."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._writing = threading.RLock()  # a finalizer may log while its thread holds this
        self._held = _Held()

    def put(self, number: int, event: object) -> None:
        if (held := self._held.events) is None:
            self._send([(number, event)])
        else:
            held.append((number, event))

    @contextmanager
    def one_message(self) -> Iterator[None]:
        """Send all that this thread puts meanwhile in one write."""
        events: list[tuple[int, object]] = []
        self._held.events = events
        try:
            yield
        finally:
            self._held.events = None
            if events:
                self._send(events)

    def _send(self, events: list[tuple[int, object]]) -> None:
        data = framed((time.monotonic(), events))
        with self._writing, suppress(OSError):  # the command reader handles a closed link
            self._connection.sendall(data)


class ForwardedLog(io.TextIOBase):
    """A stand-in for stderr. The front end writes the text, so that there is one log with one backlog."""

    encoding = "utf-8"

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    def fileno(self) -> int:
        return _STDERR

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return os.isatty(_STDERR)

    def write(self, text: str) -> int:
        self._outbox.put(NO_CALL, Logged(text))
        return len(text)
