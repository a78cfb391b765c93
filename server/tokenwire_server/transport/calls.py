"""The wrapper around every call on any transport: authentication, memory, error mapping and reporting."""

import asyncio
import logging
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tokenwire_server.api.errors import (
    InternalError,
    InvalidRequestError,
    RequestError,
    UnavailableError,
    UnsupportedFieldError,
)
from tokenwire_server.api.limits import MAX_LABEL_BYTES
from tokenwire_server.serving.memory.buffers import Buffers
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.serving.telemetry.reporter import Reporter
from tokenwire_server.transport.keys import Keys

log = logging.getLogger(__name__)

_TRACE_HEADERS = ("traceparent", "tracestate")
_POLL_SECONDS = 0.01


class Calls:
    """The open calls of all ports."""

    def __init__(self, keys: Keys, reporter: Reporter, buffers: Buffers) -> None:
        self._keys = keys
        self._reporter = reporter
        self._buffers = buffers
        self._open: dict[int, Record] = {}
        self._cutting = False

    @contextmanager
    def open(
        self, method: str, headers: Mapping[str, str], peer: str, request_id: str = "", admin: bool = False
    ) -> Iterator[Record]:
        """Authenticate a call, yield its record and report its end. Read and write only within this.

        `peer` is HOST:PORT. Any failure leaves as a RequestError, whose text is safe to send to the caller.
        """
        trace_headers = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        record = Record(method, request_id or uuid.uuid4().hex, trace_headers, peer=peer)
        self._open[id(record)] = record
        try:
            identify = self._keys.admin_key_name if admin else self._keys.inference_key_name
            record.key_name = identify(headers)
            with record.reservation.open(self._buffers, record.principal), record.on_end:
                yield record
        except RequestError as error:
            record.status = error.status
            if isinstance(error, UnsupportedFieldError):
                record.invalid_field = "(unsupported)"
            elif isinstance(error, InvalidRequestError):
                record.invalid_field = error.field[:MAX_LABEL_BYTES]
            raise
        except asyncio.CancelledError:
            if record.status == "OK":  # the transport may have set DEADLINE_EXCEEDED
                record.status = "CANCELLED"
            raise
        except Exception:
            record.status = InternalError.status
            log.exception("request %r failed", record.request_id[:MAX_LABEL_BYTES])
            raise InternalError(record.request_id[:MAX_LABEL_BYTES]) from None
        finally:
            del self._open[id(record)]
            if self._cutting and record.status == "CANCELLED":  # the drain cut it off, not its caller
                record.status = UnavailableError.status
            self._reporter.report(record)

    async def drain(self, seconds: float) -> None:
        """Give open calls `seconds` to send their replies. A call cut off later is logged as UNAVAILABLE."""
        await self._wait_for([record for record in self._open.values() if record.received], seconds)
        self._cutting = True

    async def wait_until_reported(self, seconds: float) -> None:
        await self._wait_for(list(self._open.values()), seconds)

    async def _wait_for(self, records: list[Record], seconds: float) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while loop.time() < deadline and any(id(record) in self._open for record in records):
            await asyncio.sleep(_POLL_SECONDS)
