"""--max-buffer-bytes bounds requests and replies on both transports, and one key cannot take it all."""

import gc
import threading
from collections import Counter
from contextlib import ExitStack, closing

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from tests.http.clients import COMPLETIONS, call, finish, send, serve
from tests.support.server import PATIENCE, wait_until
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_server.api import limits
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http import replies

TOTAL = 2**27
HEAVY, LIGHT = {"authorization": "Bearer heavy"}, {"authorization": "Bearer light"}
GENERATE = "/tokenwire.v1.InferenceService/Generate"
SMALL = {"prompt": "a", "max_tokens": 2}


@pytest.fixture(scope="module")
def started(checkpoints, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "api"
    keys.write_text("heavy\nlight\n")
    flags = ["--api-key-file", keys, "--max-buffer-bytes", TOTAL, "--max-running", 8, "--max-queued", 120]
    with serve(checkpoints["llama"], *flags, api_key="light") as server:
        yield server


@pytest.fixture
def server(started):
    yield started
    wait_until(lambda: not held(started))
    started.settle()


def held(server):
    return TOTAL - server._app._buffers.quotas.free


def upload(server, stack, size=limits.MAX_REQUEST_BYTES):
    """A call whose body has begun, and does not end."""
    return stack.enter_context(closing(send(server, COMPLETIONS, b"{", HEAVY | {"content-length": size})))


def refusal(server, request):
    """The error that the heavy key gets for a serialized request."""
    with pytest.raises(grpc.RpcError) as caught:
        server.channel.unary_unary(GENERATE)(request, metadata=tuple(HEAVY.items()))
    return caught.value


def assert_the_light_key_is_served(server):
    assert call(server, COMPLETIONS, SMALL, LIGHT).status == 200
    assert len(server.client.generate("a", max_new_tokens=2, ignore_eos=True).token_ids) == 2


def test_the_limits_are_shown(server):
    shown = server.client.info().limits
    assert (shown.max_buffer_bytes, shown.max_request_bytes) == (TOTAL, limits.MAX_REQUEST_BYTES)
    assert all(vars(shown).values())


def test_unfinished_uploads_take_only_their_keys_share(server, logged):
    with ExitStack() as stack:
        uploads = [upload(server, stack) for _ in range(80)]
        assert {line["status"] for line in logged(f"POST {COMPLETIONS}", 77)} == {"RESOURCE_EXHAUSTED"}
        assert 3 * limits.MAX_REQUEST_BYTES < held(server) <= TOTAL // 2
        refused = finish(uploads[-1])
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        assert "its share of the server's buffers" in refused.message

        error = refusal(server, pb.GenerateRequest(prompt="a").SerializeToString())
        assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert rpc_status.from_call(error).details[0].Is(error_details_pb2.RetryInfo.DESCRIPTOR)
        assert_the_light_key_is_served(server)


def test_unfinished_grpc_requests_wait_for_each_other_and_time_out(server, monkeypatch):
    ended = threading.Event()

    def unfinished():
        never = iter(lambda: ended.wait(PATIENCE), True)
        return server.channel.stream_unary(GENERATE).future(never, metadata=tuple(HEAVY.items()))

    try:
        calls = [unfinished() for _ in range(10)]
        wait_until(lambda: len(server._app._calls._open) == 10)
        assert limits.MAX_REQUEST_BYTES < held(server) <= TOTAL // 2
        assert_the_light_key_is_served(server)
        assert all(each.cancel() for each in calls)
        monkeypatch.setattr(limits, "MAX_BODY_SECONDS", 0)
        assert unfinished().exception().details() == "request: did not arrive within 0 s"
    finally:
        ended.set()


def test_too_many_prompt_logprobs_are_refused_before_they_are_computed(server):
    body = {"prompt": [5] * 250, "max_tokens": 1, "echo": True, "logprobs": 20}
    with server.steps(hold_at=1):
        response = call(server, COMPLETIONS, body | {"n": 64}, HEAVY)
    assert (response.status, response.headers["retry-after"]) == (413, None)
    assert response.message.startswith(f"the prompt's logprobs would take more than {TOTAL // 2} bytes")
    assert call(server, COMPLETIONS, body | {"n": 2}, HEAVY).status == 200


@pytest.mark.parametrize(("tokens", "count"), [(200, 3), (1, 400)])
def test_a_reply_that_outgrows_the_share_ends_unless_it_is_streamed(server, monkeypatch, tokens, count):
    monkeypatch.setattr(replies, "_MOST_AT_ONCE", 1)  # one reply fits, however far the model runs ahead
    body = {"prompt": "a", "max_tokens": tokens, "ignore_eos": True, "logprobs": 20, "n": count}
    with ExitStack() as stack:
        for _ in range(4):
            upload(server, stack, 15 * 2**20)
        wait_until(lambda: held(server) > 60 * 2**20)
        response = call(server, COMPLETIONS, body, HEAVY)
        assert (response.status, response.message[:32]) == (429, "there is no memory for the reply")
        assert call(server, COMPLETIONS, body | {"stream": True}, HEAVY).events[-1] == "[DONE]"


def test_fields_are_counted_before_they_are_parsed(server):
    chat = b"\x0a\x00" * (limits.MAX_REQUEST_FIELDS + 1)
    request = pb.GenerateRequest(chat=pb.Chat.FromString(chat)).SerializeToString()
    assert refusal(server, request).details() == "request: has more than 262144 fields, which is the limit"


@pytest.mark.parametrize("request_bytes", [b"\x0a", b"\x0a\x05a", b"\xff" * 11, b"\x0a\x01\xff", b"\x0f"])
def test_bytes_that_are_no_message(server, request_bytes):
    assert refusal(server, request_bytes).details() == "request: is not a valid GenerateRequest"


def test_a_message_over_the_limit(server):
    error = refusal(server, bytes(limits.MAX_REQUEST_BYTES + 1))
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_no_cycle_keeps_a_refused_or_cancelled_request(server):
    def kept():
        return sum(type(each) is Record for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = kept()
        for size in (300, 2**17, 2**19):
            for extra in ({}, {"top_p": 2}):
                refusal(server, pb.GenerateRequest(prompt="a" * size, sampling=extra).SerializeToString())
                assert call(server, COMPLETIONS, {"prompt": "a" * size, **extra}, HEAVY).status == 400
            assert call(server, COMPLETIONS, {"prompt": "a" * size, "n": "a"}, HEAVY).status == 400
        with server.steps(hold_at=1), ExitStack() as stack:
            for stream in (False, True):
                stack.enter_context(closing(send(server, COMPLETIONS, SMALL | {"stream": stream}, HEAVY)))
                method = server.stub.GenerateStream if stream else server.stub.Generate.future
                stack.callback(method(pb.GenerateRequest(prompt="a"), metadata=tuple(HEAVY.items())).cancel)
            wait_until(lambda: server.open_calls == 4)
        server.settle()
        assert_the_light_key_is_served(server)  # which also takes the place of the backend's last job
        wait_until(lambda: not held(server))
        assert kept() - before <= 2
    finally:
        gc.enable()


def test_a_connection_has_only_so_many_calls_open(server, logged):
    most = server.client.info().limits.max_connection_calls
    assert most == 2 * (8 + 120)
    released, opened = threading.Event(), server._app._calls._open
    held_request = lambda: iter(lambda: released.wait(PATIENCE) and None, None)  # noqa: E731
    start = server.channel.stream_unary(GENERATE).future
    calls = [start(held_request(), metadata=tuple(HEAVY.items())) for _ in range(most + 20)]
    try:
        wait_until(lambda: len(opened) >= most)
        assert call(server, COMPLETIONS, SMALL, LIGHT).status == 200
        wait_until(lambda: len(opened) == most)
    finally:
        for each in calls:
            each.cancel()
        released.set()
    logged("Generate", most)
    server.stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=tuple(HEAVY.items()))  # behind any late ones
    wait_until(lambda: not opened)


def test_every_call_of_a_burst_gets_an_answer_and_a_line(server, logged):
    arrived = threading.Event()
    server._loop.call_soon_threadsafe(arrived.wait, PATIENCE)  # so that they all wait within gRPC
    request = pb.GenerateRequest(prompt="a", sampling={"max_new_tokens": 1})
    with server.steps(hold_at=1) as steps:
        calls = [server.stub.Generate.future(request, metadata=tuple(HEAVY.items())) for _ in range(3000)]
        ended = []
        for each in calls:
            each.add_done_callback(ended.append)
        arrived.set()
        wait_until(lambda: len(ended) >= 3000 - 128)
        steps.released.set()
        codes = Counter(each.code().name for each in calls)
    assert codes.keys() == {"OK", "RESOURCE_EXHAUSTED"}
    assert Counter(line["status"] for line in logged("Generate", 3000)) == codes
