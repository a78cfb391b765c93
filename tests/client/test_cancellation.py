"""Every way of leaving a call must reach the server while the client is still open."""

import asyncio
import gc
import sys
import threading

import pytest

import tokenwire


@pytest.fixture(autouse=True)
def hanging_server_and_no_collector(server):
    server.hang()
    # A cancel that waits for the cycle collector comes too late.
    gc.disable()
    yield
    gc.enable()


def raises_cancelled():
    return pytest.raises(tokenwire.TokenwireError, match=r"^CANCELLED")


def test_leaving_a_with_block(client, server):
    with client.stream("Hi") as stream:
        assert next(stream).text == "Hello"
    assert server.saw_cancel()


def test_break(client, server):
    for chunk in client.stream("Hi"):
        assert chunk.text == "Hello"
        break
    assert server.saw_cancel()


def test_an_exception_in_the_loop_over_a_named_stream(client, server):
    stream = client.stream("Hi")
    with pytest.raises(ValueError, match="Hello"):  # noqa: PT012
        for chunk in stream:
            raise ValueError(chunk.text)
    assert server.saw_cancel()
    with raises_cancelled():
        list(stream)


def test_dropping_a_stream(client, server):
    assert next(client.stream("Hi")).text == "Hello"
    assert server.saw_cancel()


@pytest.mark.parametrize("closed", ["stream", "client"])
def test_closing_from_another_thread(client, server, closed):
    stream = client.stream("Hi")
    close = stream.close if closed == "stream" else client.close
    closer = threading.Thread(target=lambda: server.is_hanging() and close())
    closer.start()
    with raises_cancelled():
        list(stream)
    closer.join()
    assert server.saw_cancel()


@pytest.mark.parametrize(
    "call", [lambda client: list(client.stream("Hi")), lambda client: client.generate_many(["Hi"])]
)
def test_ctrl_c_just_as_a_wait_lets_go_of_its_lock(client, server, call):
    def interrupt(frame, event, function):
        if event == "c_return" and function.__name__ == "_release_save":
            assert server.is_hanging()
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            call(client)
    finally:
        sys.setprofile(None)
    assert server.saw_cancel()


@pytest.fixture
def cancels(server):
    """Runs a scenario on an async client and tells if the server saw a cancel."""

    async def run(scenario):
        async with tokenwire.AsyncClient(server.address) as client:
            # What the scenario returns stays alive, so that dropping it cannot be the cause.
            _kept = await scenario(client)
            return await asyncio.to_thread(server.saw_cancel)

    return lambda scenario: asyncio.run(run(scenario))


def test_async_leaving_a_with_block(cancels):
    async def scenario(client):
        async with client.stream("Hi") as stream:
            assert (await anext(stream)).text == "Hello"
        with raises_cancelled():
            await anext(stream)
        return stream

    assert cancels(scenario)


def test_async_break(cancels):
    async def scenario(client):
        async for chunk in client.stream("Hi"):
            assert chunk.text == "Hello"
            break

    assert cancels(scenario)


def test_async_exception_in_the_loop_over_a_named_stream(cancels):
    async def scenario(client):
        stream = client.stream("Hi")
        with pytest.raises(ValueError, match="Hello"):  # noqa: PT012
            async for chunk in stream:
                raise ValueError(chunk.text)
        return stream

    assert cancels(scenario)


def test_async_dropping_a_stream(cancels):
    async def scenario(client):
        assert (await anext(client.stream("Hi"))).text == "Hello"

    assert cancels(scenario)


def test_async_giving_up_on_one_chunk(cancels):
    async def scenario(client):
        stream = client.stream("Hi")
        assert [(await anext(stream)).text for _ in range(2)] == ["Hello", " 🦙"]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        with raises_cancelled():
            await anext(stream)
        return stream

    assert cancels(scenario)


async def wait_for_a_reply(client, waiting):
    waiting.set()
    await client.generate("Hi")


async def wait_for_a_chunk(client, waiting):
    async for chunk in client.stream("Hi"):
        if chunk.text == " 🦙":
            waiting.set()


async def wait_in_the_loop_body(client, waiting):
    stream = client.stream("Hi")
    async for _ in stream:
        waiting.set()
        await asyncio.Event().wait()


async def start_waiting(work, client, server):
    waiting = asyncio.Event()
    task = asyncio.create_task(work(client, waiting))
    await waiting.wait()
    assert await asyncio.to_thread(server.is_hanging)
    return task


@pytest.mark.parametrize("work", [wait_for_a_reply, wait_for_a_chunk, wait_in_the_loop_body])
def test_cancelling_the_task(cancels, server, work):
    async def scenario(client):
        task = await start_waiting(work, client, server)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        return task

    assert cancels(scenario)


@pytest.mark.parametrize("work", [wait_for_a_reply, wait_for_a_chunk])
def test_closing_the_client_fails_other_tasks_without_cancelling_them(cancels, server, work):
    async def scenario(client):
        task = await start_waiting(work, client, server)
        await client.close()
        with raises_cancelled():
            await task

    assert cancels(scenario)
