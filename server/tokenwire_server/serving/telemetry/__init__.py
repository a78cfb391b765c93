"""The request log, Prometheus metrics and OpenTelemetry spans."""
