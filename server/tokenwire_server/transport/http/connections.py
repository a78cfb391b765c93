"""The HTTP port's connections: a bound on their number, and on the wait for a request's headers.

uvicorn has neither. It would accept until the process has no file left, and it does not see a
connection until its TLS handshake is over.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from starlette.types import ASGIApp, Receive, Scope, Send

from tokenwire_server.api import limits
from tokenwire_server.api.errors import OverloadedError
from tokenwire_server.serving.memory.quotas import Quotas

log = logging.getLogger(__name__)

_ACCEPT_PAUSE_SECONDS = 1.0
# Makes the protocol that speaks HTTP. Its argument becomes each request's `scope["state"]`.
Speaker = Callable[[dict[str, object]], asyncio.Protocol]


class Connections:
    """Accepts connections. At the limit, a new one replaces the one that has gone longest without a call."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.open: set[Connection] = set()
        self.spare: dict[Connection, None] = {}  # those without an authenticated call, oldest first
        self.quotas = Quotas(limit)  # of busy connections; never used up, so one is always spare

    async def accept(self, listener: socket.socket, speaker: Speaker, tls: ssl.SSLContext | None) -> None:
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionError:
                continue
            except OSError as error:
                log.error("cannot accept an HTTP connection: %s", error)
                await asyncio.sleep(_ACCEPT_PAUSE_SECONDS)
                continue
            if len(self.open) >= self._limit:
                next(iter(self.spare)).close()
            Connection(self, accepted, speaker, tls)
            await asyncio.sleep(0)  # let closed sockets be released as fast as new ones come


class Connection(asyncio.Protocol):
    """One connection from its accept on. It passes its events to the protocol that speaks HTTP."""

    def __init__(
        self, port: Connections, accepted: socket.socket, speaker: Speaker, tls: ssl.SSLContext | None
    ) -> None:
        self._port = port
        self._http = speaker({"connection": self})
        self._transport: asyncio.Transport | None = None
        self._requests = 0
        self._writable = asyncio.Event()
        self._writable.set()
        self._timer: asyncio.TimerHandle | None = None
        port.open.add(self)
        port.spare[self] = None
        self._expect_headers()
        self._opening = asyncio.create_task(self._open(accepted, tls))

    def close(self) -> None:
        self._forget()
        if self._transport:
            self._transport.abort()
        else:
            self._opening.cancel()

    async def flushed(self) -> bool:
        """Wait until the kernel has all that was written. False if the connection ends first."""
        await self._writable.wait()
        return self in self._port.open and not (self._transport and self._transport.is_closing())

    @contextmanager
    def answering(self) -> Iterator[None]:
        """The span of one request, from its headers to the end of its response."""
        self._stop_timer()
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    @contextmanager
    def kept_for(self, principal: str) -> Iterator[None]:
        """The span of an authenticated call, in which no new connection replaces this one."""
        port = self._port
        if not port.quotas.take(principal, 1):
            raise OverloadedError("this caller's open calls hold its share of the server's connections")
        port.spare.pop(self, None)
        try:
            yield
        finally:
            port.quotas.give_back(principal, 1)
            if self in port.open:
                port.spare[self] = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        transport.set_write_buffer_limits(high=1, low=0)  # `flushed` then waits for every byte
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if not (self._requests or self._timer):
            self._expect_headers()
        self._http.data_received(data)

    def pause_writing(self) -> None:
        self._writable.clear()
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._writable.set()
        self._http.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._forget()
        if self._transport:
            self._http.connection_lost(error)

    async def _open(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        with suppress(OSError):  # a failed handshake
            await asyncio.get_running_loop().connect_accepted_socket(lambda: self, accepted, ssl=tls)
        if not self._transport:
            self._forget()

    def _expect_headers(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(limits.MAX_HEADER_SECONDS, self.close)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _forget(self) -> None:
        self._stop_timer()
        self._writable.set()
        self._port.open.discard(self)
        self._port.spare.pop(self, None)


def connection_of(scope: Scope) -> Connection:
    connection: Connection = scope["state"]["connection"]
    return connection


def noting_requests(application: ASGIApp) -> ASGIApp:
    """Wrap the application, so that each connection knows when a request's headers have come."""

    async def noted(scope: Scope, receive: Receive, send: Send) -> None:
        with connection_of(scope).answering():
            await application(scope, receive, send)

    return noted
