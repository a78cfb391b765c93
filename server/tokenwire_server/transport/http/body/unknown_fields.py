"""--unknown-fields: whether a body's unsupported fields refuse the call, or are named in its reply."""

import re

from tokenwire_server.api.errors import InvalidRequestError, UnsupportedFieldError
from tokenwire_server.transport.http.body.base import MAX_IGNORED_FIELDS, Body

_INDEX = re.compile(r"\[\d+\]")


def ignored_fields(body: Body, policy: str) -> list[str]:
    """The fields that the call is served without. One that is in many entries of a list is named once."""
    names: dict[str, None] = {}
    for path in body.unknown_fields():
        if policy == "refuse":
            raise UnsupportedFieldError(path or "body", "is not supported")
        names[_INDEX.sub("[]", path)] = None
        if len(names) > MAX_IGNORED_FIELDS:
            raise InvalidRequestError(
                "body", f"has more than {MAX_IGNORED_FIELDS} unsupported fields, which is the limit"
            )
    return list(names)
