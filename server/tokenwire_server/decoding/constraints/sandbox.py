"""The grammar sandbox: compiles each new grammar in a subprocess before the server does.

A long chain of rules or references overflows llguidance's stack, and some short patterns take it minutes.
Neither can be caught or stopped on a thread.
"""

import atexit
import hashlib
import json
import select
import signal
import subprocess
import sys
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from pathlib import Path

CPU_SECONDS = 3.0
_MEMORY_BYTES = 2**29
_LOOK_MILLISECONDS = 50
_REMEMBERED, _LONGEST_PROBLEM = 1024, 4096


class _Worker:
    """A sandbox subprocess. It exits when its stdin closes, and so with the server."""

    def __init__(self) -> None:
        script = Path(__file__).with_name("sandbox_worker.py")
        self.process = subprocess.Popen(
            [sys.executable, "-P", script, str(CPU_SECONDS), str(_MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # A new group keeps Ctrl-C away. A new session would too, but Linux would ignore its niceness.
            process_group=0,
        )
        assert self.process.stdin
        assert self.process.stdout
        self._input, self._output = self.process.stdin, self.process.stdout
        if not self._output.readline():
            raise RuntimeError(f"the grammar worker did not start, and ended with {self.close()}")

    def compile(self, grammar: str, is_over: Callable[[], bool]) -> bytes:
        self._input.write(grammar.encode() + b"\n")
        self._input.flush()
        answered = select.poll()
        answered.register(self._output, select.POLLIN)
        while not answered.poll(_LOOK_MILLISECONDS):
            if is_over():
                self.process.kill()
                self.close()
                raise CancelledError
        return self._output.readline()

    def close(self) -> int:
        self.process.communicate()
        return self.process.returncode


_idle: deque[_Worker] = deque()
_problems: OrderedDict[bytes, str] = OrderedDict()  # by the grammar's hash, least recently used first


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


def problem_with(grammar: str, is_over: Callable[[], bool] = lambda: False) -> str:
    """Compile a serialized, one-line grammar in the sandbox. Returns its error, or "" if it has none."""
    key = hashlib.sha256(grammar.encode()).digest()
    if (problem := _problems.pop(key, None)) is None:
        problem = _compile(grammar, is_over)
    _problems[key] = problem
    if len(_problems) > _REMEMBERED:
        _problems.popitem(last=False)
    return problem


def _compile(grammar: str, is_over: Callable[[], bool]) -> str:
    worker = _take_worker()
    if answer := worker.compile(grammar, is_over):
        _idle.append(worker)
        return str(json.loads(answer))[:_LONGEST_PROBLEM]
    status = worker.close()
    if status == -signal.SIGPROF:
        return f"it takes more than {CPU_SECONDS:g} s to compile"
    if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return "it is too large, or its rules or references chain too deeply"
    raise RuntimeError(f"the grammar worker ended with {status}")
