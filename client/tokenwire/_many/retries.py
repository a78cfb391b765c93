"""Repeats the calls of a long run while the server is full or away."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tokenwire._errors import InternalError, OverloadedError, TokenwireError

_Result = TypeVar("_Result")
_INTERNAL_ERROR_ATTEMPTS = 3
_INITIAL_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0
# A server that shuts down ends its open calls with one of these.
_SERVER_GONE_CODES = ("UNAVAILABLE", "CANCELLED")


class Retries:
    def __init__(self, wait_seconds: float, note: Callable[[str], None]) -> None:
        self._wait_seconds, self._note = wait_seconds, note
        self._noted: set[str] = set()

    async def call(self, attempt: Callable[[], Awaitable[_Result]]) -> _Result:
        backoff, faults, give_up_at = _INITIAL_BACKOFF_SECONDS, 0, None
        while True:
            try:
                return await attempt()
            except OverloadedError as error:
                self.note_once("the server is full, so rows wait their turn")
                backoff, give_up_at = max(backoff, error.retry_delay), None
            except InternalError:
                faults += 1
                if faults == _INTERNAL_ERROR_ATTEMPTS:
                    raise
            except TokenwireError as error:
                give_up_at = give_up_at or time.monotonic() + self._wait_seconds
                if error.code not in _SERVER_GONE_CODES or time.monotonic() >= give_up_at:
                    raise
                self.note_once(f"the server went away; waiting up to {self._wait_seconds:g} s for it")
            # Add jitter, so that rows that were rejected together do not retry together.
            await asyncio.sleep(backoff * random.uniform(1, 1.5))
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def note_once(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            self._note(message)
