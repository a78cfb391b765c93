"""What surrounds every gRPC call of ours: its key, its errors and its report."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from tokenwire_server.errors import InternalError, InvalidRequestError, RequestError
from tokenwire_server.observing.record import Record
from tokenwire_server.observing.reporter import Reporter
from tokenwire_server.request import MAX_LABEL_BYTES
from tokenwire_server.transport.keys import Keys
from tokenwire_server.transport.status import Context, abort, status_name

log = logging.getLogger(__name__)

_TRACE_HEADERS = ("traceparent", "tracestate")
# A caller's own timer cancels its call a little before ours would, as the timeout is rounded up on its way.
_SLACK_SECONDS, _SLACK_SHARE = 0.1, 0.01


def _why_it_left(context: Context, record: Record) -> str:
    left, slack = (
        context.time_remaining(),
        _SLACK_SECONDS + _SLACK_SHARE * (time.monotonic() - record.arrival),
    )
    return "DEADLINE_EXCEEDED" if left is not None and left < slack else "CANCELLED"


class Calls:
    def __init__(self, keys: Keys, reporter: Reporter) -> None:
        self._keys = keys
        self._reporter = reporter

    @asynccontextmanager
    async def open(
        self, context: Context, method: str, request_id: str = "", admin: bool = False
    ) -> AsyncIterator[Record]:
        """gRPC would send the text of an uncaught exception to the caller, so none gets past this."""
        headers = {name: str(value) for name, value in context.invocation_metadata() or ()}
        trace_headers = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        record = Record(method, request_id or uuid.uuid4().hex, trace_headers)
        failure: RequestError | None = None
        try:
            identify = self._keys.admin_caller if admin else self._keys.inference_caller
            record.caller = identify(headers.get("authorization", ""))
            yield record
        except RequestError as error:
            failure = error.with_traceback(None)  # or a cycle would keep the request until a collection
        except asyncio.CancelledError:
            record.status = _why_it_left(context, record)
            raise
        except grpc.aio.BaseError:
            # A write fails when the caller has gone, and then there is nobody to tell.
            record.status = _why_it_left(context, record)
        except Exception:
            failure = InternalError(record.request_id[:MAX_LABEL_BYTES])
            log.exception("request %r failed", failure.request_id)
        finally:
            if failure:
                record.status = status_name(failure)
                record.invalid_field = failure.field if isinstance(failure, InvalidRequestError) else ""
            self._reporter.report(record)
        if failure:
            await abort(context, failure)
