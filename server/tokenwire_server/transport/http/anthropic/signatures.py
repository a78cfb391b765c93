"""A thinking block's `signature`. It proves nothing here, and holds the thinking if the block omits it."""

import base64

from tokenwire_server.api.errors import InvalidRequestError

_PREFIX = "tokenwire:"  # never empty, since some clients drop a block without a signature


def signature_holding(thinking: str) -> str:
    return _PREFIX + base64.b64encode(thinking.encode()).decode()


def thinking_in(field: str, signature: str) -> str:
    """The omitted thinking. Another server's signature has none that we can read."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise InvalidRequestError(field, "has been changed or cut") from None
