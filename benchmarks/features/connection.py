"""A running server's four interfaces."""

import http.client
import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

import tokenwire
from benchmarks.harness.systems import free_port, tokenwire_server
from tokenwire.v1.inference_pb2_grpc import InferenceServiceStub


class CallError(Exception):
    """An HTTP call or a command failed."""


class Connection:
    def __init__(self, address: str, http_port: int, channel: grpc.Channel, client: tokenwire.Client) -> None:
        self.stub: Any = InferenceServiceStub(channel)
        self.client = client
        self._address, self._http_port = address, http_port
        self._thread = threading.local()

    def post(self, path: str, body: dict[str, Any]) -> Any:
        """Each thread keeps one connection open."""
        if not hasattr(self._thread, "http"):
            self._thread.http = http.client.HTTPConnection("127.0.0.1", self._http_port)
        self._thread.http.request("POST", path, json.dumps(body).encode())
        response = self._thread.http.getresponse()
        reply = json.loads(response.read())
        if response.status != 200:
            raise CallError(f"{path}: {reply}")
        return reply

    def command(self, name: str, *arguments: str, stdin: str = "") -> Any:
        """Runs the command in a new process, and gives what it prints with --json."""
        words = [sys.executable, "-m", "tokenwire", name, *arguments, "--json", "--address", self._address]
        done = subprocess.run(words, input=stdin, capture_output=True, text=True)
        if done.returncode:
            raise CallError(f"tokenwire {name}: {done.stderr.strip()}")
        return json.loads(done.stdout)


@contextmanager
def connected(model: str, *flags: str) -> Iterator[Connection]:
    port = free_port()
    with (
        tokenwire_server(model, "--http-listen", f"127.0.0.1:{port}", *flags) as server,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        tokenwire.Client(server.address) as client,
    ):
        yield Connection(server.address, port, channel, client)
