"""Probes and calls while the server loads, drains and dies."""

import asyncio
import threading
import time
from dataclasses import replace

import pytest

from tests.support.devices import PATHS
from tests.support.models.scripted import prompt_for
from tests.support.server import PATIENCE, Server, wait_until
from tokenwire import UnavailableError
from tokenwire_server.startup.deployment import deploy


def probes(server):
    return [server.client.health(name) for name in ("", "tokenwire.v1.InferenceService", "liveness")]


def test_the_server_is_alive_but_not_ready_while_it_loads(checkpoints, path):
    loading, loaded = threading.Event(), threading.Event()

    def slow_deploy(config):
        loading.set()
        loaded.wait(PATIENCE)
        return deploy(config)

    with Server(checkpoints["scripted"], *PATHS[path], deploy=slow_deploy, wait=False) as server:
        assert loading.wait(PATIENCE)
        assert probes(server) == [False, False, True]
        with pytest.raises(UnavailableError, match="still loading"):
            server.client.generate("a")
        loaded.set()
        wait_until(lambda: probes(server) == [True, True, True])


def test_a_drain_finishes_open_calls_and_refuses_new_ones(checkpoints, path):
    with Server(checkpoints["scripted"], *PATHS[path]) as server, server.steps(hold_at=2) as steps:
        stream = server.client.stream(prompt_for("thai"))
        steps.wait_until_held()
        server.begin_stop()
        wait_until(lambda: probes(server) == [False, False, True])
        with pytest.raises(UnavailableError, match="shutting down"):
            server.client.generate("a")
        steps.released.set()
        assert "".join(chunk.text for chunk in stream) == "สวัสดีครับ"


def test_calls_that_outlast_the_drain_end_as_unavailable(checkpoints, path):
    flags = [*PATHS[path], "--drain-seconds", 0]
    with Server(checkpoints["scripted"], *flags) as server, server.steps(hold_at=2) as steps:
        stream = server.client.stream(prompt_for("thai"))
        steps.wait_until_held()
        server.begin_stop()
        with pytest.raises(UnavailableError, match="before the reply was finished"):
            list(stream)


def test_liveness_fails_when_the_backend_is_gone(checkpoints, path):
    with Server(checkpoints["scripted"], *PATHS[path]) as server:
        assert probes(server) == [True, True, True]
        server.backend.close()
        wait_until(lambda: probes(server) == [False, False, False])


def test_a_stuck_step_fails_liveness_and_frees_its_callers_until_it_ends(checkpoints, path):
    with Server(checkpoints["scripted"], *PATHS[path], "--stuck-seconds", 2) as server:
        with server.steps(hold_at=2):
            with pytest.raises(UnavailableError, match="no progress for 2 s"):
                list(server.client.stream(prompt_for("thai")))
            wait_until(lambda: probes(server) == [False, False, False])
            with pytest.raises(UnavailableError, match="no progress"):
                server.client.generate("a")
        wait_until(lambda: probes(server) == [True, True, True])
        server._app._config = replace(server._app._config, stuck_seconds=PATIENCE)
        assert server.client.generate(prompt_for("json")).text == '{"a":1}'


def test_a_stall_counts_from_the_last_step_and_idling_is_none(scripted):
    with scripted.steps(hold_at=2) as steps:
        wait_until(lambda: scripted.backend.stalled_seconds == 0)
        stream = scripted.client.stream(prompt_for("thai"))
        steps.wait_until_held()
        steps.hold_at, first_hold, steps.released = 3, steps.released, threading.Event()
        resumed = time.monotonic()
        first_hold.set()
        wait_until(lambda: steps.count == 3)
        assert 0 < scripted.backend.stalled_seconds < time.monotonic() - resumed
        steps.released.set()
        list(stream)


def test_during_the_drain_delay_the_server_is_unready_and_still_answers(checkpoints, path, monkeypatch):
    answered = threading.Event()

    def sleep(seconds, real=asyncio.sleep):
        """The delay lasts until the test has its reply."""
        return asyncio.to_thread(answered.wait, PATIENCE) if seconds == 17 else real(seconds)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    with Server(checkpoints["scripted"], *PATHS[path], "--drain-delay-seconds", 17) as server:
        server.begin_stop()
        wait_until(lambda: probes(server) == [False, False, True])
        assert server.client.generate(prompt_for("json")).text == '{"a":1}'
        answered.set()
