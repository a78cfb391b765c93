"""A real process that may open 1,024 files, and whose stderr is a pipe that nobody reads."""

import re
import resource
import socket
import subprocess
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import psutil
import pytest

import tokenwire
from tests.http.clients import call
from tests.support.metrics import scrape
from tests.support.processes import BIN
from tests.support.server import PATIENCE

KEY = {"authorization": "Bearer secret"}
# Its own script, for a backlog that a few hundred lines fill.
SERVE = """
import resource
from tokenwire_server.__main__ import main
from tokenwire_server.serving.telemetry import log_stream

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
log_stream._BACKLOG_BYTES = 2**13
main()
"""


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "api"
    keys.write_text("secret\n")
    flags = ["--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0", "--api-key-file", keys]
    command = [BIN / "python", "-c", SERVE, "--model", checkpoints["llama"], *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = read_until(process, "ready after")
            address, http_address = re.search(r"listening on (\S+),", log), re.search(r"HTTP on (\S+)", log)
            yield SimpleNamespace(process=process, address=address[1], http_address=http_address[1])
        finally:
            process.kill()


def read_until(process, words):
    log = ""
    for line in process.stderr:
        log += line
        if words in line:
            return log
    pytest.fail(log)


def test_requests_without_a_key_are_not_read(server):
    chat = b"\x0a\x00" * 8_000_000
    request = b"\x1a\x80\xc8\xd0\x07" + chat  # field 3, of that length
    before = psutil.Process(server.process.pid).memory_info().rss
    with grpc.insecure_channel(server.address) as channel:
        generate = channel.unary_unary("/tokenwire.v1.InferenceService/Generate")
        for _ in range(5):
            assert generate.future(request).code() == grpc.StatusCode.UNAUTHENTICATED
        assert psutil.Process(server.process.pid).memory_info().rss - before < len(request)
        assert "fields, which is the limit" in generate.future(request, metadata=tuple(KEY.items())).details()


def test_grpc_takes_in_little_of_the_requests_that_wait_their_turn(server):
    ended = threading.Event()
    request, key = bytes(2**22), tuple(KEY.items())
    with grpc.insecure_channel(server.address) as channel, ExitStack() as stack:
        stack.callback(ended.set)
        method = "/tokenwire.v1.InferenceService/Generate"
        for _ in range(3):  # gRPC would widen its windows for these
            channel.unary_unary(method).future(request, metadata=key).code()
        never = iter(lambda: ended.wait(PATIENCE), True)
        calls = [channel.stream_unary(method).future(never, metadata=key) for _ in range(40)]
        before = psutil.Process(server.process.pid).memory_info().rss
        calls += [channel.unary_unary(method).future(request, metadata=key) for _ in range(30)]
        with pytest.raises(grpc.FutureTimeoutError):
            calls[-1].result(0.5)
        assert psutil.Process(server.process.pid).memory_info().rss - before < 2 * len(request)


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2048, reason="needs 2,048 open files")
def test_silent_sockets_take_no_port_down(server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    host, _, port = server.http_address.rpartition(":")
    with ExitStack() as stack:
        for _ in range(1100):
            stack.enter_context(socket.create_connection((host, port), PATIENCE))
        assert call(server, "/v1/models", headers=KEY).status == 200
        with tokenwire.Client(server.address, api_key="secret", timeout=PATIENCE) as client:
            assert (client.health("liveness"), client.info().limits.max_connections) == (True, 448)
        assert psutil.Process(server.process.pid).num_fds() < 512


def test_an_unread_log_drops_lines_and_stops_neither_calls_nor_the_exit(server):
    def fill_the_log():
        with tokenwire.Client(server.address, api_key="secret", timeout=PATIENCE) as client:
            for _ in range(250):
                client.generate("a", max_new_tokens=1, request_id="x" * 256)
        return scrape(server.http_address)["tokenwire_dropped_log_lines_total"]

    dropped, reported = fill_the_log(), 0
    while reported < dropped:  # each write that had to wait gets a notice of its own
        count, words = read_until(server.process, "were dropped").splitlines()[-1].split(" ", 1)
        assert words == "log lines were dropped here, as stderr was not being read"
        reported += int(count)
    assert reported == dropped > 0
    assert fill_the_log() > dropped
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0
