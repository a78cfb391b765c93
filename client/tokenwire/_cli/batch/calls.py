"""Makes the call of one row. An error is kept as the row's result only if the row is to blame."""

import asyncio
import random
import time
from typing import Any

import tokenwire
from tokenwire import (
    InternalError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    Reply,
    TokenwireError,
    UnavailableError,
)
from tokenwire._cli import terminal
from tokenwire._cli.batch.rows import Defaults, Row

_ATTEMPTS_AT_A_FAULT = 3
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0
# A server that is stopped ends its open calls with either.
_GONE = ("UNAVAILABLE", "CANCELLED")


class RowError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code, self.message = code, message


class Caller:
    def __init__(self, client: "tokenwire.AsyncClient", defaults: Defaults, wait_seconds: float) -> None:
        self._client, self._defaults, self._wait_seconds = client, defaults, wait_seconds
        self._told: set[str] = set()

    async def answer(self, row: Row) -> Reply:
        """Raises RowError if the row is bad, and TokenwireError if the run has to stop."""
        try:
            reply = await self._generate(self._defaults.keywords_for(row))
        except (TypeError, ValueError) as error:
            raise RowError("BAD_ROW", str(error)) from None
        except TokenwireError as error:
            if await self._is_fault_of(row, error):
                raise RowError(error.code, str(error).removeprefix(f"{error.code}: ")) from None
            raise
        for name in reply.summary.overridden:
            self._tell_once(f"the server used its fixed value for {name}")
        if reply.summary.usage.truncated_prompt_tokens:
            self._tell_once("a prompt was truncated; see summary.usage in the results")
        if reply.summary.finish_reason in ("max_tokens", "context_full"):
            self._tell_once("a reply was cut by a limit; see summary.finish_reason in the results")
        return reply

    async def _generate(self, keywords: dict[str, Any]) -> Reply:
        pause, faults, give_up_at = _FIRST_PAUSE_SECONDS, 0, None
        while True:
            try:
                return await self._client.generate(**keywords)
            except OverloadedError as error:
                self._tell_once("the server is full, so rows wait their turn")
                pause, give_up_at = max(pause, error.retry_delay), None
            except InternalError:
                faults += 1
                if faults == _ATTEMPTS_AT_A_FAULT:
                    raise
            except TokenwireError as error:
                give_up_at = give_up_at or time.monotonic() + self._wait_seconds
                if error.code not in _GONE or time.monotonic() >= give_up_at:
                    raise
                self._tell_once(f"the server went away; waiting up to {self._wait_seconds:g} s for it")
            # At random, or the rows that were refused together would come back together.
            await asyncio.sleep(pause * random.uniform(1, 1.5))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _is_fault_of(self, row: Row, error: TokenwireError) -> bool:
        match error:
            case NotFoundError():
                return row.fields.get("adapter") is not None
            case InvalidRequestError():
                return not await self._are_flags_refused(error)
            case InternalError():
                if not await self._client.health():
                    raise UnavailableError("UNAVAILABLE", f"it is not ready, after {error}")
                return True
        return False

    async def _are_flags_refused(self, error: InvalidRequestError) -> bool:
        """Whether a row with nothing of its own gets the same error, as every row then would."""
        if not any(name in (error.field or "") for name in self._defaults.options):
            return False
        try:
            async with self._client.stream(**self._defaults.keywords_for(Row(0, {"prompt": "Hi"}))) as stream:
                await anext(stream)
        except TokenwireError as other:
            return other.message == error.message
        return False

    def _tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            terminal.note(message)
