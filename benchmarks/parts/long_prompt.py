"""A long prompt: its first token, the tokens after it, its prefix hit, and what it does to other streams."""

import argparse
import asyncio
from collections.abc import Iterator
from contextlib import suppress

import tokenwire
from benchmarks.harness.results import Results
from benchmarks.harness.systems import GREEDY
from benchmarks.harness.workload import complete, decode_rate, new_prompts
from benchmarks.parts.contest import contestants
from tokenwire._load.driver import timed_stream
from tokenwire._load.figures import Timeline

_BYSTANDERS = 4


async def _longest_pause(address: str, prompt: list[int]) -> float:
    """The longest wait of a stream that was already running, until the prompt's first token and one more."""
    async with tokenwire.AsyncClient(address) as client:
        timelines = [Timeline() for _ in range(_BYSTANDERS)]

        async def stand_by(timeline: Timeline) -> None:
            async for chunk in client.stream(token_ids=new_prompts(1, 16)[0], max_new_tokens=2000, **GREEDY):
                timeline.note(len(chunk.token_ids))

        streams = asyncio.gather(*map(stand_by, timelines))
        while not (streams.done() or all(timeline.tokens for timeline in timelines)):
            await asyncio.sleep(0.01)
        if (await timed_stream(client, token_ids=prompt, max_new_tokens=2, **GREEDY)).error or streams.done():
            raise SystemExit("a stream ended before the long prompt was through")
        streams.cancel()
        with suppress(asyncio.CancelledError):
            await streams
    return max(gap for timeline in timelines for gap in timeline.gaps)


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    length, new_tokens = options.long_prompt_tokens, options.new_tokens
    results = Results(f"{length}-token prompt")
    for bits in options.bits:
        with contestants(options.model, options, bits, 1, 2 * length, time_each_token=True) as systems:
            for system in systems.values():
                system.burst(new_prompts(1, length // 4), 4)  # warm-up
            for _ in range(options.rounds):
                prompts = new_prompts(1, length)
                for name, system in systems.items():
                    (timeline,) = complete(system.burst, prompts, new_tokens)
                    results.add(name, "first token, ms", 1000 * timeline.first_token_seconds)
                    results.add(name, "then tokens/s", decode_rate(timeline))
                    if system.address:
                        (again,) = complete(system.burst, prompts, 1)
                        results.add(name, "from the prefix cache, ms", 1000 * again.first_token_seconds)
                        pause = asyncio.run(_longest_pause(system.address, new_prompts(1, length)[0]))
                        results.add(name, "others' longest pause, ms", 1000 * pause)
    yield results
