"""Runs a call for each item, several at once, and hands over the results in order."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from itertools import islice
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# Bounds the read-ahead past a slow item, since a kill loses the finished results queued behind it.
_ITEMS_AHEAD_PER_CALL = 16


async def run_in_order(
    items: Iterable[_Item],
    call: Callable[[_Item], Awaitable[_Result]],
    concurrency: int,
    record: Callable[[_Result], None],
) -> None:
    """An error is raised once the results before it are recorded, and cancels the calls after it."""
    slots = asyncio.Semaphore(concurrency)

    async def result_of(item: _Item) -> _Result:
        async with slots:
            return await call(item)

    tasks = (asyncio.create_task(result_of(item)) for item in items)
    started = deque(islice(tasks, concurrency * _ITEMS_AHEAD_PER_CALL))
    try:
        while started:
            record(await started.popleft())
            started.extend(islice(tasks, 1))
    finally:
        for task in started:
            task.cancel()
        await asyncio.gather(*started, return_exceptions=True)
