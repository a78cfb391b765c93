"""An entry of the route table: what the server needs to run a route, and to describe it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tokenwire_server.api.errors import RequestError
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.body.base import Body, Json
from tokenwire_server.transport.http.errors import for_anthropic, for_hugging_face, for_openai
from tokenwire_server.transport.http.http_call import HttpCall


@dataclass(frozen=True)
class Api:
    """The conventions that a family of routes shares."""

    name: str
    describe_error: Callable[[RequestError], Json]
    id_header: str = "x-request-id"  # where its clients look for a call's id


OPENAI = Api("OpenAI", for_openai)
ANTHROPIC = Api("Anthropic", for_anthropic, "request-id")
HUGGING_FACE = Api("Hugging Face", for_hugging_face)


@dataclass(frozen=True)
class Route:
    line: str  # such as "POST /v1/messages"
    summary: str
    answer: Callable[[HttpCall, Record], Awaitable[None]]
    bodies: Sequence[type[Body]] = ()  # every model that `answer` may parse the body into
    api: Api = OPENAI
    query: Mapping[str, str] = field(default_factory=dict)  # each parameter, with its one supported value

    @property
    def verb(self) -> str:
        return self.line.partition(" ")[0]

    @property
    def path(self) -> str:
        return self.line.partition(" ")[2]

    @property
    def method(self) -> str:
        """The route's name in the log and the metrics."""
        return self.line.partition("/{")[0]
