"""Runs a program on a terminal of its own, as a person would."""

import os
import pty
import re
import select
import subprocess
import sys
import termios
from contextlib import contextmanager

from tests.client.support.fake_server import PATIENCE_SECONDS

# Ctrl-C is a signal only on a controlling terminal.
_LOG_IN = "import os, sys; os.login_tty(os.dup(0)); os.execvp(sys.argv[1], sys.argv[1:])"
_CSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Terminal:
    def __init__(self, screen, process):
        self._screen, self._process = screen, process
        self._read_up_to = 0
        self.received = b""

    @property
    def text(self):
        return _CSI.sub("", self.received.decode(errors="replace"))

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def expect(self, wanted):
        """Waits for text that comes after all that was expected so far."""
        while (at := self.text.find(wanted, self._read_up_to)) < 0:
            assert self._read(), f"{wanted!r} is not in {self.text[self._read_up_to :]!r}"
        self._read_up_to = at + len(wanted)

    def exit_status(self):
        while self._read():
            pass
        return self._process.wait(PATIENCE_SECONDS)

    def _read(self):
        if not select.select([self._screen], [], [], PATIENCE_SECONDS)[0]:
            return False
        try:
            data = os.read(self._screen, 65536)
        except OSError:  # Linux ends a terminal's output with an error
            return False
        self.received += data
        return bool(data)


@contextmanager
def on_terminal(command, **variables):
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 80))
    usual = {"PATH": os.environ["PATH"], "TERM": "xterm", "LC_ALL": "C.UTF-8", "PROMPT_TOOLKIT_NO_CPR": "1"}
    usual["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")  # or another checkout's client would be tested
    with subprocess.Popen(
        [sys.executable, "-c", _LOG_IN, *command], stdin=device, env=usual | variables
    ) as process:
        os.close(device)
        try:
            yield Terminal(screen, process)
        finally:
            process.kill()
            os.close(screen)
