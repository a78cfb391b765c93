"""Reports each finished call: in the metrics, in a span and in one JSON log line."""

import json
import logging
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from tokenwire_server.api.errors import StartupError
from tokenwire_server.serving.telemetry.metrics import Metrics
from tokenwire_server.serving.telemetry.record import Record

if TYPE_CHECKING:
    from tokenwire_server.serving.telemetry.tracing import Tracing

request_log = logging.getLogger("tokenwire_server.requests")


def _start_tracing(endpoint: str) -> "Tracing":
    try:
        from tokenwire_server.serving.telemetry.tracing import Tracing
    except ImportError:
        raise StartupError("--otlp-endpoint needs tokenwire's [otel] extra, which is not installed") from None
    return Tracing(endpoint)


class Reporter:
    def __init__(self, metrics: Metrics, otlp_endpoint: str | None) -> None:
        self._metrics = metrics
        self._tracing = _start_tracing(otlp_endpoint) if otlp_endpoint else None

    def report(self, record: Record) -> None:
        self._metrics.note_end(record)
        line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), **record.metadata()}
        if self._tracing:
            line["trace_id"] = self._tracing.write_spans(record)
        request_log.info("%s", json.dumps(line))

    def close(self) -> None:
        """Flush the remaining spans. This may block."""
        if self._tracing:
            self._tracing.close()
