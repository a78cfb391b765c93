"""What a body asks of the service, and the way back from the service's field names to the body's."""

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
    # How a field of the service begins, and what the body calls that. The first match counts.
    spellings: Mapping[str, str]
    cache_salt: str = ""
    count: int = 1  # of replies to each input

    @property
    def replies(self) -> int:
        return len(self.inputs) * self.count

    @contextmanager
    def in_callers_terms(self, reply: int = 0) -> Iterator[None]:
        try:
            yield
        except InvalidRequestError as error:
            field = self._spelled(error.field)
            if field == "prompt" and len(self.inputs) > 1:
                field += f"[{reply // self.count}]"
            limit = self._spelled("sampling.max_new_tokens")
            raise InvalidRequestError(field, error.problem.replace("max_new_tokens", limit)) from None

    def _spelled(self, field: str) -> str:
        start = next((start for start in self.spellings if field.startswith(start)), None)
        if start is not None:
            field = self.spellings[start] + field.removeprefix(start)
        return _FUNCTION_FIELD.sub(r".function.\1", field)
