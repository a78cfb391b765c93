"""The engine processes of a front end: one, and during a reload a second.

A reload starts a whole new process, so the load holds no GIL that streams need, a crash in it harms no call,
no cache of any kind crosses over, and the old model's memory is certain to be freed.
"""

import asyncio
import logging
import time
from contextlib import ExitStack

from tokenwire_server.api.errors import InternalError
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.backend import CLOSE_SECONDS, EngineStats
from tokenwire_server.serving.link.client import EngineClient
from tokenwire_server.serving.link.messages import NO_CALL, Serving, SetPaused
from tokenwire_server.serving.link.process import EngineProcess
from tokenwire_server.serving.telemetry.record import Record

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# An old engine without work waits this long for its open calls, whose readers may have stalled for good.
IDLE_SECONDS = 30.0


class Engines:
    """Build and use it on the event loop."""

    def __init__(self, process: EngineProcess, stuck_seconds: int) -> None:
        self.current = EngineClient()
        self._processes = {self.current: process}  # also the one that is loading or draining
        self._stuck_seconds = stuck_seconds
        self._chosen: dict[ExitStack, EngineClient] = {}  # by the `on_end` that a call's records share
        self._draining: asyncio.Task[None] | None = None
        self._past_preemptions = 0
        self._paused = False

    async def load(self, engine: EngineClient, config: Config) -> None:
        await engine.connect(self._processes[engine].connection, config)
        await engine.loaded()

    async def ending(self, engine: EngineClient) -> str:
        """Kill what is left of an engine's process, and say how it ended."""
        return await asyncio.to_thread(self._processes[engine].end)

    def of(self, record: Record) -> EngineClient:
        """The engine of a call. All its replies go to the one that was current when it first asked."""
        if record.on_end not in self._chosen:
            self._chosen[record.on_end] = self.current
            record.on_end.callback(self._chosen.pop, record.on_end)
        return self._chosen[record.on_end]

    def pids(self) -> list[int]:
        return [process.pid for process in self._processes.values() if process.pid]

    def stats(self) -> EngineStats:
        each = [engine.status.stats for engine in self._processes]
        return EngineStats(
            sum(stats.running for stats in each),
            max((stats.cache_usage for stats in each), default=0),
            sum(stats.preemptions for stats in each) + self._past_preemptions,
        )

    async def refresh_status(self) -> None:
        await asyncio.gather(*(engine.refresh_status() for engine in self._processes))

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        for engine in self._processes:
            if engine.serving:
                engine.send(NO_CALL, SetPaused(paused))

    async def wait_until_drained(self) -> None:
        """Wait for the end of the process that the last reload replaced."""
        if self._draining:
            await asyncio.shield(self._draining)

    async def replace(self, config: Config, request_id: str) -> Serving:
        """Load a model in a new process, and then make that current. If this raises, nothing has changed."""
        engine = EngineClient()
        self._processes[engine] = self._processes[self.current].another()
        try:
            await self.load(engine, config)
            if engine.ended.is_set() or not engine.serving:
                ending = await self.ending(engine)
                raise InternalError(request_id, f"the new engine process has ended {ending}")
        except BaseException:
            self._draining = asyncio.create_task(self._end(engine, 0))
            raise
        old, self.current = self.current, engine
        self.set_paused(self._paused)
        self._draining = asyncio.create_task(self._drain(old))
        return engine.serving

    def kill(self) -> None:
        for process in self._processes.values():
            process.end()

    async def close(self) -> None:
        """Close every link, and give the processes a moment to follow."""
        await asyncio.gather(*(engine.close(CLOSE_SECONDS) for engine in self._processes))
        await self.wait_until_drained()
        self.kill()

    async def _drain(self, old: EngineClient) -> None:
        busy_at = time.monotonic()
        while old in self._chosen.values() and not old.ended.is_set():
            if not old.status.alive or old.stalled_seconds > self._stuck_seconds:
                log.error("the old model's backend has died or is stuck, so its calls are ended")
                break
            if old.calls:
                busy_at = time.monotonic()
            elif time.monotonic() - busy_at > IDLE_SECONDS:
                break
            await asyncio.sleep(_POLL_SECONDS)
        await old.refresh_status()
        await self._end(old, CLOSE_SECONDS)
        log.info("the old model's process has ended")

    async def _end(self, engine: EngineClient, seconds: float) -> None:
        await engine.close(seconds)
        await self.ending(engine)
        del self._processes[engine]
        self._past_preemptions += engine.status.stats.preemptions
