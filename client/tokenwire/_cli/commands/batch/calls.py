"""Sends rows' requests, with retries. An error is a row's result only if the row caused it."""

from collections.abc import Sequence

import tokenwire
from tokenwire import InternalError, InvalidRequestError, NotFoundError, TokenwireError, UnavailableError
from tokenwire._cli import terminal
from tokenwire._cli.commands.batch.tasks import Job, Result, Task
from tokenwire._cli.rows.row import Row
from tokenwire._cli.terminal.summary_notes import overridden_note
from tokenwire._many.retries import Retries


class Caller:
    def __init__(self, client: "tokenwire.AsyncClient", task: Task, wait_seconds: float) -> None:
        self._client, self._task = client, task
        self._retries = Retries(wait_seconds, terminal.note)

    async def answer(self, jobs: Sequence[Job]) -> list[Result]:
        """Each job's answer or `error`. Raises TokenwireError if the run has to stop."""
        try:
            results = await self._retries.call(lambda: self._task.call(self._client, jobs))
        except (TypeError, ValueError, InvalidRequestError, NotFoundError, InternalError) as error:
            if half := len(jobs) // 2:  # one row fails a whole call, so find it
                return await self.answer(jobs[:half]) + await self.answer(jobs[half:])
            if not isinstance(error, TokenwireError):
                return [{"error": {"code": "BAD_ROW", "message": str(error)}}]
            if not await self._is_fault_of(jobs[0].row, error):
                raise
            return [{"error": {"code": error.code, "message": str(error).removeprefix(f"{error.code}: ")}}]
        return [self._noted(result) for result in results]

    def _noted(self, result: Result) -> Result:
        """The result, with its summary as a mapping. Says once what a user should know of it."""
        summary = result["summary"] if isinstance(result["summary"], dict) else vars(result["summary"])
        for name in summary["overridden"]:
            self._retries.note_once(overridden_note([name]))
        if result.get("truncated_tokens"):
            self._retries.note_once("an input was truncated; see truncated_tokens in the results")
        if "usage" in summary and summary["usage"].truncated_prompt_tokens:
            self._retries.note_once("a prompt was truncated; see summary.usage in the results")
        if summary.get("finish_reason") in ("max_tokens", "context_full"):
            self._retries.note_once("a reply was cut by a limit; see summary.finish_reason in the results")
        return result | {"summary": summary}

    async def _is_fault_of(self, row: Row, error: TokenwireError) -> bool:
        if isinstance(error, NotFoundError):
            return row.fields.get("adapter") is not None
        if isinstance(error, InvalidRequestError):
            return not await self._are_flags_refused(error)
        if not await self._client.health():
            raise UnavailableError("UNAVAILABLE", f"it is not ready, after {error}")
        return True

    async def _are_flags_refused(self, error: InvalidRequestError) -> bool:
        """Whether the flags cause the error: a trivial row gets it too, and so every row would."""
        defaults = self._task.defaults
        if not any(name in (error.field or "") for name in defaults.options):
            return False
        hello = [{"role": "user", "content": "Hi"}]
        name = defaults.columns.prompt or "prompt"
        row = Row(0, {name: {"messages": hello, "token_ids": [0]}.get(name, "Hi")})
        try:
            await self._task.probe(self._client, row)
        except TokenwireError as other:
            return other.message == error.message
        except ValueError:  # the flags do not fit so plain a row
            pass
        return False
