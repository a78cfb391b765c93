"""Sends one row's request, with retries. An error is the row's result only if the row caused it."""

import tokenwire
from tokenwire import (
    InternalError,
    InvalidRequestError,
    NotFoundError,
    Reply,
    TokenwireError,
    UnavailableError,
)
from tokenwire._cli import terminal
from tokenwire._cli.rows.row import Defaults, Row
from tokenwire._cli.terminal.summary_notes import overridden_note
from tokenwire._many.retries import Retries


class RowError(Exception):
    """An error that fails one row and lets the run go on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code, self.message = code, message


class Caller:
    def __init__(self, client: "tokenwire.AsyncClient", defaults: Defaults, wait_seconds: float) -> None:
        self._client, self._defaults = client, defaults
        self._retries = Retries(wait_seconds, terminal.note)

    async def answer(self, row: Row) -> Reply:
        """The row's reply. Raises RowError if the row is bad, and TokenwireError if the run has to stop."""
        try:
            keywords = self._defaults.keywords_for(row)
            reply = await self._retries.call(lambda: self._client.generate(n=None, **keywords))
        except (TypeError, ValueError) as error:
            raise RowError("BAD_ROW", str(error)) from None
        except TokenwireError as error:
            if await self._is_fault_of(row, error):
                raise RowError(error.code, str(error).removeprefix(f"{error.code}: ")) from None
            raise
        for name in reply.summary.overridden:
            self._retries.note_once(overridden_note([name]))
        if reply.summary.usage.truncated_prompt_tokens:
            self._retries.note_once("a prompt was truncated; see summary.usage in the results")
        if reply.summary.finish_reason in ("max_tokens", "context_full"):
            self._retries.note_once("a reply was cut by a limit; see summary.finish_reason in the results")
        return reply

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
