"""The gRPC ports: one for inference, health and reflection, and an optional one for health alone."""

import asyncio

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenwire.v1 import adapters_pb2, adapters_pb2_grpc, inference_pb2, inference_pb2_grpc
from tokenwire_server.api.errors import ListenError
from tokenwire_server.api.limits import MAX_REQUEST_BYTES
from tokenwire_server.config.settings import Config
from tokenwire_server.serving.service import Service
from tokenwire_server.transport.calls import Calls
from tokenwire_server.transport.grpc.adapters import AdapterServicer
from tokenwire_server.transport.grpc.inference import InferenceServicer
from tokenwire_server.transport.tls import Certificates

_INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
# Otherwise a second server would bind the same port without an error.
_OWN_PORT = ("grpc.so_reuseport", 0)
_OPTIONS = [
    _OWN_PORT,
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # A queued call is silent for long, and by default a client's keepalive pings would end it.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
    # Detects dead peers, and ends their calls.
    ("grpc.keepalive_time_ms", 60_000),
]
_HEALTH_OPTIONS = [_OWN_PORT, ("grpc.max_receive_message_length", 1024)]
# Lets the last writes out. An open health Watch uses all of it, so it is short.
_STOP_GRACE_SECONDS = 1.0


def _listen(server: grpc.aio.Server, address: str, certificates: Certificates | None = None) -> str:
    try:
        if certificates:
            port = server.add_secure_port(address, certificates.grpc_credentials())
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise ListenError(address) from None
    return f"{address.rpartition(':')[0]}:{port}"


class GrpcServer:
    def __init__(
        self, service: Service, config: Config, calls: Calls, certificates: Certificates | None
    ) -> None:
        options = list(_OPTIONS)
        if config.max_connection_seconds:  # open calls still finish
            options.append(("grpc.max_connection_age_ms", 1000 * config.max_connection_seconds))
        server = grpc.aio.server(options=options)
        self._servers = [server]
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(InferenceServicer(service, calls), server)
        names = [_INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        if config.admin_key_file:
            servicer = AdapterServicer(service, calls, config)
            adapters_pb2_grpc.add_AdapterServiceServicer_to_server(servicer, server)
            names.append(adapters_pb2.DESCRIPTOR.services_by_name["AdapterService"].full_name)
        reflection.enable_server_reflection(names, server)
        self.address = _listen(server, config.listen, certificates)

        self.health_address = ""
        if config.health_listen:
            self._servers.append(grpc.aio.server(options=_HEALTH_OPTIONS))
            self.health_address = _listen(self._servers[-1], config.health_listen)
        self._health = health.aio.HealthServicer()
        for server in self._servers:
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)

    async def start(self) -> None:
        await self.report(ready=False, alive=True)  # the health servicer starts as SERVING
        for server in self._servers:
            await server.start()

    async def report(self, ready: bool, alive: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        changes = [
            asyncio.create_task(self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING))
            for name, serving in (("", ready), (_INFERENCE, ready), ("liveness", alive))
        ]
        # A change waits for every watcher, and one that does not read must not hold up the drain.
        await asyncio.wait(changes, timeout=_STOP_GRACE_SECONDS)

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop(_STOP_GRACE_SECONDS) for server in self._servers))
