"""Starts the engine process, and makes sure that nothing of it outlives the front end."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

ENGINE_MODULE = "tokenwire_server.engine_main"
_USUAL_CAUSES: dict[int, str] = {
    signal.SIGKILL: ", as when memory runs out",
    signal.SIGBUS: ", as when a model's file is overwritten while it loads",
}


class EngineProcess:
    """The engine process leads a process group: a terminal's Ctrl-C misses it, and its children end too."""

    def __init__(self, module: str = ENGINE_MODULE) -> None:
        self._module = module
        self.connection, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.pid: int | None = self._process.pid

    def another(self) -> "EngineProcess":
        return EngineProcess(self._module)

    def end(self) -> str:
        """Kill what is left of the group, wait for the process, and say how it ended."""
        if self._process.returncode is None:  # the pid cannot be reused before `wait`
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
                os.killpg(self._process.pid, signal.SIGKILL)
        if (status := self._process.wait()) >= 0:
            return f"with status {status}"
        return f"by signal {-status} ({signal.strsignal(-status)}){_USUAL_CAUSES.get(-status, '')}"
