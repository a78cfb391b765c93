"""Authentication with API keys and admin keys."""

import asyncio
import hmac
from collections.abc import Mapping

from tokenwire_server.api.errors import ForbiddenError, UnauthenticatedError
from tokenwire_server.config.settings import Config
from tokenwire_server.transport.key_files import WatchedKeyFile, digest_of

_POLL_SECONDS = 0.5


class Keys:
    """Maps a call's key to a name that is safe to log, such as "api-2" for the second API key."""

    def __init__(self, config: Config) -> None:
        self._inference_is_open = not config.api_key_file
        given = {"api": config.api_key_file, "admin": config.admin_key_file}
        self._files = [WatchedKeyFile(kind, file) for kind, file in given.items() if file]

    async def watch(self) -> None:
        """Follow the key files until cancelled."""
        while self._files:
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(self.refresh)

    def refresh(self) -> None:
        for file in self._files:
            file.refresh([key for other in self._files if other is not file for key in other.keys])

    def inference_key_name(self, headers: Mapping[str, str]) -> str:
        """The name of an inference call's key; empty if the server has no API keys."""
        return "" if self._inference_is_open else self._key_name(headers, "an API key")

    def admin_key_name(self, headers: Mapping[str, str]) -> str:
        name = self._key_name(headers, "an admin key")
        if not name.startswith("admin"):
            raise ForbiddenError("this call needs an admin key, and was given an API key")
        return name

    def _key_name(self, headers: Mapping[str, str], wanted: str) -> str:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Anthropic's clients send x-api-key, and beside it any bearer token that their environment has.
        keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        presented = [digest_of(key.strip()) for key in keys if key]
        # Every key is compared, so timing does not reveal which one matched.
        named = [pair for file in self._files for pair in file.names.items()]
        matches = [name for key in presented for known, name in named if hmac.compare_digest(key, known)]
        if not matches:
            raise UnauthenticatedError(
                f"this call needs {wanted}, sent as 'authorization: Bearer KEY' or 'x-api-key: KEY'"
            )
        return matches[0]
