"""The front end's life cycle: open the ports, wait for the engine process's model, serve, drain."""

import asyncio
import logging
import shlex
import sysconfig
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.resources import return_freed_memory
from tokenwire_server.config.settings import Config
from tokenwire_server.serving.link.client import ENDED
from tokenwire_server.serving.link.engines import Engines
from tokenwire_server.serving.link.process import EngineProcess
from tokenwire_server.serving.memory.buffers import Buffers
from tokenwire_server.serving.service import Service
from tokenwire_server.serving.telemetry.log_stream import DROPPED_LINES
from tokenwire_server.serving.telemetry.reporter import Reporter
from tokenwire_server.transport.calls import Calls
from tokenwire_server.transport.exposure import check_exposure
from tokenwire_server.transport.grpc.server import GrpcServer
from tokenwire_server.transport.http.server import HttpServer
from tokenwire_server.transport.keys import Keys
from tokenwire_server.transport.open_files import connection_limit
from tokenwire_server.transport.send_queues import wait_until_acknowledged
from tokenwire_server.transport.tls import Certificates

log = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0
_TICKS_BETWEEN_TRIMS = 10
_REPORT_SECONDS = 1.0


def _reachable(address: str) -> str:
    return address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "127.0.0.1:")


def _sample_command(address: str, config: Config, task: str) -> str:
    """A client command for the log. Its path is absolute, as another shell may not have this venv active."""
    client = Path(sysconfig.get_path("scripts")) / "tokenwire"
    flags = ["--address", _reachable(address), *(["--tls"] if config.tls_cert else [])]
    flags += ["--api-key-file", "FILE"] if config.api_key_file else []
    if task != "generate":
        return shlex.join([str(client), "info", *flags])
    return shlex.join([str(client), "generate", *flags, "Tell me about lighthouses."])


def _page_hint(http_address: str, config: Config, task: str) -> str:
    if task != "generate":
        return ""
    if not http_address:
        return "--http-listen adds a chat page. "
    return f"Chat at {'https' if config.tls_cert else 'http'}://{_reachable(http_address)}/ in a browser. "


class App:
    """One server: its ports, its service and its backend watchdog. Build and run it on the event loop."""

    def __init__(
        self, config: Config, process: EngineProcess, on_ready: Callable[["App"], None] = lambda _: None
    ) -> None:
        check_exposure(config)
        self._on_ready = on_ready
        self._config = config
        self.engines = Engines(process, config.stuck_seconds)
        self._service = service = Service(config, self.engines)
        certificates = Certificates(config) if config.tls_cert else None
        self._reporter = Reporter(service.metrics, config.otlp_endpoint)
        service.metrics.registry.register(DROPPED_LINES)
        self._buffers = Buffers(config.max_buffer_bytes)
        self._keys = Keys(config)
        self._calls = calls = Calls(self._keys, self._reporter, self._buffers)
        max_connections = connection_limit(config)
        self._grpc = GrpcServer(service, config, calls, certificates, max_connections)
        self._http = None
        if config.http_listen:
            from tokenwire_server.transport.http.routes import application  # slow to import

            routes = application(service, calls, config)
            self._http = HttpServer(routes, config.http_listen, certificates, max_connections)
        self.address = self._grpc.address
        self.health_address = self._grpc.health_address
        self.http_address = self._http.address if self._http else ""
        self.stopping = asyncio.Event()

    async def run(self) -> None:
        """Serve until `stopping` is set."""
        ports: list[GrpcServer | HttpServer] = [self._grpc, self._http] if self._http else [self._grpc]
        for port in ports:
            await port.start()
        for kind, address in (("health probes", self.health_address), ("HTTP", self.http_address)):
            if address:
                log.info("%s on %s", kind, address)
        log.info("listening on %s, loading %s", self.address, self._config.model)
        serving = asyncio.create_task(self._serve())
        stopping = asyncio.create_task(self.stopping.wait())
        watching_keys = asyncio.create_task(self._keys.watch())
        try:
            await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
            log.info("shutting down")
        finally:
            serving.cancel()
            stopping.cancel()
            await self._drain()
            watching_keys.cancel()
            await asyncio.gather(*(port.stop() for port in ports))
            await self._calls.wait_until_reported(_REPORT_SECONDS)
            await self.engines.close()
            await asyncio.to_thread(self._reporter.close)

    async def _drain(self) -> None:
        """Fail readiness, then deliver open calls' replies. gRPC's own graceful stop would refuse probes."""
        was_ready = self._service.ready
        self._service.leaving = True
        await self._report_health()
        if was_ready:
            await asyncio.sleep(self._config.drain_delay_seconds)
        seconds = self._config.drain_seconds
        deadline = time.monotonic() + seconds
        await asyncio.gather(self._service.drain(seconds), self._calls.drain(seconds))
        ports = [int(address.rpartition(":")[2]) for address in (self.address, self.http_address) if address]
        await wait_until_acknowledged(ports, deadline - time.monotonic())

    async def _serve(self) -> None:
        """Wait for the model, and then watch its backend. Raises if the engine process ends."""
        started, engine = time.monotonic(), self.engines.current
        await self.engines.load(engine, self._config)
        if engine.serving:
            await self._report_health()
            task = engine.serving.info.task
            page = _page_hint(self.http_address, self._config, task)
            sample = _sample_command(self.address, self._config, task)
            log.info("ready after %.1f s. %sTry: %s", time.monotonic() - started, page, sample)
            self._on_ready(self)
            await self._watch()
        self._service.set_fault(ENDED)
        await self._report_health()
        raise StartupError(f"{ENDED} {await self.engines.ending(self.engines.current)}")

    async def _watch(self) -> None:
        """Keep liveness in step with the backend, until the current engine process ends."""
        for tick in count(1):
            with suppress(TimeoutError):
                await asyncio.wait_for(self.engines.current.ended.wait(), _WATCH_SECONDS)
            await self.engines.refresh_status()
            if self.engines.current.ended.is_set():
                return
            if tick % _TICKS_BETWEEN_TRIMS == 0:  # return a burst's memory to the OS
                asyncio.get_running_loop().run_in_executor(None, return_freed_memory)
            if (fault := self._fault()) != self._service.fault:
                log.critical("%s", f"{fault}; liveness fails" if fault else "the backend is working again")
                self._service.set_fault(fault)
                await self._report_health()

    def _fault(self) -> str:
        engine = self.engines.current
        if not engine.status.alive:
            return "the backend has died"
        if engine.stalled_seconds > (limit := self._config.stuck_seconds):
            return f"the backend has made no progress for {limit} s"
        return ""

    async def _report_health(self) -> None:
        await self._grpc.report(ready=self._service.ready, alive=not self._service.fault)
