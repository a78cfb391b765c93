"""`serve`: the real server as a child process, which only this program can call."""

import json
import os
import subprocess
import sys
import weakref
from contextlib import suppress
from typing import Any

from tokenwire._async_client import AsyncClient
from tokenwire._client import Client
from tokenwire._endpoint import timeout_seconds
from tokenwire._errors import StartupError

_STOP_SECONDS = 10


def serve(model: str | os.PathLike[str], *, timeout: float | None = None, **settings: Any) -> "PrivateClient":
    """Starts a server for `model`, waits until it is ready, and returns its client. Closing that ends it.

    `settings` are the keys of the server's config file, such as `quantize="int8"` or `defaults={"seed": 1}`.
    `timeout` is the client's, for each call. A start that fails raises a `StartupError`.
    """
    timeout = timeout_seconds(timeout)
    given = {name: value for name, value in settings.items() if value is not None}
    line = json.dumps({"model": os.fspath(model), **given}, default=_path_text) + "\n"
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as reports:
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenwire_server.private_main", str(os.getpid()), str(writing)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                # With stderr closed, a key's file could take its number.
                stderr=None if sys.__stderr__ else subprocess.DEVNULL,
                pass_fds=[writing],
                start_new_session=True,  # Ctrl-C and a notebook's interrupt signal the whole process group
            )
        finally:
            os.close(writing)
        try:
            assert process.stdin
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(line.encode())
            if not (report := json.loads(reports.readline() or "{}")):
                raise StartupError(f"the server ended with status {process.wait()} before it was ready")
            if "error" in report:
                raise StartupError(report["error"])
            return PrivateClient(process, timeout, **report)
        except BaseException:
            _stop(process)
            raise


def _path_text(value: object) -> str:
    if not isinstance(value, os.PathLike):
        raise TypeError(f"a setting must be text, a path, a number, a list or a dict, not {value!r:.100}")
    return os.fsdecode(value)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Returns once the model's memory is free. In a forked child, Popen signals nothing."""
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


class PrivateClient(Client):
    """The client that `serve` returns. Its server ends when it is closed or dropped, or Python ends.

    `address`, `api_key` and `admin_key` let another client or process in. `http_address` is empty unless
    `http_listen` was set.
    """

    _wait_seconds = 0.0  # nothing restarts a private server
    _is_local = True

    def __init__(
        self,
        process: "subprocess.Popen[bytes]",
        timeout: float | None,
        address: str,
        http_address: str,
        api_key: str,
        admin_key: str,
    ) -> None:
        super().__init__(address, timeout=timeout, api_key=api_key, admin_key=admin_key)
        self.address, self.http_address = address, http_address
        self.api_key, self.admin_key = api_key, admin_key
        self._stop_server = weakref.finalize(self, _stop, process)

    def as_async(self) -> AsyncClient:
        """A new asyncio client of the same server. Closing it leaves the server running."""
        return _PrivateAsyncClient(self)

    def close(self) -> None:
        """Cancels the open calls, and ends the server."""
        super().close()
        self._stop_server()


class _PrivateAsyncClient(AsyncClient):
    _wait_seconds = PrivateClient._wait_seconds
    _is_local = True

    def __init__(self, owner: PrivateClient) -> None:
        keys: dict[str, Any] = {"api_key": owner.api_key, "admin_key": owner.admin_key}
        super().__init__(owner.address, timeout=owner._timeout, **keys)
        self._owner = owner  # dropping the owner would end the server
