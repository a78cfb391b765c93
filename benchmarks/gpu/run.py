"""What the parts of the benchmark share: the options, the time limit, the report and the failures."""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO

from benchmarks.gpu.options import saved_model


class CheckError(Exception):
    """A failure whose message says all, so that it needs no traceback."""


@contextmanager
def process_group(
    command: Sequence[str], output: IO[str] | int, variables: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[str]]:
    """Ends the command's children too, since one that stayed would keep the card's memory."""
    process = subprocess.Popen(
        command,
        env=os.environ | {"PYTHONUNBUFFERED": "1", **(variables or {})},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@dataclass(frozen=True)
class Run:
    options: argparse.Namespace
    deadline: float  # by time.monotonic
    failures: list[str] = field(default_factory=list)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def append(self, file: str, line: str) -> None:
        with (self.options.out / file).open("a") as stream:
            print(line, file=stream)

    def say(self, text: str) -> None:
        print(text, flush=True)
        self.append("report.txt", text)

    def fail(self, problem: str) -> None:
        """Note a failure and go on, since time on a card is scarce."""
        self.failures.append(problem.partition("\n")[0])
        self.say(f"FAILED: {problem}")

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(f"{what}: {error if isinstance(error, CheckError) else repr(error)}")

    def python(self, *arguments: str) -> None:
        """Run Python within the time limit, and add what it prints to the report."""

        def copy_output() -> None:
            for line in process.stdout or ():
                self.say(line.rstrip("\n"))

        copier = threading.Thread(target=copy_output)
        with process_group([sys.executable, *arguments], subprocess.PIPE) as process:
            copier.start()
            with suppress(subprocess.TimeoutExpired):
                process.wait(self.seconds_left)
            status = process.returncode
        copier.join()
        if status != 0:
            raise CheckError("it ran out of time" if status is None else f"it ended with status {status}")

    def make_model(self) -> None:
        if not saved_model(self.options).stamp.exists():
            started = time.monotonic()
            self.python("-m", "benchmarks.gpu.models", *sys.argv[1:])
            self.say(f"The random weights took {time.monotonic() - started:.0f} s.")
