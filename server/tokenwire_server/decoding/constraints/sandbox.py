"""The grammar sandbox: compiles each new grammar in a subprocess before the server does.

A long chain of rules or references overflows llguidance's stack, and some short patterns take it minutes.
Neither can be caught or stopped on a thread.
"""

import atexit
import json
import signal
import subprocess
import sys
from collections import deque
from functools import lru_cache
from pathlib import Path

CPU_SECONDS = 3.0
_MEMORY_BYTES = 2**29


class _Worker:
    """A sandbox subprocess. It exits when its stdin closes, and so with the server."""

    def __init__(self) -> None:
        script = Path(__file__).with_name("sandbox_worker.py")
        self.process = subprocess.Popen(
            [sys.executable, "-P", script, str(CPU_SECONDS), str(_MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of a Ctrl-C, while the server drains
        )
        assert self.process.stdin
        assert self.process.stdout
        self._input, self._output = self.process.stdin, self.process.stdout
        if not self._output.readline():
            raise RuntimeError(f"the grammar worker did not start, and ended with {self.close()}")

    def compile(self, grammar: str) -> bytes:
        self._input.write(grammar.encode() + b"\n")
        self._input.flush()
        return self._output.readline()

    def close(self) -> int:
        self.process.communicate()
        return self.process.returncode


_idle: deque[_Worker] = deque()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


def _take_worker() -> _Worker:
    try:
        while (worker := _idle.pop()).process.poll() is not None:
            worker.close()
    except IndexError:
        return _Worker()
    return worker


@lru_cache(maxsize=128)
def problem_with(grammar: str) -> str:
    """Compile a serialized, one-line grammar in the sandbox. Returns its error, or "" if it has none."""
    worker = _take_worker()
    if answer := worker.compile(grammar):
        _idle.append(worker)
        return str(json.loads(answer))
    status = worker.close()
    if status == -signal.SIGPROF:
        return f"it takes more than {CPU_SECONDS:g} s to compile"
    if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return "it is too large, or its rules or references chain too deeply"
    raise RuntimeError(f"the grammar worker ended with {status}")
