"""`generate(n=...)`, which both clients run on asyncio."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from tokenwire._endpoint import Stubs
from tokenwire._results import Reply
from tokenwire._wire.responses import to_reply
from tokenwire.v1 import inference_pb2 as pb

_MOST_AT_ONCE = 128  # as over HTTP


async def replies_to(
    requests: list[pb.GenerateRequest],
    stubs: Stubs,
    call: Callable[[Any, object, float | None], Awaitable[Any]],
    seconds: float | None,
) -> list[Reply]:
    """No more calls are open than the server has slots. The first error cancels the rest."""
    started = time.monotonic()

    def seconds_left() -> float | None:
        return None if seconds is None else max(0, seconds - (time.monotonic() - started))

    limits = (await call(stubs.inference.GetModelInfo, pb.GetModelInfoRequest(), seconds)).limits
    slots = asyncio.Semaphore(min(_MOST_AT_ONCE, limits.max_running + limits.max_queued))

    async def reply_to(request: pb.GenerateRequest) -> Reply:
        await slots.acquire()
        reply = to_reply(await call(stubs.inference.Generate, request, seconds_left()))
        slots.release()  # not after an error, which would start another call
        return reply

    tasks = [asyncio.create_task(reply_to(request)) for request in requests]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
