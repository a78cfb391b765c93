"""The installed commands, as real processes."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.server import PATIENCE, wait_until

BIN = Path(sys.executable).parent


def needs(program):
    """In CI a missing tool is a failure."""
    return pytest.mark.skipif(
        not shutil.which(program) and not os.environ.get("CI"), reason=f"needs {program}"
    )


@contextmanager
def reserved_ports(count):
    """Ports that a server can take by number, and that the system meanwhile gives to no one else."""
    with ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield [holder.getsockname()[1] for holder in holders]


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE, **options
    )


@dataclass
class ServerProcess:
    process: subprocess.Popen
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def address(self):
        return re.search(r"listening on (\S+),", self.log)[1]

    @property
    def health_address(self):
        return re.search(r"health probes on (\S+)", self.log)[1]

    @property
    def http_address(self):
        return re.search(r"HTTP on (\S+)", self.log)[1]


@contextmanager
def server_process(model, *flags, command=BIN / "tokenwire-server", until="ready after", **variables):
    arguments = list(map(str, [command, "--model", model, *flags]))
    variables["TOKENWIRE_LISTEN"] = "127.0.0.1:0"
    with tempfile.TemporaryDirectory() as folder:
        log_path = Path(folder) / "log"
        with log_path.open("w") as log:
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            process = subprocess.Popen(arguments, stdout=log, stderr=log, env=environment, cwd=folder)
        server = ServerProcess(process, log_path)
        try:
            wait_until(lambda: until in server.log or process.poll() is not None)
            assert process.poll() is None, server.log
            yield server
        finally:
            process.kill()
            process.wait()
