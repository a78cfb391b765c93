"""The Starlette application and its routing table."""

from functools import partial

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from tokenwire_server.api.limits import MAX_LABEL_BYTES
from tokenwire_server.config.settings import Config
from tokenwire_server.serving.service import Service
from tokenwire_server.transport.calls import Calls
from tokenwire_server.transport.http.endpoint import Endpoint
from tokenwire_server.transport.http.errors import for_hugging_face, for_openai, openai_body
from tokenwire_server.transport.http.hugging_face.info import describe_endpoint
from tokenwire_server.transport.http.hugging_face.routes import HuggingFaceApi
from tokenwire_server.transport.http.models import Models
from tokenwire_server.transport.http.openai.rollouts import RolloutsApi
from tokenwire_server.transport.http.openai.routes import OpenAiApi
from tokenwire_server.transport.http.origins import origin_middleware
from tokenwire_server.transport.http.page.routes import describe_models, file_routes
from tokenwire_server.transport.http.pooling.routes import PoolingApi
from tokenwire_server.transport.http.replies import Replies
from tokenwire_server.transport.http.responses.routes import ResponsesApi
from tokenwire_server.transport.http.tokenizer import TokenizerApi


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.scope['path'][:MAX_LABEL_BYTES]}: {error.detail}"
    return JSONResponse(openai_body(error.status_code, message), error.status_code, error.headers)


def application(service: Service, calls: Calls, config: Config) -> Starlette:
    async def metrics(request: Request) -> Response:
        await service.engines.refresh_status()
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"content-type": content_type})

    async def health(_: Request) -> Response:
        return PlainTextResponse("SERVING\n") if service.ready else PlainTextResponse("NOT_SERVING\n", 503)

    models, replies = Models(service, config), Replies(service)
    openai = OpenAiApi(models, replies)
    hugging_face = HuggingFaceApi(models, replies, openai, config.reply_shape)
    responses, tokenizer = ResponsesApi(models, replies), TokenizerApi(service, models)
    pooling = PoolingApi(service, models)
    routes = []
    for verb, path, answer, describe in (
        ("POST", "/v1/chat/completions", openai.chat_completions, for_openai),
        ("POST", "/v1/completions", openai.completions, for_openai),
        ("POST", "/v1/responses", responses.create, for_openai),
        ("POST", "/v1/embeddings", pooling.embeddings, for_openai),
        ("POST", "/classify", pooling.classify, for_openai),
        ("POST", "/v1/rerank", pooling.rerank, for_openai),
        ("GET", "/v1/models", openai.models, for_openai),
        ("GET", "/v1/models/{name:path}", openai.model, for_openai),
        ("POST", "/tokenize", tokenizer.tokenize, for_openai),
        ("POST", "/detokenize", tokenizer.detokenize, for_openai),
        ("GET", "/tokenizer_info", tokenizer.info, for_openai),
        ("POST", "/", hugging_face.answer, for_hugging_face),
        ("POST", "/generate", hugging_face.generate, for_hugging_face),
        ("POST", "/generate_stream", hugging_face.generate_stream, for_hugging_face),
        ("GET", "/info", partial(describe_endpoint, service), for_hugging_face),
        ("GET", "/page/models", partial(describe_models, service), for_openai),
    ):
        method = f"{verb} {path.partition('/{')[0]}"
        endpoint = Endpoint(calls, method, answer, describe, config.unknown_fields)
        routes.append(Route(path, endpoint, methods=[verb]))
    for verb, path, handler, query in RolloutsApi(service, config).routes() if config.rollouts else ():
        endpoint = Endpoint(calls, f"{verb} {path}", handler, for_openai, config.unknown_fields, query)
        routes.append(Route(path, endpoint, methods=[verb]))
    app = Starlette(
        routes=[*routes, *file_routes(), Route("/metrics", metrics), Route("/health", health)],
        middleware=origin_middleware(config),
        exception_handlers={HTTPException: _no_route},
    )
    # Behind a proxy that terminates TLS, a redirect would send the caller and its key to a plaintext URL.
    app.router.redirect_slashes = False
    return app
