"""Lets the blocking client run asyncio code, also under a notebook's running event loop."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import grpc

from tokenwire._interrupts import unmasked_interrupts
from tokenwire._wire.status import cancelled_error, translated_errors

_Result = TypeVar("_Result")
# A signal that comes just before a wait begins does not end it, so no wait is longer than this.
_SIGNAL_CHECK_SECONDS = 0.1


def run_blocking(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Runs `work` on a thread of its own. A KeyboardInterrupt cancels it, and waits until it has ended."""
    abandoned: Future[None] = Future()

    async def main() -> _Result:
        task = asyncio.create_task(work)
        asyncio.wrap_future(abandoned).add_done_callback(lambda _: task.cancel())
        return await task

    with ThreadPoolExecutor(1, "tokenwire") as thread, unmasked_interrupts():
        try:
            outcome = thread.submit(asyncio.run, main())
            while not outcome.done():
                with suppress(TimeoutError):
                    outcome.exception(_SIGNAL_CHECK_SECONDS)
            return outcome.result()
        finally:
            abandoned.set_result(None)


async def response_of(call: "grpc.Future[_Result]") -> _Result:
    """Awaits a blocking channel's call. grpc.aio would do, but it logs errors once two event loops use it."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # a cancelled call may end after the loop
            loop.call_soon_threadsafe(ended.set)

    call.add_done_callback(wake)
    try:
        await ended.wait()
        if call.cancelled():
            raise cancelled_error()
        with translated_errors():
            return call.result()
    finally:
        call.cancel()
