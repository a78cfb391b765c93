"""A request body in the service's terms, with the mapping back to the body's field names for errors."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.request import Constraint, Input, Truncation
from tokenwire_server.transport.http.bodies import Json

MAX_REPLIES = 128
_FUNCTION_FIELD = re.compile(r"(?<=\])\.(name|parameters|arguments)(_json|_json_schema)?$")


@dataclass(frozen=True)
class ParsedBody:
    inputs: Sequence[Input]
    sampling: Json
    output: Json
    truncation: Truncation | None
    constraint: Constraint | None
    # Maps a prefix of the service's field name to the body's. The first match wins.
    field_names: Mapping[str, str]
    cache_salt: str = ""
    count: int = 1  # of replies to each input

    @property
    def replies(self) -> int:
        return len(self.inputs) * self.count

    @contextmanager
    def with_body_field_names(self, reply: int = 0) -> Iterator[None]:
        """Re-raise an InvalidRequestError with its field named as in the HTTP body."""
        try:
            yield
        except InvalidRequestError as error:
            field = self._body_field(error.field)
            if field == "prompt" and len(self.inputs) > 1:
                field += f"[{reply // self.count}]"
            limit = self._body_field("sampling.max_new_tokens")
            raise InvalidRequestError(field, error.problem.replace("max_new_tokens", limit)) from None

    def _body_field(self, field: str) -> str:
        start = next((start for start in self.field_names if field.startswith(start)), None)
        if start is not None:
            field = self.field_names[start] + field.removeprefix(start)
        return _FUNCTION_FIELD.sub(r".function.\1", field)
