"""The HTTP port, served by uvicorn."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette

from tokenwire_server.api.errors import ListenError
from tokenwire_server.transport.tls import Certificates

_STOP_GRACE_SECONDS = 1
_LAST_RESORT_SECONDS = 5
# Longer than proxies keep an idle connection, or they would send a request into one that is closing.
_IDLE_SECONDS = 620


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers: the app owns them, and keeps this port open through the drain."""
        yield


class HttpServer:
    def __init__(self, application: Starlette, listen: str, certificates: Certificates | None) -> None:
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
        # Accepted sockets inherit it. Without it, a token would wait for the last one to be acknowledged.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address = f"{host}:{self._socket.getsockname()[1]}"
        settings = uvicorn.Config(
            application,
            http="h11",  # the one that is tested, whatever else is installed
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
        settings.ssl = certificates.http_context() if certificates else None
        self._server = _Uvicorn(settings)

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._server.serve([self._socket]))

    async def stop(self) -> None:
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=_STOP_GRACE_SECONDS)
        # Calls that are left end as if their callers had gone. uvicorn would log a traceback for each.
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await self._serving
