"""The wrapper around every call on any transport: authentication, error mapping and reporting."""

import asyncio
import logging
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tokenwire_server.api.errors import InternalError, InvalidRequestError, RequestError
from tokenwire_server.api.limits import MAX_LABEL_BYTES
from tokenwire_server.serving.record import Record
from tokenwire_server.serving.reporter import Reporter
from tokenwire_server.transport.keys import Keys

log = logging.getLogger(__name__)

_TRACE_HEADERS = ("traceparent", "tracestate")


class Calls:
    def __init__(self, keys: Keys, reporter: Reporter) -> None:
        self._keys = keys
        self._reporter = reporter

    @contextmanager
    def open(
        self, method: str, headers: Mapping[str, str], request_id: str, admin: bool = False
    ) -> Iterator[Record]:
        """Authenticate a call, yield its record and report its end.

        Any failure leaves as a RequestError, whose text is safe to send to the caller.
        """
        trace_headers = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        record = Record(method, request_id or uuid.uuid4().hex, trace_headers)
        try:
            identify = self._keys.admin_caller if admin else self._keys.inference_caller
            record.caller = identify(headers.get("authorization", ""))
            yield record
        except RequestError as error:
            record.status = error.status
            record.invalid_field = (
                error.field[:MAX_LABEL_BYTES] if isinstance(error, InvalidRequestError) else ""
            )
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
            self._reporter.report(record)
