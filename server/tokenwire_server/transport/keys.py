"""Authentication with API keys and admin keys."""

import hashlib
import hmac

from tokenwire_server.api.errors import ForbiddenError, UnauthenticatedError
from tokenwire_server.config.settings import Config


def _digest(key: str) -> bytes:
    """A key's SHA-256. Digests have one length, so comparing them does not leak the key's."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Keys:
    """Maps a bearer key to a name that is safe to log, such as "api-2" for the second API key."""

    def __init__(self, config: Config) -> None:
        self._inference_is_open = not config.api_key_file
        self._names = {
            _digest(key): f"{kind}-{number}"
            for kind, keys in (("api", config.api_key_file), ("admin", config.admin_key_file))
            for number, key in enumerate(keys, start=1)
        }

    def inference_key_name(self, authorization: str) -> str:
        """The name of an inference call's key; empty if the server has no API keys."""
        return "" if self._inference_is_open else self._key_name(authorization, "an API key")

    def admin_key_name(self, authorization: str) -> str:
        name = self._key_name(authorization, "an admin key")
        if not name.startswith("admin"):
            raise ForbiddenError("this call needs an admin key, and was given an API key")
        return name

    def _key_name(self, authorization: str, wanted: str) -> str:
        scheme, _, key = authorization.partition(" ")
        presented = _digest(key.strip())
        # Every key is compared, so timing does not reveal which one matched.
        matches = [name for known, name in self._names.items() if hmac.compare_digest(presented, known)]
        if scheme.lower() != "bearer" or not matches:
            raise UnauthenticatedError(f"this call needs {wanted}, sent as 'authorization: Bearer KEY'")
        return matches[0]
