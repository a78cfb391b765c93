"""A call lasts until its reply has been sent: the drain waits for that, and the log says if it failed."""

import json
import socket
import threading
from concurrent.futures import wait
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, IncompleteRead

import grpc
import pytest

from tests.http.clients import COMPLETIONS, finish, serve
from tests.support.server import PATIENCE, SMALL_WINDOW, at_once, wait_until
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1 import inference_pb2_grpc
from tokenwire_server.serving import admission
from tokenwire_server.transport.grpc import server as grpc_server
from tokenwire_server.transport.http import server as http_server

TOKENS = 2**16


def unread(server, path, body):
    """A connection that takes in only a little of its reply until it is read."""
    connection = HTTPConnection(server.http_address)
    connection.sock = socket.socket()
    connection.sock.settimeout(PATIENCE)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
    connection.sock.connect((connection.host, connection.port))
    connection.request("POST", path, json.dumps(body))
    return connection


def large_reply(server):
    return unread(server, "/tokenize", {"prompt": "a" * (TOKENS - 1), "return_token_strs": True})


@contextmanager
def slow_link(address):
    """A relay for one connection to that address, and an event without which no reply moves."""
    flowing = threading.Event()
    flowing.set()
    host, _, port = address.rpartition(":")

    def pass_on(source, target, gate):
        with suppress(OSError):
            while (data := source.recv(2**10)) and gate():
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relay():
        with listener.accept()[0] as caller, socket.socket() as server:
            server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**12)
            server.connect((host, int(port)))
            at_once(
                lambda: pass_on(caller, server, lambda: True),
                lambda: pass_on(server, caller, lambda: flowing.wait(PATIENCE)),
            )

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", flowing


@pytest.fixture(autouse=True)
def _no_grace_after_the_drain(monkeypatch):
    monkeypatch.setattr(http_server, "STOP_GRACE_SECONDS", 0)
    monkeypatch.setattr(grpc_server, "STOP_GRACE_SECONDS", 0)


def test_a_drain_waits_for_a_slow_reader_and_not_for_one_that_left(checkpoints, logged):
    with serve(checkpoints["llama"]) as server, closing(large_reply(server)) as slow:
        with closing(large_reply(server)) as leaving:
            assert leaving.getresponse().status == 200
        assert [line["status"] for line in logged("POST /tokenize")] == ["CANCELLED"]
        response = slow.getresponse()
        server.begin_stop()
        assert not wait([server.ended], timeout=0.5).done
        assert json.load(response)["count"] == TOKENS
    assert logged("POST /tokenize", 2)[1]["status"] == "OK"


def test_a_drain_waits_for_a_grpc_reply_on_a_slow_link(checkpoints, logged):
    with (
        serve(checkpoints["llama"]) as server,
        slow_link(server.address) as (address, flowing),
        grpc.insecure_channel(address) as channel,
    ):
        stub = inference_pb2_grpc.InferenceServiceStub(channel)
        stub.GetModelInfo(pb.GetModelInfoRequest())
        flowing.clear()
        reply = stub.Tokenize.future(pb.TokenizeRequest(prompt="a" * 2**13))
        assert logged("Tokenize")[0]["status"] == "OK"  # the kernel has all of it
        server.begin_stop()
        assert not wait([server.ended], timeout=0.5).done
        flowing.set()
        assert len(reply.result().token_ids) == 2**13 + 1


def test_replies_that_outlast_the_drain_are_logged_as_cut(checkpoints, logged):
    with (
        serve(checkpoints["llama"], "--drain-seconds", 0) as server,
        closing(large_reply(server)) as slow,
        grpc.insecure_channel(server.address, SMALL_WINDOW) as channel,
    ):
        response = slow.getresponse()
        # As a stream, since a unary call reads its reply by itself.
        tokenize = channel.unary_stream("/tokenwire.v1.InferenceService/Tokenize")
        stalled = tokenize(pb.TokenizeRequest(prompt="a" * 2**15).SerializeToString())
        stalled.initial_metadata()
        server.begin_stop()
        server.ended.result(PATIENCE)
        with pytest.raises((IncompleteRead, ConnectionError)):
            response.read()
    assert [logged(method)[0]["status"] for method in ("POST /tokenize", "Tokenize")] == ["UNAVAILABLE"] * 2


@pytest.mark.usefixtures("small_buffers")
def test_a_stalled_http_reader_is_not_the_servers_fault(checkpoints, logged, monkeypatch):
    monkeypatch.setattr(admission, "LEAST_UNREAD", 1)
    body = {"prompt": [5] * 5, "max_tokens": 250, "ignore_eos": True, "logprobs": 20, "stream": True}
    with serve(checkpoints["llama"], "--max-running", 1, "--max-queued", 0) as server:
        places, stalled = server._app._service._admission, []
        for count in (1, 2):
            stalled.append(unread(server, COMPLETIONS, body))
            wait_until(lambda n=count: server.open_calls == n and not places.unfinished)
        server.client.generate("a", max_new_tokens=1)
        dropped, kept = (finish(connection).events[-1] for connection in stalled)
    assert "left unread" in dropped["error"]["message"]
    assert (dropped["error"]["type"], kept) == ("invalid_request_error", "[DONE]")
    assert logged(f"POST {COMPLETIONS}")[0]["status"] == "ABORTED"
