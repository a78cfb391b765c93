"""Sends one row's request, with retries. An error is the row's result only if the row caused it."""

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
from tokenwire._cli.summary_notes import overridden_note

_INTERNAL_ERROR_ATTEMPTS = 3
_INITIAL_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0
# A server that shuts down ends its open calls with one of these.
_SERVER_GONE_CODES = ("UNAVAILABLE", "CANCELLED")


class RowError(Exception):
    """An error that fails one row and lets the run go on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code, self.message = code, message


class Caller:
    def __init__(self, client: "tokenwire.AsyncClient", defaults: Defaults, wait_seconds: float) -> None:
        self._client, self._defaults, self._wait_seconds = client, defaults, wait_seconds
        self._noted: set[str] = set()

    async def answer(self, row: Row) -> Reply:
        """The row's reply. Raises RowError if the row is bad, and TokenwireError if the run has to stop."""
        try:
            reply = await self._generate(self._defaults.keywords_for(row))
        except (TypeError, ValueError) as error:
            raise RowError("BAD_ROW", str(error)) from None
        except TokenwireError as error:
            if await self._is_fault_of(row, error):
                raise RowError(error.code, str(error).removeprefix(f"{error.code}: ")) from None
            raise
        for name in reply.summary.overridden:
            self._note_once(overridden_note([name]))
        if reply.summary.usage.truncated_prompt_tokens:
            self._note_once("a prompt was truncated; see summary.usage in the results")
        if reply.summary.finish_reason in ("max_tokens", "context_full"):
            self._note_once("a reply was cut by a limit; see summary.finish_reason in the results")
        return reply

    async def _generate(self, keywords: dict[str, Any]) -> Reply:
        backoff, faults, give_up_at = _INITIAL_BACKOFF_SECONDS, 0, None
        while True:
            try:
                return await self._client.generate(n=None, **keywords)
            except OverloadedError as error:
                self._note_once("the server is full, so rows wait their turn")
                backoff, give_up_at = max(backoff, error.retry_delay), None
            except InternalError:
                faults += 1
                if faults == _INTERNAL_ERROR_ATTEMPTS:
                    raise
            except TokenwireError as error:
                give_up_at = give_up_at or time.monotonic() + self._wait_seconds
                if error.code not in _SERVER_GONE_CODES or time.monotonic() >= give_up_at:
                    raise
                self._note_once(f"the server went away; waiting up to {self._wait_seconds:g} s for it")
            # Jitter, or rows that were rejected together would retry together.
            await asyncio.sleep(backoff * random.uniform(1, 1.5))
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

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
        """Whether the flags cause the error: a trivial row gets it too, and so every row would."""
        if not any(name in (error.field or "") for name in self._defaults.options):
            return False
        try:
            async with self._client.stream(**self._defaults.keywords_for(Row(0, {"prompt": "Hi"}))) as stream:
                await anext(stream)
        except TokenwireError as other:
            return other.message == error.message
        return False

    def _note_once(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            terminal.note(message)
