"""Failures, cancels and overload end one request and leave the server as it was."""

import time
from dataclasses import replace

import grpc
import pytest
import torch

import tokenwire
from tests.support.jobs import byte_vocabulary, make_request
from tests.support.models.scripted import prompt_for
from tests.support.server import wait_until
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_server.api.errors import DeadlineError
from tokenwire_server.api.request import Envelope
from tokenwire_server.decoding.generation_job import GenerationJob

ENDLESS = pb.GenerateRequest(prompt=prompt_for("endless"))


@pytest.fixture
def narrow(shared):
    return shared("scripted", "--max-running", 1, "--max-queued", 1)


def assert_still_serves(server):
    server.settle()
    assert server.client.generate(prompt_for("json")).text == '{"a":1}'


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_non_finite_logits_fail_that_request_alone_with_a_hint(scripted, temperature):
    with scripted.steps(hold_at=1) as steps:
        neighbour = scripted.client.stream(prompt_for("endless"), max_new_tokens=40)
        poisoned = scripted.client.stream(prompt_for("poison"), temperature=temperature)
        scripted.release_after(steps, 2)
        with pytest.raises(tokenwire.InternalError, match=r"non-finite logits.*--dtype float32"):
            list(poisoned)
        assert "".join(chunk.text for chunk in neighbour) == "ticktock" * 20
    assert_still_serves(scripted)


def test_nan_left_in_the_cache_reaches_no_later_request(scripted):
    poison = scripted.client.generate(prompt_for("poison"), max_new_tokens=2).token_ids[1]
    prefix = list(scripted.client.tokenize("a prefix of more than one block").token_ids)
    with pytest.raises(tokenwire.InternalError):
        scripted.client.generate(token_ids=[*prefix, *[poison] * 40])
    ending = scripted.client.tokenize(prompt_for("json")).token_ids[1:]
    reply = scripted.client.generate(token_ids=[*prefix, *ending])
    assert (reply.text, reply.summary.usage.cached_prompt_tokens) == ('{"a":1}', 0)


def test_a_model_that_raises_gives_internal_at_once(scripted, caplog):
    texts = []
    with scripted.steps(failing=[3]) as steps, pytest.raises(tokenwire.InternalError) as caught:
        texts.extend(c.text for c in scripted.client.stream(prompt_for("endless"), request_id="mine\n"))
    assert ("".join(texts), steps.count) == ("ticktock", 3)
    assert caught.value.request_id == "mine\n"
    assert "secret" not in str(caught.value)
    assert "secret" in caplog.text
    assert r"request 'mine\n' failed" in caplog.text
    assert_still_serves(scripted)


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
def test_running_out_of_memory_fails_one_request(scripted, path, error):
    # A batch that fails is tried again one request at a time, so it takes two faults to fail a request.
    with scripted.steps(hold_at=1, failing=[4] if path == "generate" else [3, 4]) as steps:
        steps.error = error
        calls = [
            scripted.stub.Generate.future(pb.GenerateRequest(prompt=prompt_for("thai"))) for _ in range(3)
        ]
        scripted.release_after(steps, 3)
        outcomes = [call.details() if call.exception() else call.result().text for call in calls]
    assert outcomes.count("สวัสดีครับ") == 2
    assert sum("ran out of memory" in outcome for outcome in outcomes) == 1
    assert_still_serves(scripted)


def test_a_backend_never_starts_a_job_whose_deadline_has_passed(scripted):
    delivered = []
    with scripted.steps() as steps:
        late = replace(make_request([5]), envelope=Envelope("late", deadline=time.monotonic()))
        scripted.backend.submit(GenerationJob(late, byte_vocabulary(), delivered.append))
        wait_until(lambda: delivered)
        assert ([type(item) for item in delivered], steps.count) == ([DeadlineError], 0)


def leave(call, how):
    if how == "cancel":
        call.cancel()
    assert call.code() == {"cancel": grpc.StatusCode.CANCELLED}.get(how, grpc.StatusCode.DEADLINE_EXCEEDED)


@pytest.mark.parametrize("how", ["cancel", "deadline"])
@pytest.mark.parametrize("unary", [False, True], ids=["stream", "unary"])
def test_leaving_a_running_request_stops_its_work(scripted, how, unary):
    start = scripted.stub.Generate.future if unary else scripted.stub.GenerateStream
    with scripted.steps(hold_at=2) as steps:
        call = start(ENDLESS, timeout=1 if how == "deadline" else None)
        wait_until(lambda: steps.held.is_set() or call.done())
        leave(call, how)
        wait_until(lambda: not scripted.open_calls)
        steps.released.set()
        scripted.settle()
        assert steps.count <= 3
    assert_still_serves(scripted)


@pytest.mark.parametrize("how", ["cancel", "deadline"])
def test_a_request_that_leaves_the_queue_never_runs(narrow, how):
    with narrow.steps(hold_at=1) as steps:
        running = narrow.client.stream(prompt_for("endless"), max_new_tokens=4)
        steps.wait_until_held()
        queued = narrow.stub.GenerateStream(ENDLESS, timeout=1 if how == "deadline" else None)
        wait_until(lambda: steps.submitted == 2 or queued.done())
        leave(queued, how)
        wait_until(lambda: narrow.open_calls == 1)
        steps.released.set()
        assert "".join(chunk.text for chunk in running) == "ticktock" * 2
        narrow.settle()
        assert steps.count == 4


def test_leaving_a_client_stream_cancels_it(scripted):
    with scripted.steps(hold_at=3) as steps:
        for _ in scripted.client.stream(prompt_for("endless")):
            break
        wait_until(lambda: not scripted.open_calls)
        steps.released.set()
        scripted.settle()
        assert steps.count <= 4


def test_a_full_queue_refuses_at_once_and_probes_still_answer(narrow):
    with narrow.steps(hold_at=1) as steps:
        streams = [narrow.client.stream(prompt_for("thai")) for _ in range(2)]
        wait_until(lambda: narrow.open_calls == 2)
        with pytest.raises(tokenwire.OverloadedError, match="1 requests running and 1 queued") as caught:
            narrow.client.generate("a")
        assert caught.value.retry_delay > 0
        assert narrow.client.health()
        assert narrow.client.health("liveness")
        steps.released.set()
        assert ["".join(chunk.text for chunk in stream) for stream in streams] == ["สวัสดีครับ"] * 2


def test_a_place_is_free_by_the_time_its_reply_ends(shared):
    server = shared("scripted", "--max-running", 1, "--max-queued", 0)
    for _ in range(20):
        assert list(server.client.stream(prompt_for("json"), max_new_tokens=1))[-1].summary
