"""A call that does not end well: its caller leaves, the server is full or not ready, or a step fails."""

import json
import logging
import threading

import openai
import pytest
from huggingface_hub.errors import GenerationError, OverloadedError

from tests.http.clients import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    call,
    finish,
    hub_client,
    openai_client,
    prompted,
    send,
    serve,
)
from tests.support.metrics import scrape
from tests.support.models.scripted import prompt_for
from tests.support.server import PATIENCE, wait_until
from tokenwire_server.startup.deployment import deploy
from tokenwire_server.transport.http.openai.choices import TextChoice

ENDLESS = prompt_for("endless")
WATCHED = {"x-request-id": "watched"}
HALF_SENT = WATCHED | {"content-length": "2"}


@pytest.fixture
def logged(caplog):
    """Waits for the request log's only line about the watched call."""
    caplog.set_level(logging.INFO, "tokenwire_server.requests")

    def lines():
        return [json.loads(text) for text in caplog.messages if '"request_id": "watched"' in text]

    def line():
        wait_until(lines)
        (only,) = lines()
        return only

    return line


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "more"),
    [
        (COMPLETIONS, {"n": 3}),
        ("/", {}),
        *((path, {"ignore_eos": True}) for path in (CHAT, RESPONSES, MESSAGES)),
    ],
    ids=["n", "root", "chat", "responses", "messages"],
)
def test_a_disconnect_stops_the_work_and_frees_its_blocks(scripted, logged, caplog, path, more, stream):
    with scripted.steps(hold_at=3) as steps:
        body = prompted(path, ENDLESS, temperature=0, stream=stream, **more)
        connection = send(scripted, path, body, WATCHED)
        steps.wait_until_held()
        if stream:
            assert connection.getresponse().readline().startswith((b"data: ", b"event: "))
        assert scripted.open_calls == more.get("n", 1)
        connection.close()
        assert (logged()["method"], logged()["status"]) == (f"POST {path}", "CANCELLED")
        wait_until(lambda: not scripted.open_calls)
        steps.released.set()
        scripted.settle()
        assert steps.count == 3
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


def test_a_disconnect_within_the_body(scripted, logged):
    send(scripted, "/", b"{", HALF_SENT).close()
    assert logged()["status"] == "CANCELLED"


def test_a_call_with_several_replies_is_one_line_in_the_log(scripted, logged):
    before = scrape(scripted.http_address).get(f"tokenwire_requests_total POST {COMPLETIONS} OK", 0)
    call(scripted, COMPLETIONS, {"prompt": [ENDLESS, "0"], "max_tokens": 4, "temperature": 0}, WATCHED)
    line = logged()
    assert (line["status"], line["prompt_tokens"], line["completion_tokens"]) == ("OK", 7, 8)
    assert scrape(scripted.http_address)[f"tokenwire_requests_total POST {COMPLETIONS} OK"] == before + 1


def test_http_and_grpc_share_the_places(scripted):
    two = prompted(COMPLETIONS, ENDLESS, max_tokens=2, n=2)
    with scripted.steps(hold_at=1) as steps, openai_client(scripted) as client:
        firsts = [send(scripted, COMPLETIONS, two | {"n": 1}) for _ in range(2)]
        wait_until(lambda: steps.submitted == 2)
        refused = call(scripted, COMPLETIONS, two)
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        wait_until(lambda: scripted.open_calls == 2)

        last = scripted.client.stream(ENDLESS, max_new_tokens=2)
        wait_until(lambda: steps.submitted >= 3 and len(scripted._app._service._admission.open) == 3)
        with pytest.raises(openai.RateLimitError, match="the server is full"):
            client.completions.create(model="", prompt="a", stream=True)
        with pytest.raises(OverloadedError, match="the server is full"):
            hub_client(scripted).text_generation("a")
        assert call(scripted, "/health").status == 200
        steps.released.set()
        assert [finish(first).status for first in firsts] == [200, 200]
        assert list(last)[-1].summary.finish_reason == "max_tokens"


def test_more_replies_than_places_take_turns(scripted):
    choices = call(scripted, COMPLETIONS, prompted(COMPLETIONS, "a", n=10, seed=0, max_tokens=2)).json[
        "choices"
    ]
    assert [(choice["index"], choice["tokenwire"]["seed"]) for choice in choices] == [
        (i, i) for i in range(10)
    ]
    replies = scripted.client.generate("a", n=10, seed=0, max_new_tokens=2, temperature=1, top_k=0)
    assert [reply.text for reply in replies] == [choice["text"] for choice in choices]


def test_a_call_holds_1024_samples_of_one_prefill(llama):
    body = {"prompt": [5] * 33, "n": 1024, "max_tokens": 1, "cache_salt": "group"}
    with llama.steps(hold_at=1) as steps:
        sent = send(llama, COMPLETIONS, body)
        wait_until(lambda: steps.submitted == 128)
        assert llama.open_calls == 128
        steps.released.set()
        assert finish(sent).json["usage"]["completion_tokens"] == 1024
    replies = llama.client.generate(token_ids=[6] * 33, n=150, max_new_tokens=1)
    assert sorted(reply.summary.usage.cached_prompt_tokens for reply in replies) == [0, *[32] * 149]


def test_a_failure_within_a_stream_reaches_both_clients(scripted):
    prompt, texts = prompt_for("poison"), []
    with openai_client(scripted) as client, pytest.raises(openai.APIError, match="non-finite") as caught:
        texts.extend(
            part.choices[0].text
            for part in client.completions.create(model="", prompt=prompt, temperature=0, stream=True)
        )
    assert (texts[0][:4], caught.value.type) == ("fine", "server_error")
    with hub_client(scripted) as client, pytest.raises(GenerationError, match="non-finite"):
        list(client.text_generation(prompt, do_sample=False, stream=True))


def test_one_failed_reply_ends_the_others(scripted):
    response = call(scripted, COMPLETIONS, {"prompt": [ENDLESS, prompt_for("poison")], "temperature": 0})
    assert (response.status, response.json["error"]["type"]) == (500, "server_error")
    wait_until(lambda: not scripted.open_calls)
    scripted.settle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_bug_tells_the_caller_only_an_id(scripted, monkeypatch, caplog, stream):
    def broken(*_):
        raise RuntimeError("secret detail")

    monkeypatch.setattr(TextChoice, "part", broken)
    response = call(scripted, COMPLETIONS, prompted(COMPLETIONS, ENDLESS, stream=stream))
    assert response.status == 500
    assert (
        response.message
        == f"request '{response.headers['x-request-id']}' failed: the server's log has the details"
    )
    assert "secret detail" in caplog.text
    scripted.settle()


def test_from_loading_to_leaving(checkpoints, logged, caplog):
    may_load = threading.Event()
    bodies = {"/v1/models": None} | {path: prompted(path, "go 2") for path in (CHAT, COMPLETIONS, "/")}

    def assert_unavailable(cause):
        assert call(server, "/health").status == 503
        for path, body in bodies.items():
            response = call(server, path, body)
            assert (response.status, response.message, response.headers["connection"]) == (
                503,
                cause,
                "close",
            )

    def gated(config):
        may_load.wait(PATIENCE)
        return deploy(config)

    with serve(checkpoints["scripted"], deploy=gated, wait=False) as server:
        assert_unavailable("the model is still loading")
        may_load.set()
        wait_until(lambda: call(server, "/health").status == 200)
        stalled = send(server, COMPLETIONS, b"{", HALF_SENT)
        with server.steps(hold_at=2) as steps:
            open_call = send(server, "/", prompted("/", "go 2", do_sample=False, stream=True))
            steps.wait_until_held()
            server.begin_stop()
            wait_until(lambda: call(server, "/v1/models").status == 503)
            assert_unavailable("the server is shutting down")
        assert finish(open_call).events[-1]["generated_text"] == "สวัสดีครับ"
    with pytest.raises(ConnectionError):
        finish(stalled)
    assert logged()["status"] == "UNAVAILABLE"
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
