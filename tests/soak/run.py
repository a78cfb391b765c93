"""Starts a server, learns its answers while it is idle, and then lets the callers loose."""

import asyncio
import json
import math
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import torch

import tokenwire
from benchmarks.harness.random_adapter import save_random_adapter
from tests.soak.callers import SOURCES, SWAPPED, Callers, changed, make_cases, scored_tokens
from tests.support.metrics import scrape
from tests.support.processes import server_process
from tests.support.server import PATIENCE, SMALL_WINDOW, wait_until
from tokenwire.v1.inference_pb2_grpc import InferenceServiceStub

_OVERLOAD = 4
_CASES = 12
_KEY = "soak-key"
_IDLE_GAUGES = ("tokenwire_requests_running", "tokenwire_requests_waiting", "tokenwire_kv_cache_usage_ratio")


@dataclass
class Findings:
    outcomes: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)
    probe_seconds: list = field(default_factory=list)
    memory: list = field(default_factory=list)
    metrics: dict = field(default_factory=dict)
    swaps: int = 0


def probe(server, found, done):
    command = [sys.executable, "-m", "tests.soak.probe", server.health_address, str(server.process.pid)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as prober:
        while not done.is_set():
            serving, seconds, memory = json.loads(prober.stdout.readline())
            found.probe_seconds.append(seconds)
            found.memory.append(memory)
            if not serving:
                found.faults.append("a probe said NOT_SERVING")
        prober.communicate()


def _swap_adapters(server, found, done, seed, pace):
    draw = random.Random(seed)
    with tokenwire.Client(server.address, admin_key=_KEY, timeout=PATIENCE) as client:
        while not done.wait(draw.uniform(0, pace)):
            if SWAPPED in client.info().adapters and draw.random() < 0.3:
                client.unload_adapter(SWAPPED)
            else:
                client.load_adapter(SWAPPED, draw.choice(SOURCES))
            found.swaps += 1


async def _load(server, found, seed, places, seconds, enough):
    cases = make_cases(random.Random(seed), _CASES)
    async with (
        grpc.aio.insecure_channel(server.address) as channel,
        grpc.aio.insecure_channel(server.address, SMALL_WINDOW) as narrow_channel,
    ):
        generate, started = InferenceServiceStub(channel).Generate, time.monotonic()
        answers = [
            {name: scored_tokens(await generate(changed(case, adapter=name))) for name in ("", *SOURCES)}
            for case in cases
        ]
        assert all(answer[""] != answer["first"] != answer["second"] for answer in answers)
        pace = max(0.2, places * (time.monotonic() - started) / (3 * _CASES))
        callers = Callers(channel, narrow_channel, cases, answers, pace)
        found.outcomes, found.faults = callers.outcomes, callers.faults
        end, done = time.monotonic() + seconds, threading.Event()

        def going():
            return time.monotonic() < end and not enough(found)

        with ThreadPoolExecutor(2) as pool:
            helpers = [
                pool.submit(probe, server, found, done),
                pool.submit(_swap_adapters, server, found, done, seed, pace),
            ]
            try:
                count = _OVERLOAD * 2 * places
                await asyncio.gather(*(callers.keep_calling(f"{seed}/{n}", going) for n in range(count)))
            finally:
                done.set()
        for helper in helpers:
            helper.result()


def soak(model, seed, places, cache_bytes, seconds=math.inf, enough=lambda found: False):
    """The server runs `places` requests and queues as many."""
    found = Findings()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        torch.manual_seed(seed)
        for source in SOURCES:
            save_random_adapter(root / source, str(model), rank=8)
        (root / "key").write_text(_KEY)
        flags = [f"--adapter={source}={root / source}" for source in SOURCES]
        flags += ["--admin-key-file", root / "key", "--adapter-root", root, "--runner", "native"]
        flags += ["--max-running", places, "--max-queued", places, "--kv-cache-bytes", cache_bytes]
        flags += ["--max-context", 256, "--health-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]
        with server_process(model, *flags) as server:
            asyncio.run(_load(server, found, seed, places, seconds, enough))
            # A block that leaked would keep the cache's gauge above 0.
            wait_until(lambda: not any(map(scrape(server.http_address).get, _IDLE_GAUGES)))
            found.metrics = scrape(server.http_address)
            server.process.terminate()
            if status := server.process.wait(PATIENCE):
                found.faults.append(f"the server exited with {status}")
            found.faults += [
                line for line in server.log.splitlines() if " ERROR " in line or "Traceback" in line
            ]
    return found
