"""A stand-in for stderr whose writers never wait, so that a log nobody reads cannot stop the server."""

import io
import os
import select
import threading
from typing import TextIO

from prometheus_client import Counter

DROPPED_LINES = Counter(
    "tokenwire_dropped_log_lines", "Log lines dropped because stderr was not being read.", registry=None
)
_BACKLOG_BYTES = 2**20
_CLOSE_SECONDS = 1.0


class LogStream(io.TextIOBase):
    """Queues text for a thread that writes it. What does not fit in the queue is dropped and counted."""

    encoding = "utf-8"

    def __init__(self, target: TextIO) -> None:
        self._descriptor = target.fileno()
        self._changed = threading.Condition()
        self._backlog = bytearray()
        self._dropped = 0  # lines dropped since the log last reported any
        self._closing = False
        self._writer = threading.Thread(target=self._write_backlog, name="log", daemon=True)
        self._writer.start()

    def fileno(self) -> int:
        return self._descriptor

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, text: str) -> int:
        with self._changed:
            if len(self._backlog) < _BACKLOG_BYTES:
                self._backlog += text.encode(errors="backslashreplace")
                self._changed.notify()
            else:
                self._dropped += text.count("\n")
                DROPPED_LINES.inc(text.count("\n"))
        return len(text)

    def close(self) -> None:
        """Give the backlog a moment to be written."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._writer.join(_CLOSE_SECONDS)

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._closing)
                data, self._backlog = self._backlog, bytearray()
                dropped, self._dropped = self._dropped, 0
            if not data:
                return
            if dropped:
                data += f"{dropped} log lines were dropped here, as stderr was not being read\n".encode()
            self._write_all(data)

    def _write_all(self, data: bytearray) -> None:
        while data:
            try:
                del data[: os.write(self._descriptor, data)]
            except BlockingIOError:  # the parent process made stderr non-blocking
                select.select([], [self._descriptor], [])
            except OSError:  # a closed pipe, or a full disk
                DROPPED_LINES.inc(data.count(b"\n"))
                return
