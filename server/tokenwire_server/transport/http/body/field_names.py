"""Renames the field in a service's error to what the HTTP body calls it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tokenwire_server.api.errors import InvalidRequestError

_FUNCTION_FIELD = re.compile(
    r"(\b(?:tools|tool_calls|input)\[\d+\])\.(name|parameters|arguments)(_json\w*)?$"
)


@dataclass(frozen=True)
class FieldNames:
    # Maps a prefix of the service's field name to the body's. The first match wins.
    prefixes: Mapping[str, str]
    function_key: str = ".function"  # the object that holds a tool's or a call's name, if there is one

    @contextmanager
    def in_errors(self, prompt_index: int | None = None) -> Iterator[None]:
        """Re-raise an InvalidRequestError with its field named as in the body."""
        try:
            yield
        except InvalidRequestError as error:
            field = self._of(error.field)
            if field in ("prompt", "inputs") and prompt_index is not None:
                field += f"[{prompt_index}]"
            limit = self._of("sampling.max_new_tokens")
            raise type(error)(field, error.problem.replace("max_new_tokens", limit)) from None

    def _of(self, field: str) -> str:
        start = next((start for start in self.prefixes if field.startswith(start)), None)
        if start is not None:
            field = self.prefixes[start] + field.removeprefix(start)
        return _FUNCTION_FIELD.sub(rf"\1{self.function_key}.\2", field)
