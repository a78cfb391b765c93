"""Replies, log lines and metrics say which weights answered."""

import json
import shutil

import pytest

import tokenwire
from tests.http.clients import CHAT, COMPLETIONS, RESPONSES, call, finish, prompted, send, serve
from tests.support.metrics import fetch, scrape
from tests.support.models.runs import reload_flags
from tests.support.server import wait_until
from tokenwire_server.transport.http import replies


@pytest.fixture
def server(fine_tunes, tmp_path):
    shutil.copytree(fine_tunes["lora"].folder, tmp_path / "lora")
    flags = [*reload_flags(tmp_path), f"--adapter=shop={tmp_path / 'lora'}"]
    with serve(fine_tunes["llama"].folder, *flags, admin_key="admin-secret") as started:
        yield started


def test_each_http_reply_and_log_line_has_the_fingerprint(server, logged):
    info = server.client.info()
    for model, expected in (("", info.fingerprint), ("shop", info.adapter_fingerprints["shop"])):
        for path in (CHAT, COMPLETIONS):
            body = prompted(path, "Hi", max_tokens=3, n=2, model=model)
            streamed = call(server, path, body | {"stream": True, "stream_options": {"include_usage": True}})
            objects = [call(server, path, body).json, *streamed.events[:-1]]
            assert {reply["system_fingerprint"] for reply in objects} == {expected}
    echoed = call(server, COMPLETIONS, {"prompt": "Hi", "max_tokens": 0, "echo": True}).json
    assert echoed["system_fingerprint"] == info.fingerprint

    def reply(path):
        return call(server, path, prompted(path, "Hi", max_tokens=2))

    notes = [
        reply(RESPONSES).json["tokenwire"],
        json.loads(reply("/").headers["x-tokenwire"]),
        reply("/generate_stream").events[-1]["tokenwire"],
    ]
    assert [each["fingerprint"] for each in notes] == [info.fingerprint] * 3
    assert {(line.get("adapter"), line["fingerprint"]) for line in logged(f"POST {CHAT}", 4)} == {
        (None, info.fingerprint),
        ("shop", info.adapter_fingerprints["shop"]),
    }
    assert scrape(server.http_address)[f"tokenwire_model_info {info.fingerprint}"] == 1


@pytest.mark.parametrize("change", ["replaced", "unloaded"])
def test_all_choices_of_a_call_get_one_version_of_an_adapter(
    server, fine_tunes, tmp_path, monkeypatch, change
):
    monkeypatch.setattr(replies, "_MOST_AT_ONCE", 1)
    shutil.copytree(fine_tunes["rslora"].folder, tmp_path / "next")
    body = {"model": "shop", "prompt": "Hi", "n": 3, "temperature": 0, "max_tokens": 8, "logprobs": 0}

    def versions(response):
        return [(each["logprobs"], each["tokenwire"]["fingerprint"]) for each in response.json["choices"]]

    expected = versions(call(server, COMPLETIONS, body))
    with server.steps(hold_at=1) as steps:
        begun = send(server, COMPLETIONS, body)
        steps.wait_until_held()
        if change == "replaced":
            server.client.load_adapter("shop", "next")
        else:
            server.client.unload_adapter("shop")
    assert versions(finish(begun)) == expected
    later = call(server, COMPLETIONS, body)
    assert later.status == 404 if change == "unloaded" else versions(later) != expected


def test_latency_tokens_and_errors_by_adapter(server, logged):
    for adapter in ("shop", "shop", "", "@base"):
        server.client.generate("Hi", adapter=adapter, max_new_tokens=5, ignore_eos=True)
    for options in ({"adapter": "shop", "top_p": 2}, {"adapter": "typo"}):
        with pytest.raises(tokenwire.TokenwireError):
            server.client.generate("Hi", **options)
    logged("Generate", 6)
    expected = {
        "requests_total shop": 3,
        "requests_total @model": 1,
        "requests_total @base": 1,
        "errors_total shop INVALID_ARGUMENT": 1,
        "prompt_tokens_total shop": 2 * len(server.client.tokenize("Hi").token_ids),
        "generated_tokens_total shop": 10,
        "first_token_seconds_count shop": 2,
        "reply_seconds_count @model": 1,
    }
    samples = scrape(server.http_address)
    assert {name: samples[f"tokenwire_adapter_{name}"] for name in expected} == expected
    assert "typo" not in fetch(server.http_address, "/metrics")


def test_names_that_come_and_go_leave_no_series(server):
    counts = server._app._service.metrics._by_adapter._counts
    for step in range(5):
        server.client.load_adapter(name := f"step-{step}", "lora")
        server.client.generate("Hi", adapter=name, max_new_tokens=1)
        wait_until(lambda name=name: name in counts)
        server.client.unload_adapter(name)
    assert set(counts) == {"@model", "shop", "step-4"}  # bounded without any scrape
    assert "step-" not in fetch(server.http_address, "/metrics")
