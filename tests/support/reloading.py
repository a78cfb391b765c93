"""A real server whose checkpoint is swapped while callers keep it busy."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle

import psutil

import tokenwire
from tests.support.models.reference import INPUTS, Reference
from tests.support.models.runs import reload_flags
from tests.support.processes import BIN, run, server_process
from tests.support.server import PATIENCE, wait_until

CALLERS, TOKENS = 4, 24


@contextmanager
def under_load(old, new, *flags):
    """Yields the busy server of `old`, its client, and a function that runs `tokenwire reload` for `new`.

    No call may fail, and each reply must be transformers' on the weights that its fingerprint names.
    """
    expected = {folder: [Reference(folder).answer(case, TOKENS) for case in INPUTS] for folder in (old, new)}
    assert all(a.token_ids != b.token_ids for a, b in zip(*expected.values(), strict=True))
    replies, done = [], threading.Event()
    with (
        server_process(old, *reload_flags(old.parent), "--threads", 1, *flags) as server,
        tokenwire.Client(server.address, timeout=PATIENCE, admin_key="admin-secret") as client,
        ThreadPoolExecutor(CALLERS) as pool,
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

        def swap(source):
            key = ["--admin-key-file", old.parent / "admin.keys"]
            result = run(BIN / "tokenwire", "reload", source, "--address", server.address, *key, "--json")
            assert result.returncode == 0, result.stderr
            reloaded = json.loads(result.stdout)
            assert (reloaded["model"], reloaded["changed"]) == (str(new), [])
            folders[reloaded["fingerprint"]] = new
            assert client.generate("Hi", max_new_tokens=1).summary.fingerprint == reloaded["fingerprint"]
            wait_until(lambda: not old_engine.is_running())
            seen = len(replies)
            wait_until(lambda: len(replies) > seen + 2 * CALLERS * len(INPUTS) or callers[0].done())
            return reloaded

        callers = [pool.submit(caller) for _ in range(CALLERS)]
        try:
            wait_until(lambda: replies or callers[0].done())
            yield server, client, swap
        finally:
            done.set()
        for each in callers:
            each.result()
        assert len(front.children()) == 1

    for index, reply in replies:
        expected[folders[reply.summary.fingerprint]][index].check(reply)
    assert {folders[reply.summary.fingerprint] for _, reply in replies} == {old, new}
