"""The gRPC port: inference, health and reflection."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenwire.v1 import adapters_pb2, adapters_pb2_grpc, inference_pb2, inference_pb2_grpc
from tokenwire_server.config.settings import Config
from tokenwire_server.errors import StartupError
from tokenwire_server.service import Service
from tokenwire_server.transport.adapters import AdapterServicer
from tokenwire_server.transport.inference import InferenceServicer

_INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
_MAX_REQUEST_BYTES = 16 * 2**20
_OPTIONS = [
    # Otherwise a second server shares the port in silence.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", _MAX_REQUEST_BYTES),
    # A queued call is silent for long, and by default a client's keepalive pings would end it.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
]
# Lets the last writes out. An open health Watch uses all of it, so it is short.
_STOP_GRACE_SECONDS = 1.0


class GrpcServer:
    def __init__(self, service: Service, config: Config) -> None:
        listen = config.listen
        self._server = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(InferenceServicer(service), self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [_INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        if config.admin_key_file:
            servicer = AdapterServicer(service, config)
            adapters_pb2_grpc.add_AdapterServiceServicer_to_server(servicer, self._server)
            names.append(adapters_pb2.DESCRIPTOR.services_by_name["AdapterService"].full_name)
        reflection.enable_server_reflection(names, self._server)
        try:
            port = self._server.add_insecure_port(listen)
        except RuntimeError:
            raise StartupError(f"cannot listen on {listen}: it is in use, or not this machine's") from None
        self.address = f"{listen.rpartition(':')[0]}:{port}"

    async def start(self) -> None:
        await self.report(ready=False)  # the health servicer starts as SERVING
        await self._server.start()

    async def report(self, ready: bool, alive: bool = True) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name, serving in (("", ready), (_INFERENCE, ready), ("liveness", alive)):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self) -> None:
        await self._server.stop(_STOP_GRACE_SECONDS)
