"""Serves the page's files, which hold no secret and need no key, and what it asks about the models."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenwire_server.api.limits import MAX_REQUEST_BYTES
from tokenwire_server.serving.served_models import BASE
from tokenwire_server.serving.service import Service
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.http_call import HttpCall

# Not from `mimetypes`, whose answers depend on the host's files.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser lets no script turn a string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # an upgrade must not leave old scripts under a new page
}


def file_routes() -> list[Route]:
    routes = []
    for file in files(__package__).joinpath("static").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            routes.append(
                Route(
                    path,
                    _unchanging(file.read_bytes(), media_type),
                    methods=["GET"],
                    name=f"The page's {file.name}",
                )
            )
    return routes


def _unchanging(content: bytes, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    async def answer(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return answer


async def describe_models(service: Service, call: HttpCall, _: Record) -> None:
    """For the page alone. Unlike /v1/models, this has the base, each model once, and the versions."""
    info, models = service.info(), service.models()
    # Without a served adapter, the base is the served model.
    names = ["", *([BASE] if info.base_model and models.base else []), *models.names()]
    cards = {name: models.find(name) for name in names}
    await call.reply(
        {
            "task": info.task,
            "has_chat_template": info.has_chat_template,
            "max_request_bytes": MAX_REQUEST_BYTES,
            "models": [
                {
                    "id": name,
                    "name": name or info.model,
                    "fingerprint": card.fingerprint,
                    "version": card.adapter and card.adapter.version,
                }
                for name, card in cards.items()
            ],
        }
    )
