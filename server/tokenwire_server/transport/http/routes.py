"""The Starlette application and its routing table."""

import asyncio
import json
from functools import cache, partial

from prometheus_client.exposition import choose_encoder
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from tokenwire_server.api.limits import MAX_LABEL_BYTES
from tokenwire_server.config.settings import Config
from tokenwire_server.serving.service import Service
from tokenwire_server.transport.calls import Calls
from tokenwire_server.transport.http.anthropic.routes import AnthropicApi
from tokenwire_server.transport.http.endpoint import Endpoint
from tokenwire_server.transport.http.errors import openai_body
from tokenwire_server.transport.http.hugging_face.info import describe_endpoint
from tokenwire_server.transport.http.hugging_face.routes import HuggingFaceApi
from tokenwire_server.transport.http.models import Models
from tokenwire_server.transport.http.openai.rollouts import RolloutsApi
from tokenwire_server.transport.http.openai.routes import OpenAiApi
from tokenwire_server.transport.http.openapi import describe
from tokenwire_server.transport.http.origins import origin_middleware
from tokenwire_server.transport.http.page.routes import describe_models, file_routes
from tokenwire_server.transport.http.pooling.routes import PoolingApi
from tokenwire_server.transport.http.replies import Replies
from tokenwire_server.transport.http.responses.routes import ResponsesApi
from tokenwire_server.transport.http.route import HUGGING_FACE, Route
from tokenwire_server.transport.http.tokenizer import TokenizerApi


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.scope['path'][:MAX_LABEL_BYTES]}: {error.detail}"
    return JSONResponse(openai_body(error.status_code, message), error.status_code, error.headers)


def _route_table(service: Service, config: Config) -> list[Route]:
    """Every route that is a call: it needs a key, has the limits, and is logged and drained."""
    models, replies = Models(service, config), Replies(service)
    openai = OpenAiApi(models, replies)
    return [
        *openai.routes(),
        *ResponsesApi(models, replies).routes(),
        *AnthropicApi(service, models, replies).routes(),
        *HuggingFaceApi(service, models, replies, openai, config.reply_shape).routes(),
        *PoolingApi(service, models).routes(),
        *TokenizerApi(service, models).routes(),
        *(RolloutsApi(service, config).routes() if config.rollouts else ()),
        Route("GET /info", "Describe the model", partial(describe_endpoint, service), api=HUGGING_FACE),
        Route("GET /page/models", "List the models for the page", partial(describe_models, service)),
    ]


def application(service: Service, calls: Calls, config: Config) -> Starlette:
    async def metrics(request: Request) -> Response:
        await service.engines.refresh_status()
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"content-type": content_type})

    async def health(_: Request) -> Response:
        return PlainTextResponse("SERVING\n") if service.ready else PlainTextResponse("NOT_SERVING\n", 503)

    async def openapi(_: Request) -> Response:
        return Response(await asyncio.to_thread(described), media_type="application/json")

    described = cache(lambda: json.dumps(describe(routes, config)))
    routes = [
        *(
            routing.Route(route.path, Endpoint(route, calls, config.unknown_fields), methods=[route.verb])
            for route in _route_table(service, config)
        ),
        *file_routes(),
        routing.Route("/metrics", metrics, name="Give Prometheus's metrics"),
        routing.Route("/health", health, name="Say whether the server is ready"),
        routing.Route("/openapi.json", openapi, name="Describe these routes"),
    ]
    app = Starlette(
        routes=routes,
        middleware=origin_middleware(config),
        exception_handlers={HTTPException: _no_route},
    )
    # Behind a proxy that terminates TLS, a redirect would send the caller and its key to a plaintext URL.
    app.router.redirect_slashes = False
    return app
