"""Every route has the same keys, limits, fairness and drain."""

import json
from contextlib import ExitStack
from functools import cache
from pathlib import PurePath
from unittest.mock import Mock

import pytest

from tests.http.clients import call, finish, send, serve
from tests.http.every_route import OPEN_PATHS, SAMPLES
from tests.support.server import wait_until
from tokenwire_server.api.limits import MAX_NESTING, MAX_REQUEST_BYTES
from tokenwire_server.config.reading import read_config
from tokenwire_server.transport.http.endpoint import Endpoint
from tokenwire_server.transport.http.routes import application

SLOTS = 12
HEAVY, LIGHT = {"authorization": "Bearer heavy"}, {"x-api-key": "light"}


def each(is_wanted=bool):
    return pytest.mark.parametrize("sample", [*filter(is_wanted, SAMPLES)], ids=str)


def has_keys(sample):
    return sample.server != "rollouts"  # --rollouts cannot go with keys


def ask(server, sample, headers=LIGHT):
    return call(server, sample.path, sample.sent, headers)


@pytest.fixture(scope="module")
def start(checkpoints, tmp_path_factory):
    """Starts a server of a sample's kind."""
    from transformers import AutoModelForSequenceClassification

    from tests.support.models.tokenizers import byte_level
    from tests.tasks.tiny_models import random_weights

    folder = tmp_path_factory.mktemp("every_route")
    (folder / "keys").write_text("heavy\nlight\n")
    random_weights(AutoModelForSequenceClassification, "llama", num_labels=1).save_pretrained(folder / "head")
    byte_level(chat_template=None).save_pretrained(folder / "head")
    keyed = ["--api-key-file", folder / "keys", "--max-running", 1, "--max-queued", SLOTS - 1]
    arguments = {
        "generate": [checkpoints["scripted"], *keyed],
        "classify": [folder / "head", *keyed],
        "embed": [checkpoints["llama"], "--task", "embed", *keyed],
        "rollouts": [checkpoints["llama"], "--rollouts", folder],
    }
    return lambda kind: serve(*arguments[kind])


@pytest.fixture(scope="module")
def servers(start):
    with ExitStack() as started:
        yield cache(lambda kind: started.enter_context(start(kind)))


@pytest.fixture
def server(servers, sample):
    return servers(sample.server)


def test_each_route_has_a_sample_or_is_known_to_be_open():
    config = read_config(["--model", "m", "--http-listen", "127.0.0.1:0", "--rollouts", "r"], {})
    routes = application(Mock(), Mock(), config).routes
    calls = {route.endpoint.route.line for route in routes if isinstance(route.endpoint, Endpoint)}
    assert calls == {sample.line for sample in SAMPLES}
    others = {route.path for route in routes if not isinstance(route.endpoint, Endpoint)}
    assert {path for path in others if PurePath(path).suffix not in (".js", ".css")} == OPEN_PATHS


@each(has_keys)
def test_a_key_is_needed_before_the_body_is_read(server, sample):
    for headers in (
        {},
        {"authorization": "Bearer other"},
        {"authorization": "heavy"},
        {"x-api-key": "other"},
    ):
        response = ask(server, sample, headers | {"content-length": "1000"})
        assert (response.status, response.headers["www-authenticate"]) == (401, "Bearer")
        assert response.headers["x-request-id"]
    for headers in (HEAVY, LIGHT, {"authorization": "Bearer other", **LIGHT}):
        assert ask(server, sample, headers).status == 200


@each()
def test_the_limits_apply(server, sample):
    assert ask(server, sample, LIGHT | {"content-length": str(MAX_REQUEST_BYTES + 1)}).status == 413
    refusals = {"zeal: is not supported in the URL": (f"{sample.path}?zeal=1", sample.sent)}
    if sample.body is not None:
        deep = json.loads("[" * MAX_NESTING + "]" * MAX_NESTING)
        refusals["zeal: is not supported"] = (sample.path, sample.body | {"zeal": 1})
        refusals["body: is nested more than 100 levels deep"] = (sample.path, sample.body | {"zeal": deep})
    for message, (path, body) in refusals.items():
        response = call(server, path, body, LIGHT)
        assert (response.status, response.message) == (400, message)


@each(has_keys)
def test_a_full_server_refuses_the_key_that_fills_it_and_makes_room_for_another(server, sample):
    load = next(other for other in SAMPLES if other.server == sample.server and other.runs_the_model)
    with server.steps(hold_at=1) as steps:
        filling = [send(server, load.path, load.sent, HEAVY) for _ in range(SLOTS)]
        wait_until(lambda: steps.submitted >= SLOTS)
        again = ask(server, sample, HEAVY)
        assert (again.status, again.headers["retry-after"]) == (
            (429, "1") if sample.takes_a_slot else (200, None)
        )
        light = send(server, sample.path, sample.sent, LIGHT)
        if sample.runs_the_model:
            wait_until(lambda: steps.submitted > SLOTS)
            steps.released.set()
        assert finish(light).status == 200
    displaced = int(sample.takes_a_slot)
    assert sorted(finish(sent).status for sent in filling) == [200] * (SLOTS - displaced) + [429] * displaced


@pytest.mark.parametrize("kind", sorted({sample.server for sample in SAMPLES}))
def test_a_drain_finishes_open_calls_and_refuses_new_ones(start, kind):
    samples = [sample for sample in SAMPLES if sample.server == kind]
    running = [sample for sample in samples if sample.runs_the_model] or SAMPLES[:1]
    with start(kind) as server:
        with server.steps(hold_at=1):
            sent = {str(sample): send(server, sample.path, sample.sent, LIGHT) for sample in running}
            wait_until(lambda: server.open_calls == len(sent))
            server.begin_stop()
            wait_until(lambda: call(server, "/v1/models", headers=LIGHT).status == 503)
            for sample in samples:
                late = ask(server, sample)
                expected = (503, "close") if sample.needs_the_model else (200, None)
                assert (late.status, late.headers["connection"]) == expected, sample
        for name, connection in sent.items():
            response = finish(connection)
            assert (response.status, '"error": {' in response.text, "error_type" in response.text) == (
                200,
                False,
                False,
            ), name
