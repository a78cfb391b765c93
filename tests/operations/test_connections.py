"""--max-connections, and the wait for a handshake and for headers."""

import resource
import socket
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import pytest
import trustme

from tests.http.clients import COMPLETIONS, call, send, serve
from tests.support.server import PATIENCE, wait_until
from tokenwire_server.api import limits
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.settings import Config
from tokenwire_server.transport.open_files import connection_limit


def connect(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, port), PATIENCE)


def ends(connection):
    """Whether the server closes it. It may say something first."""
    with suppress(ConnectionResetError):
        while connection.recv(4096):
            pass
    return True


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "api"
    keys.write_text("heavy\nlight\n")
    with serve(checkpoints["llama"], "--max-connections", 6, "--api-key-file", keys) as started:
        yield started


def test_a_key_keeps_half_of_the_connections_and_silent_ones_give_way(server):
    heavy = {"authorization": "Bearer heavy"}
    with ExitStack() as stack:
        half_sent = [send(server, COMPLETIONS, b"{", heavy | {"content-length": "2"}) for _ in range(3)]
        wait_until(lambda: len(server._app._calls._open) == 3)
        silent = [stack.enter_context(connect(server.http_address)) for _ in range(10)]
        assert all(map(ends, silent[:7]))
        refused = call(server, "/v1/models", headers=heavy)
        assert (refused.status, "its share of the server's connections" in refused.message) == (429, True)
        assert call(server, "/v1/models", headers={"authorization": "Bearer light"}).status == 200
        for connection in half_sent:
            stack.enter_context(closing(connection)).send(b"}")
            assert connection.getresponse().status == 400


def test_headers_must_arrive_in_time_on_a_new_connection_and_on_a_used_one(server, monkeypatch):
    with closing(HTTPConnection(server.http_address, timeout=PATIENCE)) as used:
        used.request("GET", "/health")
        assert used.getresponse().read() == b"SERVING\n"
        monkeypatch.setattr(limits, "MAX_HEADER_SECONDS", 0.05)
        with connect(server.http_address) as new:
            assert ends(new)
        used.sock.sendall(b"GET /health HTTP/1.1\r\n")
        assert ends(used.sock)


def test_more_connections_than_files_are_refused_at_start_up(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    with pytest.raises(StartupError, match="need 1128 open files, and the limit is 1024"):
        connection_limit(Config("model", max_connections=1000))


def test_the_grpc_port_closes_connections_over_the_limit(server):
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(server.address)) for _ in range(7)]
        first_bytes = []
        for connection in connections:
            with suppress(ConnectionResetError):
                first_bytes.append(connection.recv(1))
        assert sum(map(len, first_bytes)) == 6


def test_a_handshake_must_end_in_time_on_every_port(checkpoints, tmp_path, monkeypatch):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    monkeypatch.setattr(limits, "MAX_HEADER_SECONDS", 1)
    flags = ["--tls-cert", tmp_path / "pem", "--tls-key", tmp_path / "pem", "--health-listen", "127.0.0.1:0"]
    with serve(checkpoints["llama"], *flags) as server, ExitStack() as stack:
        addresses = (server.address, server.http_address, server.health_address)
        silent = [stack.enter_context(connect(address)) for address in addresses]
        assert all(map(ends, silent))
        assert not server._app._http._connections.open
