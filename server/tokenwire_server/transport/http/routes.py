"""Which path leads where."""

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from tokenwire_server.config.settings import Config
from tokenwire_server.service import Service
from tokenwire_server.transport.calls import Calls
from tokenwire_server.transport.http import hugging_face, openai
from tokenwire_server.transport.http.exchange import Endpoint
from tokenwire_server.transport.http.replies import Replies


def application(service: Service, calls: Calls, config: Config) -> Starlette:
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"content-type": content_type})

    async def health(_: Request) -> Response:
        return PlainTextResponse("SERVING\n") if service.ready else PlainTextResponse("NOT_SERVING\n", 503)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = f"{request.method} {request.scope['path'][:256]}: {error.detail}"
        return JSONResponse(openai.error_body(error.status_code, message), error.status_code, error.headers)

    replies = Replies(service, config)
    api = openai.OpenAiApi(replies)
    endpoint = hugging_face.HuggingFaceApi(replies, api, config.reply_shape)
    routes = [
        Route(path, Endpoint(calls, f"{verb} {path.partition('/{')[0]}", answer, describe), methods=[verb])
        for verb, path, answer, describe in (
            ("POST", "/v1/chat/completions", api.chat_completions, openai.describe_error),
            ("POST", "/v1/completions", api.completions, openai.describe_error),
            ("GET", "/v1/models", api.models, openai.describe_error),
            ("GET", "/v1/models/{name:path}", api.model, openai.describe_error),
            ("POST", "/", endpoint.answer, hugging_face.describe_error),
        )
    ]
    return Starlette(
        routes=[*routes, Route("/metrics", metrics), Route("/health", health)],
        exception_handlers={HTTPException: no_route},
    )
