"""The engine process's side of the link: loads the model, and carries out the front end's commands."""

import logging
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, BinaryIO

from tokenwire_server.api.errors import (
    InternalError,
    InvalidRequestError,
    LoadError,
    NotFoundError,
    RequestError,
    StartupError,
    UnavailableError,
    forget_frames,
)
from tokenwire_server.api.prefill import PoolRequest, ScoreRequest
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import RawRequest
from tokenwire_server.config.resources import end_compute_threads, return_freed_memory
from tokenwire_server.config.settings import Config
from tokenwire_server.decoding.job import Job
from tokenwire_server.engine.backend import Status
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.fair_pool import FairPool
from tokenwire_server.serving.adapter_registry import Deployment
from tokenwire_server.serving.link import messages as m
from tokenwire_server.serving.link.outbox import Outbox
from tokenwire_server.serving.memory import estimates
from tokenwire_server.serving.memory.buffers import MemoryAccount
from tokenwire_server.serving.prepare.generate import RequestPreparer
from tokenwire_server.serving.prepare.pool import prepare_pooling
from tokenwire_server.serving.prepare.prefills import Prefills
from tokenwire_server.serving.prepare.score import prepare_score

log = logging.getLogger(__name__)

_THREADS: dict[m.Pool, int] = {
    # Tokenizing takes much memory, so it gets few threads: two, so that one long prompt blocks nobody.
    "tokenize": 2,
    # A large input takes a core and 100 MB for a while, so it has a thread of low priority.
    "large": 1,
    # Compiling a grammar can take seconds, so it has threads that no other request waits for.
    "compile": 4,
    # A vision tower takes seconds too, and uses every core by itself.
    "images": 1,
    # Changes of the adapters all count as one tenant's, and so are made one at a time and in order.
    "adapters": 1,
}
_NICENESS: dict[m.Pool, int] = {"large": 10}
_TRIM_SECONDS = 10


class _Call(MemoryAccount):
    """One open call. Its memory is counted in the front end, with that of its request and its reply."""

    def __init__(self, number: int, opened: m.Open, outbox: Outbox, calls: dict[int, "_Call"]) -> None:
        self.tenant, self.request_id = opened.tenant, opened.request_id
        self._number, self._outbox, self._calls = number, outbox, calls
        self.grants: SimpleQueue[RequestError | None] = SimpleQueue()
        self.preparing: Future[None] | None = None
        self.job: Job | Prefills[Any] | None = None
        self._ended = False

    def is_over(self) -> bool:
        return self._ended

    def send(self, event: m.CallEvent) -> None:
        if m.ends_call(event):
            self.end()
        self._outbox.put(self._number, event)

    def deliver(self, item: Chunk | RequestError) -> None:
        if isinstance(item, Chunk) and item.summary is None:
            self._outbox.put(self._number, m.packed(item))
        else:
            self.send(item)

    def end(self) -> None:
        """Stop the call's work, and release its prompt and its adapter."""
        self._ended = True
        job, preparing, self.job, self.preparing = self.job, self.preparing, None, None
        for work in filter(None, (job, preparing)):
            work.cancel()
        self.grants.put(UnavailableError("the call has ended"))
        self._calls.pop(self._number, None)

    def take(self, size: int, what: str) -> None:
        self.send(m.Take(size, what))
        if refusal := self.grants.get():
            self.grants.put(refusal)  # no further Take is answered once the call has ended
            raise refusal

    def give_back(self, size: int) -> None:
        self.send(m.GiveBack(size))


class EngineHost:
    """Serves one front end."""

    deployment: Deployment

    def __init__(self, commands: BinaryIO, outbox: Outbox) -> None:
        self._commands, self._outbox = commands, outbox
        self._pools = {
            name: FairPool(name, threads, _NICENESS.get(name, 0)) for name, threads in _THREADS.items()
        }
        self._calls: dict[int, _Call] = {}
        self._held: dict[int, list[RequestPreparer]] = {}  # for each Hold, one for each Open to come
        self._closed = threading.Event()

    def run(self, deploy: Callable[[Config], Deployment]) -> None:
        """Return when the front end has closed the link, or died."""
        try:
            config = m.read_frame(self._commands)
            # A daemon thread, because a download cannot be interrupted and must not hold up the exit.
            threading.Thread(target=self._load, args=(deploy, config), name="load", daemon=True).start()
            while True:
                self._carry_out(*m.read_frame(self._commands))
        except EOFError:
            pass
        finally:
            self._closed.set()
            for call in [*self._calls.values()]:
                call.end()
            for pool in self._pools.values():
                pool.close()
            if hasattr(self, "deployment"):
                self.deployment.backend.close()

    def _load(self, deploy: Callable[[Config], Deployment], config: Config) -> None:
        try:
            self.deployment = deploy(config)
            if isinstance(backend := self.deployment.backend, Engine):
                backend.executor.one_message = self._outbox.one_message
            self._announce()
        except StartupError as error:
            self._outbox.put(m.NO_CALL, error)
        except BaseException as error:
            log.exception("loading failed")
            self._outbox.put(m.NO_CALL, StartupError(f"loading failed with {error!r:.200}"))
        while not self._closed.wait(_TRIM_SECONDS):  # return a burst's memory to the OS
            return_freed_memory()

    def _announce(self) -> None:
        info = self.deployment.info
        if info.pooling:  # leave out the head's weights, which the front end does not need
            info = replace(info, pooling=replace(info.pooling, steps=()))
        self._outbox.put(
            m.NO_CALL, m.Serving(info, self.deployment.adapter_registry.cards(), self.deployment.changes)
        )

    def _carry_out(self, number: int, command: m.Command) -> None:
        call = self._calls.get(number)
        match command:
            case m.AskStatus():
                backend = self.deployment.backend
                self._outbox.put(number, Status(backend.alive, backend.stalled_seconds, backend.stats))
            case m.SetPaused(paused) if isinstance(engine := self.deployment.backend, Engine):
                engine.set_paused(paused)
            case m.Hold(adapter, opens):
                with suppress(NotFoundError):  # it was just unloaded, which its first Open will report
                    self._held[number] = [self.deployment.adapter_registry.preparer(adapter)] * opens
            case m.Open():
                self._calls[number] = call = _Call(number, command, self._outbox, self._calls)
                _guarded(call, partial(self._open, call, command))
            case m.Start() if call:
                _guarded(call, partial(self._start, call))
            case m.Granted(refusal) if call:
                call.grants.put(refusal)
            case m.Cancel() if call:
                call.end()
            case m.Cancel():
                self._held.pop(number, None)

    def _open(self, call: _Call, opened: m.Open) -> None:
        """A request keeps the adapter that its name stood for when it arrived."""
        held = self._held.get(opened.hold) if opened.adapter else None
        preparer = held.pop() if held else self.deployment.adapter_registry.preparer(opened.adapter)

        def work() -> None:
            call.send(m.Answer(self._result(call, preparer, pickle.loads(opened.work))))

        call.preparing = self._pools[opened.pool].submit(opened.tenant, partial(_guarded, call, work))

    def _result(self, call: _Call, preparer: RequestPreparer, work: m.Work) -> object:
        match work:
            case RawRequest():
                job = preparer.prepare(work, call.deliver, call.is_over, call)
                _keep(call, job)
                prompt_ids = job.request.prompt_ids
                return m.Prepared(
                    prompt_ids, len(prompt_ids), estimates.of_request(job.request), preparer.fingerprint
                )
            case ScoreRequest():
                return _prepared(call, prepare_score(preparer, work, call, call.is_over), preparer)
            case PoolRequest():
                return _prepared(call, prepare_pooling(preparer, work, call.is_over), preparer)
            case m.Tokenize(source, envelope):
                return preparer.tokenize(source, envelope, call, call.is_over)
            case m.TokenizeBare(text):
                return preparer.tokenize_bare(text)
            case m.TokenizeSpans(text, add_special_tokens):
                return preparer.tokenize_spans(text, add_special_tokens)
            case m.LoadAdapter() | m.UnloadAdapter():
                return self._change_adapters(work)
            case m.PlanReload(source):
                try:
                    return self.deployment.successor_config(source)
                except LoadError as error:
                    raise InvalidRequestError("source", str(error)) from None

    def _change_adapters(self, change: m.LoadAdapter | m.UnloadAdapter) -> object:
        registry, loaded = self.deployment.adapter_registry, None
        try:
            if isinstance(change, m.LoadAdapter):
                loaded = registry.load(change.name, registry.allowed_source(change.source, change.is_rollout))
            else:
                registry.unload(change.name)
        except LoadError as error:
            raise InvalidRequestError("source", str(error)) from None
        finally:
            end_compute_threads()
        self._announce()
        return loaded

    def _start(self, call: _Call) -> None:
        if isinstance(job := call.job, Prefills):
            job.run(self.deployment.backend, partial(self._finish_prefills, call, job))
        elif job:
            self.deployment.backend.submit(job)

    def _finish_prefills(self, call: _Call, prefills: Prefills[Any], last: Chunk | RequestError) -> None:
        if isinstance(last, RequestError):
            return call.send(last)
        answer = partial(_guarded, call, lambda: call.send(m.Answer(prefills.results())))
        if len(prefills.jobs) == 1:  # handing it to another thread would cost more than building it
            return answer()
        # Build the results off the backend's thread, since a call can have millions of values.
        self._pools["tokenize"].submit(call.tenant, answer)
        return None


def _keep(call: _Call, job: Job | Prefills[Any]) -> None:
    job.on_start = partial(call.send, m.Began())
    call.job = job
    if call.is_over():  # the call ended meanwhile, and its cycle with the job would pin the adapter
        call.end()


def _prepared(call: _Call, prefills: Prefills[Any], preparer: RequestPreparer) -> m.Prepared:
    _keep(call, prefills)
    sizes = estimates.of_prefills(len(prefills.jobs), prefills.prompt_tokens, prefills.value_count)
    return m.Prepared((), prefills.prompt_tokens, sizes, preparer.fingerprint)


def _guarded(call: _Call, work: Callable[[], None]) -> None:
    """Do a call's work. Any failure ends that call alone."""
    try:
        work()
    except RequestError as error:
        call.send(error)
        forget_frames(error)
    except CancelledError:  # the call has ended, and its grammar's compile has stopped
        pass
    except BaseException:  # a panic in a Rust library is no Exception
        log.exception("request %r failed", call.request_id)
        call.send(InternalError(call.request_id))
