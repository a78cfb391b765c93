"""The handler of `POST /v1/responses`."""

import time
from contextlib import aclosing
from itertools import count

from tokenwire_server.api.errors import RequestError
from tokenwire_server.api.reply import Summary, Usage
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.body.base import Json
from tokenwire_server.transport.http.errors import status_of
from tokenwire_server.transport.http.http_call import HttpCall
from tokenwire_server.transport.http.models import Models
from tokenwire_server.transport.http.notes import notes_on
from tokenwire_server.transport.http.replies import Replies
from tokenwire_server.transport.http.responses.body import ResponseBody
from tokenwire_server.transport.http.responses.output import OutputWriter
from tokenwire_server.transport.http.route import Route

_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesApi:
    def __init__(self, models: Models, replies: Replies) -> None:
        self._models = models
        self._replies = replies

    def routes(self) -> list[Route]:
        return [Route("POST /v1/responses", "Create a response", self.create, [ResponseBody])]

    async def create(self, call: HttpCall, record: Record) -> None:
        body = await call.body(ResponseBody.read)
        model = self._models.find(body.model)
        parsed = await record.reservation.convert(body.parsed)
        output = OutputWriter(body.toolbox.callees)
        begun: Json = {
            "id": f"resp_{record.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": output.status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **body.echoed(),
        }

        def ended(summary: Summary) -> Json:
            return begun | {
                "status": output.status,
                "output": output.items,
                "incomplete_details": None
                if output.status == "completed"
                else {"reason": "max_output_tokens"},
                "usage": _usage(summary.usage),
                "tokenwire": notes_on(summary, call.ignored_fields) | body.toolbox.notes(),
            }

        if not body.stream:
            (reply,) = await self._replies.whole(parsed, model, record)
            assert reply.summary
            output.add(reply)
            await call.reply(ended(reply.summary))
            return

        numbers = count()
        # These events wait for the first chunk, so that a refusal still has its own HTTP status.
        opening: list[Json] = [
            {"type": f"response.{step}", "response": begun} for step in ("created", "in_progress")
        ]

        async def send(events: list[Json]) -> None:
            for event in events:
                await call.event(event | {"sequence_number": next(numbers)})

        try:
            async with aclosing(self._replies.stream(parsed, model, record)) as stream:
                async for _, chunk in stream:
                    events, opening = opening + output.add(chunk), []
                    if chunk.summary:
                        events.append({"type": f"response.{output.status}", "response": ended(chunk.summary)})
                    await send(events)
        except RequestError as error:
            if not opening:  # the usual error event follows, on which OpenAI's clients raise
                failed = begun | {"status": "failed", "output": output.items, "error": _failure(error)}
                await send([{"type": "response.failed", "response": failed}])
            raise


def _failure(error: RequestError) -> Json:
    """Codex retries by the code."""
    return {"code": _FAILURE_CODES.get(status_of(error), "server_error"), "message": str(error)}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        # OpenAI counts cache writes to bill them.
        "input_tokens_details": {"cached_tokens": usage.cached_prompt_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
