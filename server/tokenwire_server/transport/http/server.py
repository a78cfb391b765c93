"""The HTTP port, served by uvicorn."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.h11_impl import H11Protocol

from tokenwire_server.api.errors import ListenError
from tokenwire_server.transport.http.connections import Connections, noting_requests
from tokenwire_server.transport.tls import Certificates

STOP_GRACE_SECONDS = 1
_LAST_RESORT_SECONDS = 5
# The keep-alive timeout outlasts proxies' own, so that none sends a request into a closing connection.
_IDLE_SECONDS = 620
_BACKLOG = 2048
UNSENT_BYTES = 64 * 2**10


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers: the app owns them, and keeps this port open through the drain."""
        yield


class HttpServer:
    def __init__(
        self, application: Starlette, listen: str, certificates: Certificates | None, max_connections: int
    ) -> None:
        host, _, port = listen.rpartition(":")
        if host == "[::]" and not socket.has_dualstack_ipv6():  # IPv6 is off; gRPC falls back the same way
            host = "0.0.0.0"
        is_ipv6 = host.startswith("[")
        try:
            self._socket = socket.create_server(
                (host.strip("[]"), int(port)),
                family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
                dualstack_ipv6=is_ipv6 and socket.has_dualstack_ipv6(),
            )
        except OSError:
            raise ListenError(listen) from None
        # Accepted sockets inherit TCP_NODELAY. Without it, each token would wait for the last one's ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Bound the kernel's unsent bytes, or megabytes of a reply would count as sent while still queued.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        self._socket.setblocking(False)
        self._socket.listen(_BACKLOG)
        self.address = f"{host}:{self._socket.getsockname()[1]}"
        settings = uvicorn.Config(
            noting_requests(application),
            http=H11Protocol,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_LAST_RESORT_SECONDS,
        )
        settings.load()
        self._tls = certificates.http_context() if certificates else None
        self._connections = Connections(max_connections)
        self._server = _Uvicorn(settings)

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._server.serve(sockets=[]))
        speaker = partial(H11Protocol, self._server.config, self._server.server_state)
        self._accepting = asyncio.create_task(self._connections.accept(self._socket, speaker, self._tls))

    async def stop(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._socket.close()
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=STOP_GRACE_SECONDS)
        # Close what is left as if the callers had gone. Left to uvicorn, each call would log a traceback.
        for connection in list(self._connections.open):
            connection.close()
        await self._serving
