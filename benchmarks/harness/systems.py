"""Starts each system under test as a process of its own, and hands it bursts of prompts."""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import tokenwire
from benchmarks.harness.processes import processes_of, resident_bytes
from tokenwire._load.driver import at_concurrency, timed_stream
from tokenwire._load.figures import Timeline

# Takes prompts and a number of new tokens, and sends them all at once.
Burst = Callable[[list[list[int]], int], list[Timeline]]

GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
SERVER = (sys.executable, "-m", "tokenwire_server")
_START_SECONDS = 1800
_given_ports: set[int] = set()
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class System:
    burst: Burst
    process_id: int
    start_seconds: float
    address: str = ""

    def memory(self, with_files: bool = True) -> int:
        return resident_bytes(processes_of(self.process_id), with_files)


def free_port() -> int:
    """Never the same one twice, since its first taker may not have bound it yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            if (port := int(probe.getsockname()[1])) not in _given_ports:
                _given_ports.add(port)
                return port


@contextmanager
def _serving(
    command: Sequence[str | Path], ready: Callable[[], bool], show_log: bool = False
) -> Iterator[tuple[int, float]]:
    """The process's id, and the seconds until it was ready."""
    started = time.monotonic()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=None if show_log else log) as process,
    ):
        try:
            while True:
                with suppress(OSError, tokenwire.UnavailableError):
                    if ready():
                        break
                if process.poll() is not None or time.monotonic() > started + _START_SECONDS:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield process.pid, time.monotonic() - started
        finally:
            process.terminate()


def grpc_burst(address: str, adapters: Sequence[str] = ("",), **sampling: Any) -> Burst:
    """Streams each prompt as `tokenwire bench` does, handing out the adapters in turn."""

    async def burst(prompts: list[list[int]], new_tokens: int) -> list[Timeline]:
        async with tokenwire.AsyncClient(address) as client:
            await client.health()  # connects
            call = partial(timed_stream, client, max_new_tokens=new_tokens, **GREEDY | sampling)
            calls = [partial(call, token_ids=p, adapter=a) for p, a in zip(prompts, cycle(adapters))]
            return await at_concurrency(calls, len(calls))

    return lambda prompts, new_tokens: asyncio.run(burst(prompts, new_tokens))


@contextmanager
def tokenwire_server(
    model: str, *flags: str, show_log: bool = False, command: Sequence[str] = SERVER
) -> Iterator[System]:
    address = f"127.0.0.1:{free_port()}"

    def ready() -> bool:
        with tokenwire.Client(address) as client:
            return client.health()

    with _serving([*command, "--model", model, "--listen", address, *flags], ready, show_log) as process:
        yield System(grpc_burst(address), *process, address)


def post(url: str, body: dict[str, Any]) -> Any:
    return _http.open(url, json.dumps(body).encode())


def post_for_events(url: str, body: dict[str, Any]) -> Iterator[Any]:
    """The JSON of each server-sent event."""
    with post(url, body) as response:
        yield from (json.loads(line[5:]) for line in response if line.startswith(b"data: {"))


@contextmanager
def llama_cpp(peers: Path, gguf: Path, slots: int, slot_tokens: int, *flags: str) -> Iterator[System]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def ready() -> bool:
        with _http.open(f"{url}/health") as response:
            return bool(response.status == 200)

    def stream(prompt: list[int], new_tokens: int) -> Timeline:
        body = {"prompt": prompt, "n_predict": new_tokens, "stream": True, **GREEDY}
        timeline = Timeline()
        for event in post_for_events(f"{url}/completion", body):
            timeline.note(event.get("tokens_predicted", 0) - len(timeline.tokens))
        return timeline

    def burst(prompts: list[list[int]], new_tokens: int) -> list[Timeline]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(stream, prompts, [new_tokens] * len(prompts)))

    common = f"--host 127.0.0.1 --port {port} -np {slots} -c {slots * slot_tokens} --cache-ram 0".split()
    with _serving([peers / "llama/bin/llama-server", "-m", gguf, *common, *flags], ready) as process:
        yield System(burst, *process, url)


def llama_cpp_hidden_states(peers: Path, gguf: Path, prompts: list[list[int]]) -> Iterator[list[list[float]]]:
    """The LM head's input at each position of each prompt. Its logits are only to be had for the last."""
    longest = max(map(len, prompts))
    flags = f"--embeddings --pooling none -b {longest} -ub {longest}".split()
    with llama_cpp(peers, gguf, 1, 2 * longest, *flags) as server:
        for prompt in prompts:
            with post(f"{server.address}/embeddings", {"content": prompt, "embd_normalize": -1}) as response:
                yield json.load(response)[0]["embedding"]


@contextmanager
def openvino(peers: Path, folder: Path, time_each_token: bool) -> Iterator[System]:
    """It pays for no RPC and makes no text, which favours it."""
    script, mode = Path(__file__).with_name("openvino_worker.py"), "stepped" if time_each_token else "whole"
    command: list[str | Path] = [peers / "venv/bin/python", script, folder, mode]
    started = time.monotonic()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def burst(prompts: list[list[int]], new_tokens: int) -> list[Timeline]:
            assert worker.stdout is not None
            print(json.dumps([prompts, new_tokens]), file=worker.stdin, flush=True)
            return [Timeline(0, times) for times in json.loads(worker.stdout.readline())]

        burst([], 0)  # answered once the model is loaded
        yield System(burst, worker.pid, time.monotonic() - started)
