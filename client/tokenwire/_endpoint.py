"""Connection settings: the address, TLS, keys, load balancing and timeouts."""

import json
import os
import ssl
from pathlib import Path
from typing import Any, TypedDict

import grpc
from grpc_health.v1 import health_pb2_grpc

from tokenwire._address import checked_address, grpc_target
from tokenwire._keys import Metadata, key_metadata
from tokenwire._wire.values import as_double
from tokenwire.v1 import adapters_pb2_grpc, inference_pb2_grpc

_CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    # Prompt logprobs easily pass gRPC's default of 4 MiB.
    ("grpc.max_receive_message_length", -1),
    # By default, calls can go on failing for two minutes after a server has come back.
    ("grpc.max_reconnect_backoff_ms", 2000),
    # By default, pings stop after two while a call is silent, as a queued one is.
    ("grpc.http2.max_pings_without_data", 0),
]
# Pings find a server that has gone silent without closing its connections. They are sent only while a call is
# open, as the health watch of a balancing client always is. Released servers allow one every 0.5 s.
_KEEPALIVE = {
    "grpc.keepalive_time_ms": 10_000,
    # The wait for an answer, whose name depends on the version of gRPC.
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
}
# gRPC never retries a call once its reply has begun, and the server sends nothing before the first token.
_BALANCING = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "healthCheckConfig": {"serviceName": ""},
    # Keeps retries from multiplying the load on a fleet that is full.
    "retryThrottling": {"maxTokens": 100, "tokenRatio": 0.5},
    "methodConfig": [
        {
            "name": [{"service": "tokenwire.v1.InferenceService"}],
            "retryPolicy": {
                "maxAttempts": 5,
                "initialBackoff": "0.1s",
                "maxBackoff": "2s",
                "backoffMultiplier": 3,
                "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
            },
        }
    ],
}
# The server's own limit. A larger request is then not kept for a retry that could not help.
_RETRY_BUFFER_BYTES = 16 * 2**20
# About 30 years. A much later deadline overflows inside gRPC and passes at once.
_MAX_TIMEOUT_SECONDS = 1e9

File = str | os.PathLike[str] | None


class ConnectionOptions(TypedDict, total=False):
    """The keywords of both clients, besides `timeout`. See docs/client.md."""

    api_key: str | None
    admin_key: str | None
    tls: bool | None
    tls_ca: File
    tls_cert: File
    tls_key: File
    balance: bool | None


class Endpoint:
    def __init__(self, address: str, options: ConnectionOptions) -> None:
        if unknown := sorted(options.keys() - ConnectionOptions.__optional_keys__):
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
        self._target = grpc_target(checked_address(address))
        self.metadata = key_metadata("api_key", options.get("api_key"))
        self._admin_metadata = key_metadata("admin_key", options.get("admin_key"))
        self._credentials = _credentials(options)
        self._options = [*_CHANNEL_OPTIONS, *_KEEPALIVE.items()]
        if address.startswith("127."):  # gRPC would send these calls, and their keys, to $http_proxy too
            self._options.append(("grpc.enable_http_proxy", 0))
        is_list = "," in address
        self._balances = is_list if options.get("balance") is None else bool(options["balance"])
        if is_list:  # the name that each certificate is checked against
            self._options.append(("grpc.default_authority", self._target.partition(":")[2].partition(",")[0]))
        if self._balances:
            self._options.append(("grpc.service_config", json.dumps(_BALANCING)))
            self._options.append(("grpc.per_rpc_retry_buffer_size", _RETRY_BUFFER_BYTES))

    def admin_metadata(self) -> Metadata:
        if self._balances:
            raise ValueError("an admin call would reach just one of the replicas; give its address alone")
        return self._admin_metadata

    def open(self, api: Any) -> Any:
        """Opens a channel with `api`, which is `grpc` or `grpc.aio`."""
        if self._credentials is None:
            return api.insecure_channel(self._target, self._options)
        return api.secure_channel(self._target, self._credentials, self._options)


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
    return seconds if seconds < _MAX_TIMEOUT_SECONDS else None


def _credentials(options: ConnectionOptions) -> grpc.ChannelCredentials | None:
    ca, cert, key = options.get("tls_ca"), options.get("tls_cert"), options.get("tls_key")
    has_files = any(file is not None for file in (ca, cert, key))
    if has_files and options.get("tls") is False:
        raise ValueError("TLS files were given, and tls is False")
    if not (has_files or options.get("tls")):
        return None
    if (cert is None) != (key is None):
        raise ValueError("a TLS certificate and its key need each other")
    contents = [None if file is None else Path(file).read_bytes() for file in (ca, key, cert)]
    # gRPC would take any bytes, and report only that it cannot connect.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca is not None:
            context.load_verify_locations(ca)
        if cert is not None:
            context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise ValueError(
            "the TLS files must be PEM, and the key must be the certificate's, unencrypted"
        ) from None
    return grpc.ssl_channel_credentials(*contents)
