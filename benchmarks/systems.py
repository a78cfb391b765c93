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
from itertools import cycle
from pathlib import Path

import tokenwire

# Takes prompts and a number of new tokens, and returns how many tokens each prompt got.
Burst = Callable[[list[list[int]], int], list[int]]

_START_SECONDS = 1800
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def _serving(command: Sequence[str | Path], ready: Callable[[], bool]) -> Iterator[int]:
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while True:
                with suppress(OSError, tokenwire.UnavailableError):
                    if ready():
                        break
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield process.pid
        finally:
            process.terminate()


@contextmanager
def tokenwire_process(model: str, *flags: str) -> Iterator[tuple[str, int]]:
    """The address and the process id of a server that is ready."""
    address = f"127.0.0.1:{_free_port()}"

    def ready() -> bool:
        with tokenwire.Client(address) as client:
            return client.health()

    command = [sys.executable, "-m", "tokenwire_server", "--model", model, "--listen", address, *flags]
    with _serving(command, ready) as process_id:
        yield address, process_id


def grpc_burst(address: str, adapters: Sequence[str] = ("",)) -> Burst:
    """Streams each prompt, handing out the adapters in turn."""

    async def burst(prompts: list[list[int]], new_tokens: int) -> list[int]:
        async with tokenwire.AsyncClient(address) as client:

            async def stream(prompt: list[int], adapter: str) -> int:
                chunks = client.stream(
                    token_ids=prompt,
                    adapter=adapter,
                    max_new_tokens=new_tokens,
                    temperature=0,
                    ignore_eos=True,
                )
                return sum([len(chunk.token_ids) async for chunk in chunks])

            return await asyncio.gather(*map(stream, prompts, cycle(adapters)))

    return lambda prompts, new_tokens: asyncio.run(burst(prompts, new_tokens))


@contextmanager
def tokenwire_server(model: str, *flags: str) -> Iterator[Burst]:
    with tokenwire_process(model, *flags) as (address, _):
        yield grpc_burst(address)


@contextmanager
def llama_cpp(peers: Path, gguf: Path) -> Iterator[Burst]:
    port = _free_port()
    url = f"http://127.0.0.1:{port}"

    def ready() -> bool:
        with _http.open(f"{url}/health") as response:
            return bool(response.status == 200)

    def stream(prompt: list[int], new_tokens: int) -> int:
        body = {
            "prompt": prompt,
            "n_predict": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
        }
        with _http.open(f"{url}/completion", json.dumps(body).encode()) as response:
            events = [json.loads(line[5:]) for line in response if line.startswith(b"data:")]
        return int(events[-1].get("tokens_predicted", 0))

    def burst(prompts: list[list[int]], new_tokens: int) -> list[int]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(stream, prompts, [new_tokens] * len(prompts)))

    flags = f"--host 127.0.0.1 --port {port} -np 32 -c 16384 --cache-ram 0".split()
    with _serving([peers / "llama/bin/llama-server", "-m", gguf, *flags], ready):
        yield burst


@contextmanager
def openvino(peers: Path, folder: Path) -> Iterator[Burst]:
    """It pays for no RPC and streams nothing, which favours it."""
    command = [peers / "venv/bin/python", Path(__file__).with_name("openvino_worker.py"), folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def burst(prompts: list[list[int]], new_tokens: int) -> list[int]:
            assert worker.stdout is not None
            print(json.dumps([prompts, new_tokens]), file=worker.stdin, flush=True)
            return list(json.loads(worker.stdout.readline()))

        yield burst
