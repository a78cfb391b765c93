"""The server's life: open the port, load the model, serve, drain."""

import asyncio
import logging
import shlex
import sysconfig
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from tokenwire_server.config.settings import Config
from tokenwire_server.service import Deployment, Service
from tokenwire_server.transport.grpc_server import GrpcServer

log = logging.getLogger(__name__)


def _deploy(config: Config) -> Deployment:
    # Importing torch takes seconds, and probes are answered meanwhile.
    from tokenwire_server.deploy.deployment import deploy

    return deploy(config)


def _sample_command(address: str) -> str:
    """Ready to paste into another terminal, where this virtual environment may not be active."""
    client = Path(sysconfig.get_path("scripts")) / "tokenwire"
    reachable = address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
    return shlex.join([str(client), "generate", "--address", reachable, "Tell me about lighthouses."])


class App:
    """Built and run on the event loop."""

    def __init__(self, config: Config, deploy: Callable[[Config], Deployment] = _deploy) -> None:
        self._config = config
        self._deploy = deploy
        self._service = Service()
        self._grpc = GrpcServer(self._service, config)
        self.address = self._grpc.address
        self.stopping = asyncio.Event()

    async def run(self) -> None:
        """Serve until `stopping` is set."""
        await self._grpc.start()
        log.info("listening on %s, loading %s", self.address, self._config.model)
        serving = asyncio.create_task(self._serve())
        stopping = asyncio.create_task(self.stopping.wait())
        try:
            await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
                await stopping
            log.info("shutting down")
        finally:
            serving.cancel()
            stopping.cancel()
            await self._grpc.report(ready=False)
            # gRPC's own graceful stop would refuse probes, so the service drains first.
            await self._service.drain(self._config.drain_seconds)
            await self._grpc.stop()
            if self._service.deployment is not None:
                await asyncio.to_thread(self._service.deployment.backend.close)

    async def _serve(self) -> None:
        """Load the model, and return only if its backend dies."""
        started = time.monotonic()
        deployment = self._service.deployment = await self._load()
        await self._grpc.report(ready=True)
        log.info("ready after %.1f s. Try: %s", time.monotonic() - started, _sample_command(self.address))
        while deployment.backend.alive:
            await asyncio.sleep(1)
        log.critical("the backend has died; reporting liveness as NOT_SERVING")
        await self._grpc.report(ready=False, alive=False)

    async def _load(self) -> Deployment:
        # A daemon thread, because a download cannot be interrupted and must not hold up the exit.
        result: Future[Deployment] = Future()
        result.set_running_or_notify_cancel()

        def load() -> None:
            try:
                result.set_result(self._deploy(self._config))
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=load, name="load", daemon=True).start()
        return await asyncio.wrap_future(result)
