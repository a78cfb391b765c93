"""The whole server on a loopback socket, inside the test process so that faults can be injected."""

import asyncio
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc

import tokenwire
from tokenwire.v1 import inference_pb2_grpc
from tokenwire_server.app import App
from tokenwire_server.config.reading import read_config
from tokenwire_server.engine.engine import Engine
from tokenwire_server.serving.link.host import EngineHost
from tokenwire_server.serving.link.outbox import Outbox
from tokenwire_server.startup.deployment import deploy

# Only ever reached by a test that is failing.
PATIENCE = 120
# A channel whose window stays small, so that the server's writes block after a few tokens.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
# A tiny model gains nothing from a second thread, which spins on the core of another pytest worker.
_VARIABLES = {"TOKENWIRE_LISTEN": "127.0.0.1:0", "TOKENWIRE_THREADS": "1"}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def at_once(*calls):
    """The results of the calls, each made on a thread of its own."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


class Steps:
    """Counts a backend's forward passes, and can hold or break one."""

    def __init__(self):
        self.count = 0
        self.submitted = 0
        self.failing = set()
        self.error = RuntimeError
        self.hold_at = None
        self.before_holding = lambda: None
        self.held = threading.Event()
        self.released = threading.Event()

    def __call__(self):
        self.count += 1
        if self.count in self.failing:
            raise self.error("secret detail of an injected fault")
        if self.hold_at is not None and self.count >= self.hold_at:
            self.before_holding()
            released = self.released
            self.held.set()
            released.wait(PATIENCE)

    def wait_until_held(self):
        assert self.held.wait(PATIENCE)


class EngineThread:
    """Stands in for the engine process, behind the same link."""

    pid = None

    def __init__(self, deploy):
        self._deploy = deploy
        self.connection, theirs = socket.socketpair()
        commands = theirs.makefile("rb")
        self.host = EngineHost(commands, Outbox(theirs))

        def main():
            with theirs, commands:
                self.host.run(deploy)

        threading.Thread(target=main, daemon=True).start()

    def another(self):
        return EngineThread(self._deploy)

    def end(self):
        self.connection.close()
        return "as a thread"


class Server:
    def __init__(self, model, *flags, deploy=deploy, wait=True, **connection):
        config = read_config(["--model", str(model), *map(str, flags)], _VARIABLES)
        started = Future()
        self.ended = Future()
        self._engine = EngineThread(deploy)

        async def run():
            app = App(config, self._engine)
            started.set_result((app, asyncio.get_running_loop()))
            await app.run()

        def main():
            try:
                self.ended.set_result(asyncio.run(run()))
            except BaseException as error:
                (self.ended if started.done() else started).set_exception(error)
            finally:
                self._engine.end()

        threading.Thread(target=main, daemon=True).start()
        self._app, self._loop = started.result(PATIENCE)
        self.address = self._app.address
        self.health_address, self.http_address = self._app.health_address, self._app.http_address
        self.client = tokenwire.Client(self.address, timeout=PATIENCE, **connection)
        self.channel = grpc.insecure_channel(self.address)
        self.stub = inference_pb2_grpc.InferenceServiceStub(self.channel)
        if wait:
            wait_until(lambda: self.ended.done() or self._app.engines.current.serving)
            if self.ended.done():
                self.ended.result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.begin_stop()
        self.ended.result(PATIENCE)
        self.client.close()
        self.channel.close()

    def begin_stop(self):
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._app.stopping.set)

    @property
    def host(self):
        engines = self._app.engines
        return engines._processes[engines.current].host

    @property
    def backend(self):
        return self.host.deployment.backend

    @property
    def adapter_registry(self):
        return self.host.deployment.adapter_registry

    @property
    def open_calls(self):
        """The calls that either end of the link still has."""
        return max(len(self._app._service._admission.open), len(self.host._calls))

    def release_after(self, steps, calls):
        """Let a held step go once the backend has that many jobs, so that they run together."""
        wait_until(lambda: steps.submitted == calls)
        steps.released.set()

    def together(self, calls):
        """The calls' results, all made while the model is held, and the number of steps that they took."""
        with self.steps(hold_at=1, drafting=True) as steps:
            return at_once(*calls, lambda: self.release_after(steps, len(calls)))[:-1], steps.count

    def settle(self):
        """Wait until all work has stopped, and check that no cache block is still held."""
        wait_until(lambda: not self.open_calls)
        if isinstance(self.backend, Engine):
            scheduler = self.backend.scheduler
            wait_until(lambda: not scheduler.cache.usage and not scheduler.running_set.waiting)
            wait_until(lambda: not self.backend.stalled_seconds or not self.backend.alive)  # the last step
            scheduler.audit()
        else:
            wait_until(lambda: not self.backend._waiting)
            wait_until(lambda: all(thread.name != "generate" for thread in threading.enumerate()))

    @contextmanager
    def steps(self, hold_at=None, failing=(), drafting=False):
        """Steps that may be held or broken make one token each, unless `drafting`."""
        self.settle()
        steps = Steps()
        steps.hold_at, steps.failing = hold_at, set(failing)
        if isinstance(self.backend, Engine):
            runner, run = self.backend.runner, self.backend.runner.run
            steps.before_holding = self.backend.executor.finish  # a step in flight still gives its tokens
            runner.run = lambda batch: steps() or run(batch)
            scheduler, drafter = self.backend.scheduler, self.backend.scheduler.drafter
            if (hold_at or failing) and not drafting:
                scheduler.drafter = None

            def undo():
                del runner.run
                scheduler.drafter = drafter

        else:
            undo = self.backend._wrapper._model.register_forward_pre_hook(lambda *_: steps()).remove
        backend, submit = self.backend, self.backend.submit  # a reload changes `self.backend`

        def counted_submit(job):
            submit(job)
            steps.submitted += 1

        backend.submit = counted_submit
        try:
            yield steps
        finally:
            del backend.submit
            steps.released.set()
            undo()
