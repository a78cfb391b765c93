"""Keeps web pages from using the HTTP port through a visitor's browser, unless --allow-origin names them."""

from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenwire_server.api.limits import MAX_LABEL_BYTES
from tokenwire_server.config.settings import Config
from tokenwire_server.transport.exposure import is_loopback
from tokenwire_server.transport.http.errors import openai_body

# Nobody can register a name under these. Docker Desktop reaches the host as host.docker.internal.
_LOCAL_SUFFIXES = (".localhost", ".internal")


def origin_middleware(config: Config) -> list[Middleware]:
    """A server with API keys needs no guard, since a browser never sends a key by itself."""
    guard = [] if config.api_key_file else [Middleware(_Guard, config)]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=config.allow_origin,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["*"],
    )
    return [*guard, cors] if config.allow_origin else guard


def _name_of(authority: str) -> str:
    """The host in HOST or HOST:PORT."""
    return authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]


def _is_unforgeable(name: str) -> bool:
    """Whether no stranger's DNS can point this host name at us."""
    try:
        ip_address(name)
    except ValueError:
        return f".{name}".endswith(_LOCAL_SUFFIXES)
    return True


class _Guard:
    def __init__(self, app: ASGIApp, config: Config) -> None:
        self._app = app
        self._origins = set(config.allow_origin)
        self._names = {_name_of(origin.partition("://")[2]) for origin in config.allow_origin}
        # Check Host only on loopback: elsewhere the server cannot know all of its names.
        self._checks_host = is_loopback(config.http_listen or "")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] != "/health" and (refused := self._refused(Headers(scope=scope))):
            message = f"{refused} may not use a server without keys; see --allow-origin"
            app = JSONResponse(openai_body(403, message), 403)
        await app(scope, receive, send)

    def _refused(self, headers: Headers) -> str:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        is_ours = _is_unforgeable(_name_of(host))
        # DNS rebinding gives a stranger's page our address under its own Host, and GETs carry no Origin.
        if self._checks_host and not (is_ours or _name_of(host) in self._names):
            return f"the Host {host[:MAX_LABEL_BYTES]!r}"
        if origin is None or origin in self._origins or (is_ours and origin.partition("://")[2] == host):
            return ""
        return f"the Origin {origin[:MAX_LABEL_BYTES]!r}"
