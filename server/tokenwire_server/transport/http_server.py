"""The HTTP port: metrics, and readiness for proxies that cannot probe gRPC."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from tokenwire_server.errors import ListenError
from tokenwire_server.service import Service
from tokenwire_server.transport.tls import Certificates

_STOP_GRACE_SECONDS = 1


def _application(service: Service) -> Starlette:
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"content-type": content_type})

    async def health(_: Request) -> Response:
        return PlainTextResponse("SERVING\n") if service.ready else PlainTextResponse("NOT_SERVING\n", 503)

    return Starlette(routes=[Route("/metrics", metrics), Route("/health", health)])


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the app, which keeps this port open through the drain."""
        yield


class HttpServer:
    def __init__(self, service: Service, listen: str, certificates: Certificates | None) -> None:
        host, _, port = listen.rpartition(":")
        is_ipv6 = host.startswith("[")
        try:
            self._socket = socket.create_server(
                (host.strip("[]"), int(port)),
                family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
                dualstack_ipv6=is_ipv6 and socket.has_dualstack_ipv6(),
            )
        except OSError:
            raise ListenError(listen) from None
        self.address = f"{host}:{self._socket.getsockname()[1]}"
        settings = uvicorn.Config(
            _application(service),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_STOP_GRACE_SECONDS,
        )
        settings.load()
        settings.ssl = certificates.http_context() if certificates else None
        self._server = _Uvicorn(settings)

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._server.serve([self._socket]))

    async def stop(self) -> None:
        self._server.should_exit = True
        await self._serving
