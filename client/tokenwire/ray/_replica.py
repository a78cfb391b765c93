"""A Ray Serve replica: a private server, to which it relays calls as they are, with their callers' keys."""

from collections.abc import AsyncIterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import aiohttp
import grpc
from yarl import URL

from tokenwire.ray._placement import Source, end_with_server, serve_in_actor

Pairs = Sequence[tuple[str, Any]]
_HOP_HEADERS = {"connection", "content-length", "date", "expect", "host", "server", "transfer-encoding"}
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


class Failure(NamedTuple):
    """The last item of a gRPC call that has failed."""

    code: grpc.StatusCode
    details: str
    metadata: Pairs = ()


def _end_to_end(headers: Pairs) -> Pairs:
    return [(name, value) for name, value in headers if name.lower() not in _HOP_HEADERS]


class Replica:
    """Ray cancels a relay when its caller goes, and that closes the call to the server."""

    def __init__(self, model: Source, settings: Mapping[str, Any]) -> None:
        self._server = serve_in_actor(model, {**settings, "http_listen": "127.0.0.1:0"})

    # Both belong to the event loop of the calls.
    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(self._server.address, _CHANNEL_OPTIONS)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        return aiohttp.ClientSession(connector=connector, timeout=timeout)

    async def check_health(self) -> None:
        async with self._server.as_async() as client:
            await end_with_server(client)

    async def relay_grpc(
        self, method: str, request: bytes, metadata: Pairs
    ) -> AsyncIterator[bytes | Failure]:
        """On the wire, a unary reply is a stream of one."""
        send: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = self._channel.unary_stream(method)
        call = send(request, metadata=tuple(metadata))
        try:
            async for message in call:
                yield message
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                await self.check_health()
            yield Failure(error.code(), error.details() or "", [*(error.trailing_metadata() or ())])
        finally:
            call.cancel()

    async def relay_http(self, verb: str, target: str, headers: Pairs, body: bytes) -> AsyncIterator[Any]:
        """The status with the headers, and then the body in pieces."""
        url = URL(f"http://{self._server.http_address}/{target.lstrip('/')}", encoded=True)
        options = {"headers": _end_to_end(headers), "data": body or None, "allow_redirects": False}
        try:
            async with self._session.request(verb, url, **options) as response:
                yield response.status, dict(_end_to_end([*response.headers.items()]))
                async for piece in response.content.iter_any():
                    yield piece
        except aiohttp.ClientError:
            await self.check_health()
            raise
