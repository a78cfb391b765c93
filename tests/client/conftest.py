import asyncio
import os
import socket
import subprocess
import sys
from subprocess import DEVNULL, PIPE

import pytest

import tokenwire
from tests.client.support.fake_server import FakeServer


@pytest.fixture
def server():
    fake = FakeServer()
    yield fake
    fake.stop()


@pytest.fixture
def keyless_server():
    fake = FakeServer(adapter_service=False)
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

    def call_sync(method, *args, address=server.address, client_timeout=None, admin_key=None, **keywords):
        with tokenwire.Client(address, timeout=client_timeout, admin_key=admin_key) as client:
            result = getattr(client, method)(*args, **keywords)
            return list(result) if method == "stream" else result

    def call_async(method, *args, address=server.address, client_timeout=None, admin_key=None, **keywords):
        async def run():
            async with tokenwire.AsyncClient(address, timeout=client_timeout, admin_key=admin_key) as client:
                result = getattr(client, method)(*args, **keywords)
                return [chunk async for chunk in result] if method == "stream" else await result

        return asyncio.run(run())

    return call_sync if request.param == "sync" else call_async


@pytest.fixture
def start(server):
    processes = []

    def start_process(*args, env=None, stdin=DEVNULL, stdout=PIPE, stderr=PIPE):
        environment = os.environ | {"TOKENWIRE_ADDRESS": server.address} | (env or {})
        # Users' output is buffered, which hides missing flushes and changes how a closed pipe shows.
        environment.pop("PYTHONUNBUFFERED", None)
        command = [sys.executable, "-m", "tokenwire", *args]
        processes.append(
            subprocess.Popen(command, env=environment, stdin=stdin, stdout=stdout, stderr=stderr)
        )
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def cli(start):
    """Runs the command on pipes, and returns its exit status, stdout and stderr."""

    def run(*args, piped=b"", env=None):
        process = start(*args, env=env, stdin=PIPE)
        stdout, stderr = process.communicate(piped)
        return process.returncode, stdout.decode(), stderr.decode()

    return run
