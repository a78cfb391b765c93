"""The server that `tokenwire.serve` starts: on a loopback port, behind new keys, for as long as its parent.

Its arguments are the parent's pid and the number of a pipe. It reads the settings from stdin, and writes to
the pipe how to reach it, or why it cannot start. Both are JSON.
"""

import json
import os
import secrets
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from typing import IO, NoReturn

from tokenwire_server.api.errors import StartupError
from tokenwire_server.launch import launch, print_failure

_WATCH_SECONDS = 0.5
# What the caller's keywords replace. None keeps a deployment's variables and config file from setting it.
_DEFAULTS = {
    "log_level": "warning",
    "drain_delay_seconds": 0,
    "drain_seconds": 0,
    **dict.fromkeys(("http_listen", "health_listen", "allow_origin", "vllm_metrics")),
}
_UNSET = ("tls_cert", "tls_key", "tls_client_ca", "allow_anonymous", "rollouts", "check", "check_prompts")


def _end_with(parent: int) -> NoReturn:
    """Polls, since PR_SET_PDEATHSIG fires when the parent's thread ends, and its forks hold a pipe open."""
    while True:
        if os.getppid() != parent:
            os.kill(os.getpid(), signal.SIGTERM)  # the second one ends a shutdown that is slow
        time.sleep(_WATCH_SECONDS)


def _key_file(file: IO[str], key: str) -> str:
    """The path of an unlinked file, which a kill cannot leave behind."""
    file.write(key)
    file.seek(0)
    return f"/dev/fd/{file.fileno()}"


def main() -> NoReturn:
    parent, descriptor = map(int, sys.argv[1:])
    threading.Thread(target=_end_with, args=(parent,), name="parent", daemon=True).start()
    pipe = os.fdopen(descriptor, "w")
    settings = json.loads(sys.stdin.readline())
    api_key, admin_key = secrets.token_urlsafe(), secrets.token_urlsafe()

    def report(**facts: str) -> None:
        with suppress(BrokenPipeError), pipe:  # the parent has died, or stopped waiting
            print(json.dumps(facts), file=pipe)

    def fail(error: StartupError) -> None:
        if pipe.closed:
            print_failure(error)
        else:
            report(error=str(error))

    with tempfile.TemporaryFile("w+") as api_file, tempfile.TemporaryFile("w+") as admin_file:
        private = {
            "listen": "127.0.0.1:0",
            "api_key_file": _key_file(api_file, api_key),
            "admin_key_file": _key_file(admin_file, admin_key),
            **dict.fromkeys(_UNSET),
        }
        if "api_key_file" in settings:  # the owner's client then calls with its admin key
            del private["api_key_file"]
            api_key = admin_key
        if taken := settings.keys() & private.keys():
            report(error=f"a private server takes no {min(taken)}; for that, run tokenwire-server")
            sys.exit(1)
        # The only caller is the user who owns the process, so every folder of theirs may be loaded.
        roots = settings.pop("adapter_root", [])
        settings["adapter_root"] = [*(roots if isinstance(roots, list) else [roots]), "/"]
        launch(
            [f"--{name}={settings.pop(name)}" for name in ("model", "config") if name in settings],
            _DEFAULTS | settings | private,
            on_ready=lambda app: report(
                address=app.address, http_address=app.http_address, api_key=api_key, admin_key=admin_key
            ),
            on_failure=fail,
        )


if __name__ == "__main__":
    main()
