"""`tokenwire reload` under load, with real processes."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import psutil
import pytest

import tokenwire
from tests.support.metrics import scrape
from tests.support.models.reference import INPUTS, Reference
from tests.support.models.runs import reload_flags, save_run
from tests.support.processes import BIN, run, server_process
from tests.support.server import PATIENCE, wait_until

CALLERS, TOKENS = 4, 24


def test_a_checkpoint_is_swapped_in_under_load_and_a_crash_while_loading_harms_nothing(checkpoints, tmp_path):
    old, new = save_run(checkpoints["llama"], tmp_path)
    expected = {folder: [Reference(folder).answer(case, TOKENS) for case in INPUTS] for folder in (old, new)}
    assert all(a.token_ids != b.token_ids for a, b in zip(*expected.values(), strict=True))
    flags = [*reload_flags(tmp_path), "--http-listen", "127.0.0.1:0", "--threads", 1]
    replies, done = [], threading.Event()
    with (
        server_process(old, *flags) as server,
        tokenwire.Client(server.address, timeout=PATIENCE, admin_key="admin-secret") as client,
        ThreadPoolExecutor(CALLERS + 1) as pool,
    ):
        front = psutil.Process(server.process.pid)
        (old_engine,) = front.children()
        folders = {client.info().fingerprint: old}

        def caller():
            for index in cycle(range(len(INPUTS))):
                if done.wait(0.05):
                    return
                replies.append(
                    (index, client.generate(**INPUTS[index], max_new_tokens=TOKENS, top_logprobs=0))
                )
                assert client.health()
                assert client.health("liveness")

        callers = [pool.submit(caller) for _ in range(CALLERS)]
        try:
            crashing = pool.submit(client.reload, new.name)
            wait_until(lambda: len(front.children()) == 2)
            next(child for child in front.children() if child != old_engine).kill()
            with pytest.raises(tokenwire.TokenwireError, match="new engine process has ended by signal 9"):
                crashing.result()
            assert client.info().fingerprint in folders

            cpu_seconds = scrape(server.http_address)["process_cpu_seconds_total"]
            key = ["--admin-key-file", tmp_path / "admin.keys"]
            result = run(BIN / "tokenwire", "reload", new.name, "--address", server.address, *key, "--json")
            assert result.returncode == 0, result.stderr
            reloaded = json.loads(result.stdout)
            assert (reloaded["model"], reloaded["changed"]) == (str(new), [])
            folders[reloaded["fingerprint"]] = new
            wait_until(lambda: not old_engine.is_running())
            seen = len(replies)
            wait_until(lambda: len(replies) > seen + 2 * CALLERS * len(INPUTS) or callers[0].done())
        finally:
            done.set()
        for each in callers:
            each.result()
        assert len(front.children()) == 1
        assert scrape(server.http_address)["process_cpu_seconds_total"] > cpu_seconds

    for index, reply in replies:
        expected[folders[reply.summary.fingerprint]][index].check(reply)
    assert {folders[reply.summary.fingerprint] for _, reply in replies} == {old, new}
    assert folders[replies[-1][1].summary.fingerprint] == new
