"""A larger model with and without the small one as its --draft-model, on varied chat prompts."""

import argparse
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack

import tokenwire
from benchmarks.harness.results import Results, streams_column
from benchmarks.harness.systems import tokenwire_server
from benchmarks.harness.workload import measure

_QUESTIONS = {
    "advice": "My bread comes out dense every time. What should I change?",
    "code": "Write a Python function that merges two sorted lists, and explain it.",
    "facts": "Why does the Moon always show us the same side?",
    "letter": "Write a short email to my landlord about a leaking tap.",
    "story": "Write a story about a clockmaker who moves to a new town.",
    "sums": "A train covers 210 km in 3 hours. How long does it need for 350 km? Show the steps.",
}
_MODES = ("alone", "with a draft model")


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    chats, bursts = Results("tokens/s, one greedy stream"), Results("tokens/s")
    with ExitStack() as stack:
        systems = {
            mode: stack.enter_context(tokenwire_server(options.larger_model, *flags))
            for mode, flags in zip(_MODES, ((), ("--draft-model", options.model)), strict=True)
        }
        clients = {mode: stack.enter_context(tokenwire.Client(s.address)) for mode, s in systems.items()}
        for task, question in _QUESTIONS.items():
            replies = []
            for mode, client in clients.items():
                started = time.perf_counter()
                reply = client.generate(
                    messages=[{"role": "user", "content": question}],
                    temperature=0,
                    max_new_tokens=options.new_tokens,
                    cache_salt=uuid.uuid4().hex,
                )
                chats.add(task, mode, len(reply.token_ids) / (time.perf_counter() - started))
                replies.append(reply.token_ids)
            if replies[0] != replies[1]:
                raise SystemExit(f"the draft model changed the reply to {task}")
        # An eighth of the lengths, or a round would take minutes.
        streams = max(options.streams)
        lengths = {"prompt_tokens": options.prompt_tokens // 8, "new_tokens": options.new_tokens // 8}
        short = argparse.Namespace(**vars(options) | lengths | {"streams": [streams]})
        measure({mode: system.burst for mode, system in systems.items()}, short, bursts)
    alone, drafted = (sum(1 / chats.median(task, mode) for task in _QUESTIONS) for mode in _MODES)
    column = streams_column(streams)
    loaded = bursts.paired_ratio((_MODES[1], column), (_MODES[0], column))
    yield from (
        chats,
        bursts,
        f"It gives {alone / drafted:.2f}x at one stream, and {loaded:.2f}x at {streams}.",
    )
