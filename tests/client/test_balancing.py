"""Calls over several replicas."""

import threading
from contextlib import closing

import pytest
from google.rpc.error_details_pb2 import RetryInfo
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckResponse

import tokenwire
from tests.client.support.fake_server import PATIENCE_SECONDS, FakeServer
from tests.client.support.relay import Relay
from tokenwire._endpoint import _KEEPALIVE


@pytest.fixture
def other():
    fake = FakeServer()
    yield fake
    fake.stop()


@pytest.fixture
def balanced(server, other):
    """A client that has reached both replicas."""
    with tokenwire.Client(f"{server.address}, {other.address}", timeout=PATIENCE_SECONDS) as client:
        while not (server.requests and other.requests):
            client.generate("Hi")
        server.requests.clear()
        other.requests.clear()
        yield client


@pytest.fixture
def fast_pings(monkeypatch):
    """Runs the client's keepalive faster, but within the released server's limit. Gives its interval."""
    for name, milliseconds in _KEEPALIVE.items():
        monkeypatch.setitem(_KEEPALIVE, name, milliseconds // (16 if name.endswith("time_ms") else 8))
    return _KEEPALIVE["grpc.keepalive_time_ms"] / 1000


def test_calls_take_turns(balanced, server, other):
    for _ in range(10):
        balanced.generate("Hi")
    assert (len(server.requests), len(other.requests)) == (5, 5)


@pytest.mark.parametrize("refusal", [(StatusCode.UNAVAILABLE,), (StatusCode.RESOURCE_EXHAUSTED, RetryInfo())])
def test_a_refused_call_goes_to_another_replica(balanced, server, refusal):
    server.chunks = []
    server.fail_with(refusal[0], "no", *refusal[1:])
    large = "x" * 90_000
    assert [balanced.generate(large).text for _ in range(2)] == ["Hello 🦙"] * 2
    assert ["".join(chunk.text for chunk in balanced.stream("Hi")) for _ in range(2)] == ["Hello 🦙"] * 2
    assert len(server.requests) >= 3


@pytest.mark.parametrize(("code", "chunks"), [(StatusCode.UNAVAILABLE, 1), (StatusCode.INTERNAL, 0)])
def test_neither_a_begun_reply_nor_a_fault_is_tried_again(balanced, server, other, code, chunks):
    for replica in (server, other):
        replica.chunks = replica.chunks[:chunks]
        replica.fail_with(code, "no")
    texts = []
    with pytest.raises(tokenwire.TokenwireError, match=code.name):
        texts.extend(chunk.text for chunk in balanced.stream("Hi"))
    assert (len(texts), len(server.requests) + len(other.requests)) == (chunks, 1)


def test_a_replica_that_is_unready_or_gone_gets_no_calls(call, server, other, dead_address):
    other.health.set("", HealthCheckResponse.NOT_SERVING)
    for method in ("generate", "stream", "tokenize"):
        call(method, "Hi", address=f"{dead_address},{other.address},{server.address}")
    assert (len(server.requests), other.requests) == (3, [])


def test_a_replica_that_goes_silent_gets_no_more_calls(server, other, fast_pings):
    with (
        closing(Relay(other.address)) as relay,
        tokenwire.Client(f"{server.address},{relay.address}", timeout=PATIENCE_SECONDS) as client,
    ):
        while not (server.requests and other.requests):
            client.generate("Hi")
        relay.is_silent = True
        assert [client.generate("Hi").text for _ in range(6)] == ["Hello 🦙"] * 6


def test_a_waiting_call_outlasts_pings_and_fails_once_they_go_unanswered(server, fast_pings, monkeypatch):
    for name in _KEEPALIVE:
        if not name.endswith("time_ms"):  # a ping that is merely late must not end the call
            monkeypatch.setitem(_KEEPALIVE, name, 4000)
    server.hang()
    with (
        closing(Relay(server.address)) as relay,
        tokenwire.Client(relay.address, timeout=PATIENCE_SECONDS) as client,
    ):
        # After four pings: gRPC would send only two, and a server hangs up at the third that comes too soon.
        threading.Timer(4.5 * fast_pings, setattr, (relay, "is_silent", True)).start()
        with pytest.raises(tokenwire.UnavailableError):
            list(client.stream("Hi"))
        assert relay.is_silent


def test_one_address_is_tried_once_unless_balancing_is_asked_for(server):
    server.fail_with(StatusCode.UNAVAILABLE, "no")
    attempts = []
    for balance in (None, True):
        with (
            tokenwire.Client(server.address, balance=balance) as client,
            pytest.raises(tokenwire.UnavailableError),
        ):
            client.tokenize("Hi")
        attempts.append(len(server.requests) - sum(attempts))
    assert attempts == [1, 5]


def test_an_adapter_call_is_not_left_to_chance(balanced):
    with pytest.raises(ValueError, match="just one of the replicas"):
        balanced.unload_adapter("shop")


@pytest.mark.parametrize(
    "address", ["a:1,b:2", "127.0.0.1:1,[::1]:2", "127.0.0.1:1,", "127.0.0.1:1,127.0.0.1:x"]
)
def test_a_list_holds_ip_addresses_with_ports(address):
    with pytest.raises(ValueError, match="a list of addresses"):
        tokenwire.Client(address)


def test_a_mistyped_setting_is_refused():
    with pytest.raises(TypeError, match="'tls_cafile'"):
        tokenwire.Client(tls_cafile="ca.pem")
