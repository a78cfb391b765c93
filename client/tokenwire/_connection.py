"""What the sync and async clients share: stubs and timeouts."""

from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc

from tokenwire._values import as_double
from tokenwire.v1 import adapters_pb2_grpc, inference_pb2_grpc

# About 30 years. A much later deadline overflows inside gRPC and passes at once.
_ENDLESS_SECONDS = 1e9


class Stubs:
    def __init__(self, channel: grpc.Channel | grpc.aio.Channel) -> None:
        self.inference = inference_pb2_grpc.InferenceServiceStub(channel)
        self.adapters = adapters_pb2_grpc.AdapterServiceStub(channel)
        self.health: Any = health_pb2_grpc.HealthStub(channel)


def timeout_seconds(timeout: object, default: float | None = None) -> float | None:
    """The timeout to give gRPC, where None is no limit."""
    if timeout is None:
        return default
    seconds = as_double("timeout", timeout)
    if not seconds >= 0:
        raise ValueError(f"timeout must be at least 0 seconds, not {seconds}")
    return seconds if seconds < _ENDLESS_SECONDS else None
