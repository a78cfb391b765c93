"""Sends calls at a fixed concurrency or at an arrival rate."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import tokenwire
from tokenwire._load.figures import Timeline

Call = Callable[[], Awaitable[Timeline]]


async def timed_stream(client: "tokenwire.AsyncClient", **request: Any) -> Timeline:
    """Streams one request and times its tokens. Errors are recorded, since rejections are a result too."""
    timeline = Timeline()
    try:
        async for chunk in client.stream(**request):
            timeline.note(len(chunk.token_ids))
    except tokenwire.TokenwireError as error:
        timeline.error = error.code
    return timeline


async def at_concurrency(calls: Sequence[Call], concurrency: int) -> list[Timeline]:
    """Runs a closed-loop load: each call starts when an earlier one ends."""
    slots = asyncio.Semaphore(concurrency)

    async def in_turn(call: Call) -> Timeline:
        async with slots:
            return await call()

    return await asyncio.gather(*map(in_turn, calls))


async def at_rate(calls: Sequence[Call], per_second: float, rng: random.Random) -> list[Timeline]:
    """Runs an open-loop load: calls arrive as a Poisson process, however far behind the server is."""
    started: list[asyncio.Future[Timeline]] = []
    due = time.perf_counter()
    for call in calls:
        await asyncio.sleep(due - time.perf_counter())
        started.append(asyncio.ensure_future(call()))
        due += rng.expovariate(per_second)
    return await asyncio.gather(*started)
