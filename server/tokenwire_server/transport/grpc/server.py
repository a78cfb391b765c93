"""The gRPC ports: one for inference, health and reflection, and an optional one for health alone."""

import asyncio
import logging

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tokenwire.v1 import adapters_pb2, inference_pb2
from tokenwire_server.api import limits
from tokenwire_server.api.errors import ListenError
from tokenwire_server.config.settings import Config
from tokenwire_server.serving.service import Service
from tokenwire_server.transport.calls import Calls
from tokenwire_server.transport.grpc.adapters import AdapterServicer
from tokenwire_server.transport.grpc.grpc_call import handlers
from tokenwire_server.transport.grpc.health import HealthServicer
from tokenwire_server.transport.grpc.inference import InferenceServicer
from tokenwire_server.transport.grpc.reflection import add_reflection
from tokenwire_server.transport.tls import Certificates

_INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"]
_ADAPTERS = adapters_pb2.DESCRIPTOR.services_by_name["AdapterService"]
_HEALTH_NAMES = ["", _INFERENCE.full_name, "liveness"]
_MAX_PENDING_CALLS = 2**15
_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MAX_REQUEST_BYTES),
    # Beyond 1,000 calls that wait for the event loop, gRPC would cancel some without telling us.
    ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 600),  # seconds
    # With overload protection, a call that its client has seen end still counts, and the next is refused.
    ("grpc.http.overload_protection", 0),
    # Keeps a stream's window at 64 KiB until it is read. gRPC would take in megabytes for each waiting call.
    ("grpc.http2.bdp_probe", 0),
    # A queued call is silent for long, and by default a client's keepalive pings would end it.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
    # Detects dead peers, and ends their calls.
    ("grpc.keepalive_time_ms", 60_000),
]
_HEALTH_OPTIONS = [("grpc.max_receive_message_length", 1024)]
# How long `stop` lets the last writes out. It is short, since an open health Watch uses all of it.
STOP_GRACE_SECONDS = 1.0


def _is_no_late_departure(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback if a caller leaves just as its status is sent. That is no fault of the server."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


logging.getLogger("grpc._cython.cygrpc").addFilter(_is_no_late_departure)


def _new_server(options: list[tuple[str, int]], max_connections: int) -> grpc.aio.Server:
    shared = [
        ("grpc.so_reuseport", 0),  # with SO_REUSEPORT a second server would bind without an error
        ("grpc.max_allowed_incoming_connections", max_connections),
        ("grpc.server_handshake_timeout_ms", 1000 * limits.MAX_HEADER_SECONDS),
    ]
    return grpc.aio.server(options=shared + options)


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
        self,
        service: Service,
        config: Config,
        calls: Calls,
        certificates: Certificates | None,
        max_connections: int,
    ) -> None:
        # gRPC hands calls over in order of arrival, so one connection's burst would delay all others.
        options = [*_OPTIONS, ("grpc.max_concurrent_streams", config.max_connection_calls)]
        if config.max_connection_seconds:  # open calls still finish
            options.append(("grpc.max_connection_age_ms", 1000 * config.max_connection_seconds))
        server = _new_server(options, max_connections)
        self._servers = [server]
        shown = inference_pb2.Limits(
            max_buffer_bytes=config.max_buffer_bytes,
            max_connections=max_connections,
            max_connection_calls=config.max_connection_calls,
        )
        server.add_generic_rpc_handlers([handlers(_INFERENCE, InferenceServicer(service, shown), calls)])
        names = [_INFERENCE.full_name, health.SERVICE_NAME]
        if config.admin_key_file:
            servicer = AdapterServicer(service, config)
            server.add_generic_rpc_handlers([handlers(_ADAPTERS, servicer, calls, admin=True)])
            names.append(_ADAPTERS.full_name)
        add_reflection(server, names)
        self.address = _listen(server, config.listen, certificates)

        self.health_address = ""
        if config.health_listen:
            self._servers.append(_new_server(_HEALTH_OPTIONS, max_connections))
            self.health_address = _listen(self._servers[-1], config.health_listen)
        self._health = HealthServicer(_HEALTH_NAMES)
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
            for name, serving in zip(_HEALTH_NAMES, (ready, ready, alive), strict=True)
        ]
        # A change waits for every watcher, and one that does not read must not hold up the drain.
        await asyncio.wait(changes, timeout=STOP_GRACE_SECONDS)

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop(STOP_GRACE_SECONDS) for server in self._servers))
