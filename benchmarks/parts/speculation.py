"""One stream with and without speculation, on a task that copies its prompt and on tasks that do not."""

import argparse
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import tokenwire
from benchmarks.harness.results import Results
from benchmarks.harness.systems import tokenwire_server
from benchmarks.parts.divergence import TEXT

# A 3% difference is within the noise of a few rounds.
_ROUNDS_FACTOR = 5


def _tasks() -> dict[str, dict[str, Any]]:
    passage = TEXT.read_text(encoding="utf-8").split("\n\n")[0].replace("\n", " ")
    question = {"role": "user", "content": "Write a story about a clockmaker who moves to a new town."}
    return {
        # Raw text, because a small model does not follow an order to repeat.
        "copying a passage": {"prompt": f"Draft:\n{passage}\n\nFair copy:\n{passage[:24]}", "temperature": 0},
        "a story, sampled": {"messages": [question], "temperature": 0.7, "seed": 1},
        "a story, greedy": {"messages": [question], "temperature": 0, "repetition_penalty": 1.2},
    }


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    results = Results("tokens/s, prefill included")
    with ExitStack() as stack:
        clients = {}
        for mode in ("off", "auto"):
            server = stack.enter_context(tokenwire_server(options.model, "--speculation", mode))
            clients[mode] = stack.enter_context(tokenwire.Client(server.address))
            clients[mode].generate("Warm up.", max_new_tokens=16)
        for task, request in _tasks().items():
            for _ in range(options.rounds * _ROUNDS_FACTOR):
                replies = []
                for mode, client in clients.items():
                    started = time.perf_counter()
                    chunks = client.stream(**request, max_new_tokens=128, cache_salt=uuid.uuid4().hex)
                    replies.append([token_id for chunk in chunks for token_id in chunk.token_ids])
                    results.add(task, mode, len(replies[-1]) / (time.perf_counter() - started))
                if replies[0] != replies[1]:
                    raise SystemExit(f"speculation changed the reply to {task}")
    gains = [f"{results.paired_ratio((task, 'auto'), (task, 'off')):.2f}x ({task})" for task in _tasks()]
    yield from (results, f"Speculation gives {', '.join(gains)}.")
