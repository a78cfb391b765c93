"""`generate_many`."""

import os
import signal
import threading

import pytest
from google.rpc import error_details_pb2
from grpc import StatusCode

import tokenwire
from tests.client.support.fake_server import PATIENCE_SECONDS, abort, last_chunk


@pytest.fixture
def script(server, monkeypatch):
    """Makes the server echo each prompt and seed, after it has called the given function."""

    def install(before=lambda *_: None):
        def echo(request, context):
            server.requests.append(request)
            before(request, context)
            yield last_chunk(f"{request.prompt}{request.sampling.seed or ''}")

        monkeypatch.setattr(server, "GenerateStream", echo)

    return install


def texts(replies):
    return [reply.text for reply in replies]


def test_replies_keep_their_order_though_the_first_is_slowest(call, script):
    last_began = threading.Event()
    script(lambda request, _: {"a": last_began.wait, "c": last_began.set}.get(request.prompt, int)())
    assert texts(call("generate_many", iter("abc"), concurrency=2)) == ["a", "b", "c"]


@pytest.mark.parametrize(("asked", "expected"), [(None, 2), (3, 3)])
def test_the_open_calls_are_bounded(call, server, script, asked, expected):
    server.info.limits.max_running = 2
    slots, full = threading.Semaphore(expected), threading.Barrier(expected, timeout=PATIENCE_SECONDS)

    def fill_a_slot(_, context):
        if not slots.acquire(blocking=False):
            context.abort(StatusCode.INVALID_ARGUMENT, "one call too many")
        full.wait()
        slots.release()

    script(fill_a_slot)
    assert len(call("generate_many", ["a"] * 12, concurrency=asked)) == 12


def test_every_kind_of_input_and_its_own_options(call, server):
    chat = [{"role": "user", "content": "Hi"}]
    call("generate_many", ["Hi", chat, (1, 2), {"messages": chat, "seed": 9, "top_k": None}], seed=4, top_k=3)
    sent = [(each.WhichOneof("input"), each.sampling.seed, each.sampling.top_k) for each in server.requests]
    assert sent == [("prompt", 4, 3), ("chat", 4, 3), ("token_ids", 4, 3), ("chat", 9, 3)]


def test_n_gives_a_list_for_each_input(call, script):
    script()
    assert list(map(texts, call("generate_many", ["a", "b"], n=2, seed=1))) == [["a1", "a2"], ["b1", "b2"]]
    assert call("generate_many", []) == []


def test_overload_an_absence_and_a_fault_are_retried(call, script):
    failures = [
        (StatusCode.RESOURCE_EXHAUSTED, "full", error_details_pb2.RetryInfo()),
        (StatusCode.UNAVAILABLE, "draining"),
        (StatusCode.INTERNAL, "broken"),
    ]
    script(lambda _, context: failures and abort(context, *failures.pop()))
    assert texts(call("generate_many", ["a"])) == ["a"]
    assert not failures


def test_a_refused_input_is_named_or_returned(call, script):
    script(
        lambda request, context: request.prompt == "b" and context.abort(StatusCode.INVALID_ARGUMENT, "no")
    )
    with pytest.raises(tokenwire.InvalidRequestError, match=r"inputs\[1\]"):
        call("generate_many", ["a", "b", "c"])
    first, refused, last = call("generate_many", ["a", "b", "c"], return_exceptions=True)
    assert (first.text, refused.message, last.text) == ("a", "no", "c")


def test_an_error_that_every_input_would_get_is_always_raised(call, server):
    server.fail_with(StatusCode.UNAVAILABLE, "gone")
    with pytest.raises(tokenwire.UnavailableError):
        call("generate_many", ["a", "b"], return_exceptions=True, wait=0)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("one prompt", {}, "must be a list of inputs"),
        (["a", None], {}, r"inputs\[1\]"),
        (["a", {"promt": "b"}], {}, "did you mean 'prompt'"),
        (["a"], {"concurency": 2}, "did you mean 'concurrency'"),
        (["a"], {"concurrency": 0}, "from 1 to 1024"),
        (["a"], {"wait": float("nan")}, "at least 0"),
    ],
)
def test_a_mistake_sends_nothing(call, server, inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call("generate_many", inputs, **options)
    assert server.requests == []


def test_an_interrupt_cancels_the_calls_and_leaves_the_client_usable(client, server):
    server.hang()
    threading.Thread(target=lambda: server.is_hanging() and os.kill(os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        client.generate_many(["a", "b"])
    assert server.saw_cancel()
    assert client.info().model == "tiny"


def test_the_bar_is_drawn_only_for_someone_who_watches(client, capsys):
    client.generate_many(["a", "b"])
    assert capsys.readouterr().err == ""
    client.generate_many(["a", "b"], progress=True)
    assert "2/2" in capsys.readouterr().err
