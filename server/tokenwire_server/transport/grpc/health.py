"""The servicer of grpc.health.v1.Health."""

from typing import Any

from grpc_health.v1 import health, health_pb2

from tokenwire_server.transport.grpc.status import Context


class HealthServicer(health.aio.HealthServicer):
    """gRPC's own servicer, with the `List` that its protocol has and it lacks."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self._names = names

    async def List(self, _: object, context: Context) -> Any:
        statuses = {
            name: await self.Check(health_pb2.HealthCheckRequest(service=name), context)
            for name in self._names
        }
        # Older versions of the package have neither this message nor the method.
        return health_pb2.HealthListResponse(statuses=statuses)  # type: ignore[attr-defined]
