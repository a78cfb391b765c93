"""A real model on the CPU beside an earlier commit: the bits of its replies, its speed, memory and start."""

import argparse
import json
import random
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import tokenwire
from benchmarks.engine.commits import OURS
from benchmarks.harness.random_adapter import save_random_adapter
from benchmarks.harness.results import Results, markdown
from benchmarks.harness.systems import SERVER, System, free_port, tokenwire_server
from benchmarks.harness.workload import measure

_QUANTIZATIONS = {"16-bit": "auto", "8-bit": "int8", "4-bit": "int4"}
_SAMPLINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 50},
    {"temperature": 1, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.1},
]
_QUESTIONS = ("Tell me about lighthouses.", "Repeat after me: one two three, one two three, one two three.")
_NEW_TOKENS = 48


@contextmanager
def _both(options: argparse.Namespace, *flags: str) -> Iterator[dict[str, tuple[System, str]]]:
    """Each commit's server, with its HTTP address."""
    with ExitStack() as stack:
        servers = {}
        for name, command in ((options.against, options.earlier), (OURS, SERVER)):
            address = f"127.0.0.1:{free_port()}"
            starting = tokenwire_server(options.model, f"--http-listen={address}", *flags, command=command)
            servers[name] = stack.enter_context(starting), address
        yield servers


def _over_grpc(address: str, adapter: str, question: str, sampling: dict[str, Any], scored: bool) -> object:
    request: dict[str, Any] = {
        "adapter": adapter,
        "max_new_tokens": _NEW_TOKENS,
        "top_logprobs": 3 if scored else None,
    }
    with tokenwire.Client(address) as client:
        chunks = [*client.stream(messages=[{"role": "user", "content": question}], **request | sampling)]
    tokens = [(chunk.token_ids, chunk.logprobs) for chunk in chunks]
    return "".join(chunk.text for chunk in chunks), [[x for each in tokens for x in each[n]] for n in (0, 1)]


def _over_http(address: str, adapter: str, question: str, sampling: dict[str, Any], scored: bool) -> object:
    body = {"model": adapter, "messages": [{"role": "user", "content": question}], "stream": True, **sampling}
    body |= {"max_tokens": _NEW_TOKENS} | ({"logprobs": True, "top_logprobs": 3} if scored else {})
    http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with http.open(f"http://{address}/v1/chat/completions", json.dumps(body).encode()) as response:
        choices = [
            c for line in response if line.startswith(b"data: {") for c in json.loads(line[6:])["choices"]
        ]
    logprobs = [entry for choice in choices for entry in (choice.get("logprobs") or {}).get("content") or ()]
    return "".join(choice["delta"].get("content") or "" for choice in choices), logprobs


def _same_bits(options: argparse.Namespace) -> str:
    save_random_adapter(lora := options.scratch / "lora", options.model, rank=16)
    samplings = [each | {"seed": random.Random(n).getrandbits(53)} for n, each in enumerate(_SAMPLINGS)]
    cases = [*product(("", "lora"), _QUESTIONS, samplings, (False, True))]
    with _both(options, f"--adapter=lora={lora}") as servers, ThreadPoolExecutor(2 * len(cases)) as pool:
        earlier, ours = (
            [
                pool.submit(ask, address, *case)
                for ask, address in ((_over_grpc, server.address), (_over_http, http_address))
                for case in cases
            ]
            for server, http_address in servers.values()
        )
        if differing := sum(a.result() != b.result() for a, b in zip(earlier, ours, strict=True)):
            raise SystemExit(f"{differing} of {len(ours)} replies differ from those of {options.against}")
    return f"All {len(ours)} streamed replies have the text, tokens and logprobs of {options.against}."


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    yield _same_bits(options)
    rates, costs, ratios = Results("tokens/s"), Results("cost"), []
    for width, kind in _QUANTIZATIONS.items():
        flags = ("--runner=native", f"--quantize={kind}", "--speculation=off")
        with _both(options, *flags):  # so that the start that is timed has its comparison cached
            pass
        with _both(options, *flags) as servers:
            rows = {f"{width}, {name}": server for name, (server, _) in servers.items()}
            measure({row: server.burst for row, server in rows.items()}, options, rates)
            for row, server in rows.items():
                costs.add(row, "memory, MB", server.memory() / 1e6)
                costs.add(row, "start-up, s", server.start_seconds)
        earlier, ours = rows
        ratios.append(
            [width, *(f"{rates.paired_ratio((ours, c), (earlier, c)):.2f}x" for c in rates.columns)]
        )
    yield from (rates, markdown([[f"over {options.against}", *rates.columns], *ratios]), costs)
