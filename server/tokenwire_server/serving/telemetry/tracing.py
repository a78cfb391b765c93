"""OpenTelemetry spans. Only --otlp-endpoint imports this, since its packages are an extra."""

import os
import time

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokenwire_server.serving.telemetry.record import Record

# The export timeout, which is also how long an unreachable collector delays the exit.
_EXPORT_SECONDS = 2
_SERVER_FAULTS = ("INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED")
_ADAPTER_METHODS = ("LoadAdapter", "UnloadAdapter", "ListAdapters", "ReloadModel", "SetPaused")


def _standard_attributes(record: Record) -> dict[str, str]:
    """The call in OpenTelemetry's semantic conventions, by which tracing tools group and chart spans."""
    error = {"error.type": record.status} if record.status in _SERVER_FAULTS else {}
    verb, _, route = record.method.partition(" ")
    if route:
        return {"http.request.method": verb, "http.route": route, **error}
    service = "AdapterService" if record.method in _ADAPTER_METHODS else "InferenceService"
    return {
        "rpc.system.name": "grpc",
        "rpc.method": f"tokenwire.v1.{service}/{record.method}",
        "rpc.status_code": record.status,
        **error,
    }


class Tracing:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "tokenwire"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("tokenwire")

    def write_spans(self, record: Record) -> str:
        """Emit a finished call's spans, as children of the caller's span. Returns the trace id."""
        clock_offset = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return int((moment + clock_offset) * 1e9)

        own_attributes = {f"tokenwire.{name}": value for name, value in record.metadata().items()}
        call = self._tracer.start_span(
            record.method,
            TraceContextTextMapPropagator().extract(record.trace_headers),
            SpanKind.SERVER,
            {**_standard_attributes(record), **own_attributes},
            start_time=nanoseconds(record.arrival),
        )
        if record.status in _SERVER_FAULTS:
            call.set_status(StatusCode.ERROR, record.status)
        if record.summary:
            timings = record.summary.timings
            ends = (timings.queue_seconds, timings.first_token_seconds, timings.total_seconds)
            for name, start, end in zip(("queue", "prefill", "decode"), (0, *ends), ends, strict=False):
                phase = self._tracer.start_span(
                    name, set_span_in_context(call), start_time=nanoseconds(record.arrival + start)
                )
                phase.end(nanoseconds(record.arrival + end))
        call.end()
        return format_trace_id(call.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()
