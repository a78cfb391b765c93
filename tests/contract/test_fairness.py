"""Callers share the queue and the batch, by key or else by connection."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import tokenwire
from tests.http.clients import COMPLETIONS, finish, send, serve
from tests.support.devices import PATHS
from tests.support.metrics import scrape
from tests.support.models.scripted import prompt_for
from tests.support.server import PATIENCE, Server, wait_until
from tokenwire_server.serving.prepare.generate import RequestPreparer


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    (file := tmp_path_factory.mktemp("keys") / "keys").write_text("heavy-key\nlight-key\n")
    return ["--api-key-file", file]


@pytest.mark.parametrize("keyed", [True, False], ids=["by key", "by connection"])
def test_a_newcomer_displaces_the_newest_call_of_a_heavy_caller_and_goes_next(checkpoints, path, keys, keyed):
    flags = [
        *PATHS[path],
        "--max-running",
        1,
        "--max-queued",
        3,
        *keys * keyed,
    ]
    with Server(checkpoints["scripted"], *flags) as server, ExitStack() as stack:
        # One process's channels share a connection, unless they name the server differently.
        other = server.address if keyed else server.address.replace("127.0.0.1", "localhost")
        heavy, light = (
            stack.enter_context(tokenwire.Client(address, api_key=key if keyed else None, timeout=PATIENCE))
            for address, key in ((server.address, "heavy-key"), (other, "light-key"))
        )
        with server.steps(hold_at=1) as steps:
            streams = []
            for count, client in enumerate([heavy] * 4 + [light], start=1):
                streams.append(client.stream(prompt_for("thai")))
                wait_until(lambda count=count: steps.submitted == count)
                steps.wait_until_held()
            with pytest.raises(tokenwire.OverloadedError, match="went to a caller with fewer"):
                list(streams.pop(3))
            with pytest.raises(tokenwire.OverloadedError, match=r"and 3 queued$"):
                heavy.generate("a")
        replies = [list(stream) for stream in streams]
        server.settle()
    assert ["".join(chunk.text for chunk in reply) for reply in replies] == ["สวัสดีครับ"] * 4
    # It came last, and waits for one of the heavy caller's queued calls at most.
    waits = [reply[-1].summary.timings.queue_seconds for reply in replies]
    assert waits[3] < waits[2]


def test_another_key_is_answered_within_two_steps_of_many_replies_at_once(checkpoints, keys):
    flags = [*keys, "--max-running", 8, "--max-queued", 120]
    body = {"prompt": "Once", "n": 128, "max_tokens": 50, "ignore_eos": True}
    with (
        serve(checkpoints["llama"], *flags, api_key="light-key") as server,
        server.steps(hold_at=1) as steps,
    ):
        heavy = send(server, COMPLETIONS, body | {"n": 127}, {"authorization": "Bearer heavy-key"})
        wait_until(lambda: steps.submitted == 127 and steps.held.is_set())
        refused = finish(send(server, COMPLETIONS, body, {"authorization": "Bearer heavy-key"}))
        light = server.client.stream("Hi", max_new_tokens=1)
        wait_until(lambda: any(job.tenant == "api-2" for job in [*server.backend._arrivals]))
        steps.hold_at, released, steps.released = 3, steps.released, threading.Event()
        released.set()
        assert [*light][-1].summary.finish_reason == "max_tokens"
        assert (refused.status, steps.count <= 3) == (429, True)
        heavy.close()


def test_tokenize_calls_show_as_waiting_and_hold_up_no_other_key(checkpoints, keys, monkeypatch):
    released, tokenize = threading.Event(), RequestPreparer.tokenize

    def held(preparer, source, *more):
        if "long" in str(source):
            released.wait(PATIENCE)
        return tokenize(preparer, source, *more)

    monkeypatch.setattr(RequestPreparer, "tokenize", held)
    with (
        serve(checkpoints["scripted"], *keys, api_key="light-key") as server,
        tokenwire.Client(server.address, api_key="heavy-key", timeout=PATIENCE) as heavy,
        ThreadPoolExecutor(20) as pool,
    ):
        calls = [pool.submit(heavy.tokenize, "long") for _ in range(20)]
        try:
            wait_until(lambda: scrape(server.http_address)["tokenwire_requests_waiting"] == 20)
            assert server.client.generate(prompt_for("thai")).text == "สวัสดีครับ"
            assert not any(call.done() for call in calls)
        finally:
            released.set()
        assert all(call.result().token_ids for call in calls)
