"""A request body in the service's terms."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from tokenwire_server.api.request import Constraint, Input, Truncation
from tokenwire_server.transport.http.body.base import Json
from tokenwire_server.transport.http.body.field_names import FieldNames

MAX_REPLIES = 1024


@dataclass(frozen=True)
class ParsedBody:
    inputs: Sequence[Input]
    sampling: Json
    output: Json
    truncation: Truncation | None
    constraint: Constraint | None
    field_names: FieldNames
    cache_salt: str = ""
    count: int = 1  # of replies to each input
    max_prompt_tokens: int | None = None
    prompt_only: bool = False
    api_defaults: Json = field(default_factory=dict)

    @property
    def replies(self) -> int:
        return len(self.inputs) * self.count

    def with_body_field_names(self, reply: int = 0) -> AbstractContextManager[None]:
        return self.field_names.in_errors(reply // self.count if len(self.inputs) > 1 else None)
