"""`deployment`: an ingress that finds each call's session, in front of replicas that scale by their queue."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health_pb2
from ray import serve
from ray.exceptions import RayError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from tokenwire.ray._affinity import SESSION_HEADER, grpc_session, http_session
from tokenwire.ray._placement import Source
from tokenwire.ray._replica import Failure, Replica
from tokenwire.v1 import inference_pb2 as pb

# For `grpc_options`, which Ray takes for the cluster and not for an application.
GRPC_SERVICERS = [
    "tokenwire.v1.inference_pb2_grpc.add_InferenceServiceServicer_to_server",
    "grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server",
]
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_MOST_BYTES = 16 * 2**20  # the server's own limit, which here spares Ray a larger copy
_TOO_LARGE, _LOST = f"a request may have at most {_MOST_BYTES} bytes", "the replica has ended; try again"
_INGRESS_CALLS, _DRAIN_SECONDS = 1024, 100


def deployment(
    model: Source,
    *,
    api_key_file: Source,
    num_cpus: float = 1,
    num_gpus: float = 0,
    max_running: int = 16,
    autoscaling: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """An application for `serve.run`. `settings` are those of `tokenwire.serve`, with paths on each node.

    It needs keys, since Ray's gRPC proxy listens on every interface. `autoscaling` overrides keys of Ray's
    `AutoscalingConfig`.
    """
    if not api_key_file:
        raise ValueError("api_key_file is required: Ray's gRPC proxy listens on every interface")
    if "http_listen" in settings:
        raise ValueError("http_listen does not apply: Ray's `http_options` set the address")
    scaling = {"min_replicas": 1, "max_replicas": 8, "target_ongoing_requests": max_running}
    shared = {"graceful_shutdown_timeout_s": _DRAIN_SECONDS, "logging_config": {"enable_access_log": False}}
    replicas = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": num_cpus, "num_gpus": num_gpus},
        autoscaling_config={**scaling, **(autoscaling or {})},
        max_ongoing_requests=2 * max_running,  # beyond that, a session's call goes to the next replica
        request_router_config={"request_router_class": _ROUTER},
        **shared,
    )
    ingress = serve.deployment(
        Ingress,
        ray_actor_options={"num_cpus": 0},
        autoscaling_config={"min_replicas": 1, "max_replicas": 16, "target_ongoing_requests": 64},
        max_ongoing_requests=_INGRESS_CALLS,
        max_queued_requests=_INGRESS_CALLS,
        **shared,
    )
    own = {"api_key_file": api_key_file, "max_running": max_running, "max_queued": 2 * max_running}
    adapters = [*named] if isinstance(named := settings.get("adapter"), Mapping) else []
    return ingress.bind(replicas.bind(model, own | settings), adapters)


def application(args: Mapping[str, Any]) -> Any:
    """`deployment` as the `import_path` of a Serve config file, whose `args` are its keywords."""
    return deployment(**args)


class _Serialized(NamedTuple):
    """Stands in for a message, which Ray would only serialize again."""

    data: bytes

    def SerializeToString(self) -> bytes:
        return self.data


class Ingress:
    def __init__(self, replicas: Any, adapters: Sequence[str]) -> None:
        self._replicas, self._adapters = replicas.options(stream=True), adapters

    async def _relayed(self, relay: str, session: str, *arguments: Any) -> Any:
        items = self._replicas.options(method_name=relay, session_id=session).remote(*arguments)
        try:
            async for item in items:
                yield item
        finally:
            items.cancel()

    async def grpc_replies(self, method: str, request: Any, context: Any) -> AsyncGenerator[_Serialized]:
        metadata, data = context.invocation_metadata(), request.SerializeToString()
        session = dict(metadata).get(SESSION_HEADER) or grpc_session(request)
        failure = Failure(grpc.StatusCode.RESOURCE_EXHAUSTED, _TOO_LARGE) if len(data) > _MOST_BYTES else None
        try:
            if not failure:
                async with aclosing(self._relayed("relay_grpc", session, method, data, metadata)) as items:
                    async for item in items:
                        if isinstance(item, bytes):
                            yield _Serialized(item)
                        else:
                            failure = item
        except RayError:
            failure = Failure(grpc.StatusCode.UNAVAILABLE, _LOST)
        if failure:  # Ray sends a status with its metadata only beside a message
            context.set_code(failure.code)
            context.set_details(failure.details)
            context.set_trailing_metadata([*failure.metadata])
            yield _Serialized(b"")

    async def __call__(self, request: Request) -> Response:
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > _MOST_BYTES:
                return JSONResponse({"error": {"message": _TOO_LARGE}}, 413)
        scope = request.scope
        path = scope["raw_path"].decode("latin-1").removeprefix(scope["root_path"].rstrip("/"))
        target = f"{path}?{request.url.query}".removesuffix("?")
        session = request.headers.get(SESSION_HEADER) or http_session(bytes(body), self._adapters)
        items = self._relayed(
            "relay_http", session, request.method, target, request.headers.items(), bytes(body)
        )
        try:
            status, headers = await anext(items)
        except RayError:
            return JSONResponse({"error": {"message": _LOST}}, 503)
        return StreamingResponse(items, status, headers)


def _handler(method: Any) -> Callable[..., Any]:
    """Ray calls the ingress's method that has the RPC's name."""
    path = f"/{method.containing_service.full_name}/{method.name}"

    async def streaming(self: Ingress, request: Any, grpc_context: Any) -> AsyncIterator[_Serialized]:
        async with aclosing(self.grpc_replies(path, request, grpc_context)) as replies:
            async for reply in replies:
                yield reply

    async def unary(self: Ingress, request: Any, grpc_context: Any) -> _Serialized:
        return [reply async for reply in self.grpc_replies(path, request, grpc_context)][-1]

    return streaming if method.server_streaming else unary


_METHODS: list[Any] = [
    *pb.DESCRIPTOR.services_by_name["InferenceService"].methods,
    health_pb2.DESCRIPTOR.services_by_name["Health"].methods_by_name["Check"],
]
for _method in _METHODS:
    setattr(Ingress, _method.name, _handler(_method))
