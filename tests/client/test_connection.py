"""Addresses, timeouts and the life of a client."""

import asyncio
import math

import pytest

import tokenwire


@pytest.mark.parametrize("kind", [tokenwire.Client, tokenwire.AsyncClient])
def test_a_url_is_not_an_address(kind, server):
    with pytest.raises(ValueError, match="address must be HOST:PORT"):
        kind(f"http://{server.address}")


@pytest.mark.parametrize("method", ["generate", "stream"])
@pytest.mark.parametrize("timeouts", [{"client_timeout": 0.05}, {"client_timeout": 1000, "timeout": 0}])
def test_a_timeout_ends_the_call(call, server, method, timeouts):
    server.hang()
    with pytest.raises(tokenwire.DeadlineExceededError) as caught:
        call(method, "Hi", **timeouts)
    assert caught.value.code == "DEADLINE_EXCEEDED"


@pytest.mark.parametrize("timeout", [math.inf, 1e30])
def test_an_endless_timeout_lifts_the_clients(call, timeout):
    assert call("generate", "Hi", client_timeout=0, timeout=timeout).text == "Hello 🦙"


def test_a_closed_client_refuses_calls(client):
    client.close()
    with pytest.raises(ValueError, match="closed"):
        client.info()


def test_an_async_client_may_be_built_before_its_loop(server):
    client = tokenwire.AsyncClient(server.address)

    async def use_and_close():
        async with client:
            return await client.info()

    assert asyncio.run(use_and_close()).model == "tiny"
    with pytest.raises(ValueError, match="closed"):
        asyncio.run(client.info())


def test_an_async_client_refuses_a_second_loop(server):
    client = tokenwire.AsyncClient(server.address)
    with asyncio.Runner() as first:
        assert first.run(client.health()) is True
        with pytest.raises(RuntimeError, match="another event loop"):
            asyncio.run(client.health())
        first.run(client.close())
