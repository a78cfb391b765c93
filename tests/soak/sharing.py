"""A second key sends light calls beside a heavy one, and the server is then stopped in mid-reply."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import tokenwire
from benchmarks.harness.processes import processes_of, resident_bytes
from tests.soak import heavy
from tests.soak.run import Findings, probe
from tests.support.processes import server_process
from tests.support.server import PATIENCE

_KEY = "light-key"
_PLACES, _QUEUED, _CACHE_BYTES = 32, 128, 2**28
_WARM_UP_SECONDS, _PAUSE_SECONDS = 5, 0.1
_MOST_SLOWDOWN, _SLOWEST_PROBE_SECONDS = 3, 0.1
_LAST_CALLS, _LAST_TOKENS = 8, 24
_LOST = ("CANCELLED", "UNKNOWN", "INTERNAL", "UNAVAILABLE", "500", "503")


def p99(values):
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


@contextmanager
def _heavy_caller(server, load):
    """Yields a function that says how its calls have ended so far."""
    command = [sys.executable, "-m", heavy.__name__, server.address, server.http_address, load, str(_PLACES)]
    # Niced, since a real caller has cores of its own.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        os.setpriority(os.PRIO_PROCESS, process.pid, 10)
        time.sleep(_WARM_UP_SECONDS)

        def outcomes():
            os.write(process.stdin.fileno(), b"\n")
            return json.loads(process.stdout.readline())

        yield outcomes
    assert process.returncode == 0


def _light_calls(client, seconds, faults):
    """The seconds to each call's first token."""
    waits, end = [], time.monotonic() + seconds
    while (started := time.monotonic()) < end:
        try:
            with client.stream(f"Hi {len(waits)}", max_new_tokens=1) as stream:
                next(iter(stream))
            waits.append(time.monotonic() - started)
        except tokenwire.TokenwireError as error:
            faults.append(f"a light call failed: {error}")
        time.sleep(_PAUSE_SECONDS)
    return waits


def _stop_during_replies(server, client, faults):
    streams = [
        iter(client.stream("Once", max_new_tokens=_LAST_TOKENS, ignore_eos=True)) for _ in range(_LAST_CALLS)
    ]
    firsts = [next(stream) for stream in streams]
    server.process.terminate()
    for first, stream in zip(firsts, streams, strict=True):
        try:
            assert sum(len(chunk.token_ids) for chunk in (first, *stream)) == _LAST_TOKENS
        except tokenwire.TokenwireError as error:
            faults.append(f"SIGTERM lost a reply: {error}")
    if status := server.process.wait(PATIENCE):
        faults.append(f"the server exited with {status}")


def share(model, seconds):
    """Print what was found, and return the faults. A third of the time goes to the plain full batch."""
    found, done = Findings(), threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        (keys := Path(folder) / "keys").write_text(f"{heavy.KEY}\n{_KEY}\n")
        flags = ["--api-key-file", keys, "--max-running", _PLACES, "--max-queued", _QUEUED]
        flags += ["--kv-cache-bytes", _CACHE_BYTES, "--max-context", 2048]
        flags += ["--health-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]
        with (
            server_process(model, *flags) as server,
            tokenwire.Client(server.address, api_key=_KEY, timeout=PATIENCE) as client,
        ):
            bound = client.info().limits.max_buffer_bytes
            with _heavy_caller(server, "plain") as outcomes:
                plain = _light_calls(client, seconds / 3, found.faults)
                found.outcomes.update(outcomes())
            before = resident_bytes(processes_of(server.process.pid))
            with _heavy_caller(server, "costly") as outcomes:
                with ThreadPoolExecutor(1) as pool:
                    probing = pool.submit(probe, server, found, done)
                    try:
                        costly = _light_calls(client, 2 * seconds / 3, found.faults)
                    finally:
                        done.set()
                probing.result()
                found.outcomes.update(outcomes())
                _stop_during_replies(server, client, found.faults)
            found.faults += [
                line for line in server.log.splitlines() if " ERROR " in line or "Traceback" in line
            ]

    for outcome, count in sorted(found.outcomes.items()):
        print(f"{count:8} {outcome}")
    for name, waits in (("a plain full batch", plain), ("all that is costly", costly)):
        median, slow = 1000 * statistics.median(waits), 1000 * p99(waits)
        print(f"{len(waits)} light calls beside {name}: first token in {median:.0f} ms, p99 {slow:.0f} ms")
    growth = max(found.memory) - before
    print(f"memory grew by up to {growth / 2**20:.0f} MiB, and the bound is {bound / 2**20:.0f} MiB")
    print(f"{len(found.probe_seconds)} probes: p99 {1000 * p99(found.probe_seconds):.0f} ms")
    checks = {
        "light calls were slow": p99(costly) > _MOST_SLOWDOWN * p99(plain),
        "a heavy call was lost": any(outcome.endswith(_LOST) for outcome in found.outcomes),
        "memory passed its bound": growth > bound,
        "probes were slow beside the heavy caller": p99(found.probe_seconds) >= _SLOWEST_PROBE_SECONDS,
    }
    return found.faults + [fault for fault, holds in checks.items() if holds]
