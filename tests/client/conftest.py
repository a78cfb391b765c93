import asyncio
import socket

import pytest

import tokenwire
from tests.client.fake_server import FakeServer


@pytest.fixture
def server():
    fake = FakeServer()
    yield fake
    fake.stop()


@pytest.fixture
def dead_address():
    """A port that refuses connections. It is held, so that nothing else can listen there."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture
def client(server):
    with tokenwire.Client(server.address) as opened:
        yield opened


@pytest.fixture(params=["sync", "async"])
def call(request, server):
    """Calls a method by name on either kind of client. A stream is read into a list."""

    def call_sync(method, *args, address=server.address, client_timeout=None, **keywords):
        with tokenwire.Client(address, timeout=client_timeout) as client:
            result = getattr(client, method)(*args, **keywords)
            return list(result) if method == "stream" else result

    def call_async(method, *args, address=server.address, client_timeout=None, **keywords):
        async def run():
            async with tokenwire.AsyncClient(address, timeout=client_timeout) as client:
                result = getattr(client, method)(*args, **keywords)
                return [chunk async for chunk in result] if method == "stream" else await result

        return asyncio.run(run())

    return call_sync if request.param == "sync" else call_async
