"""The front end and the engine process end together, whichever goes first, and leave nothing running."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

import psutil
import pytest

import tokenwire
from tests.http.clients import COMPLETIONS, call
from tests.support.metrics import scrape
from tests.support.models.scripted import prompt_for
from tests.support.processes import server_process
from tests.support.server import PATIENCE, wait_until

CALLERS = 8


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def served(checkpoints, *flags):
    """A server, its client, its engine process, and all of its processes, a grammar worker among them."""
    with (
        server_process(checkpoints["scripted"], "--http-listen", "127.0.0.1:0", *flags) as server,
        tokenwire.Client(server.address, timeout=PATIENCE) as client,
    ):
        client.generate("a", regex="[ab]")
        front = psutil.Process(server.process.pid)
        [engine] = front.children()
        assert engine.children()
        yield server, client, engine, [front, *front.children(recursive=True)]


@contextmanager
def under_load(client):
    """Callers who stream one reply after another. Afterwards the list has the error that stopped each."""
    streaming, errors = threading.Barrier(CALLERS + 1), []

    def caller():
        for replies in count(1):
            try:
                chunks = list(client.stream(prompt_for("endless"), max_new_tokens=80))
            except tokenwire.TokenwireError as error:
                if error.code == "CANCELLED":  # gRPC's own end to a call that arrives just as it stops
                    continue
                raise
            assert "".join(chunk.text for chunk in chunks) == "ticktock" * 40
            if replies == 1:
                streaming.wait(PATIENCE)

    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(caller) for _ in range(CALLERS)]
        streaming.wait(PATIENCE)
        yield errors
        errors += [each.exception(PATIENCE) for each in callers]


@pytest.mark.parametrize("victim", ["engine", "front end"])
def test_killing_either_process_under_load_ends_the_other(checkpoints, victim):
    with served(checkpoints) as (server, client, engine, processes):
        with under_load(client) as errors:
            wait_until(lambda: scrape(server.http_address)["tokenwire_requests_running"])
            (engine if victim == "engine" else server.process).kill()
        assert [type(error) for error in errors] == [tokenwire.UnavailableError] * CALLERS
        wait_until(lambda: not any(map(is_running, processes)))
        if victim == "engine":
            assert server.process.wait() == 1
            assert "tokenwire-server: the engine process has ended by signal 9" in server.log
            assert "Traceback" not in server.log


def test_an_engine_process_that_dies_while_it_loads_is_one_line(checkpoints):
    with server_process(checkpoints["scripted"], until="listening on") as server:
        psutil.Process(server.process.pid).children()[0].kill()
        assert server.process.wait(PATIENCE) == 1
        assert server.log.splitlines()[-1].startswith("tokenwire-server: the engine process has ended by")


def test_a_frozen_engine_process_fails_liveness_and_a_signal_to_both_still_drains(checkpoints):
    flags = ("--stuck-seconds", 3, "--drain-delay-seconds", 4)
    with served(checkpoints, *flags) as (server, client, engine, processes):
        front_alone = processes[0].memory_info().rss
        assert scrape(server.http_address)["process_resident_memory_bytes"] > 2 * front_alone
        assert not any("torch" in region.path for region in processes[0].memory_maps())

        engine.suspend()
        assert call(server, COMPLETIONS, {"prompt": "a"}).status == 503
        assert (client.health("liveness"), scrape(server.http_address)["tokenwire_ready"]) == (False, 0)
        engine.resume()
        wait_until(client.health)

        for process in (engine, server.process):  # as systemd does
            os.kill(process.pid, signal.SIGTERM)
        assert client.generate(prompt_for("json")).text == '{"a":1}'
        assert server.process.wait(PATIENCE) == 0
        wait_until(lambda: not any(map(is_running, processes)))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_ending_the_server_during_the_kernel_build_ends_the_compiler(checkpoints, tmp_path, number):
    compiler = tmp_path / "slow-c++"
    stall = f"touch {tmp_path}/begun; sleep {2 * PATIENCE}"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *library.cpp*) {stall} ;; esac\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    variables = {"CXX": compiler, "TOKENWIRE_KERNEL_CACHE": tmp_path}
    with server_process(
        checkpoints["scripted"], "--device", "cpu", until="listening on", **variables
    ) as server:
        front = psutil.Process(server.process.pid)
        wait_until((tmp_path / "begun").exists)
        processes = front.children(recursive=True)
        server.process.send_signal(number)
        wait_until(lambda: not any(map(is_running, processes)))
