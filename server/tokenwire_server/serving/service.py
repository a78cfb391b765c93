"""The service behind every transport: admits a call, hands it to the engine process and streams it."""

import asyncio
import logging
import pickle
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractContextManager, ExitStack, aclosing, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import (
    InternalError,
    InvalidRequestError,
    NoMemoryError,
    NoRoomError,
    RequestError,
    StartupError,
    UnavailableError,
    WrongTaskError,
)
from tokenwire_server.api.limits import MAX_LABEL_BYTES
from tokenwire_server.api.pooling import Task, check_task
from tokenwire_server.api.prefill import CandidateScore, Pooled, PoolRequest, Results, ScoreRequest
from tokenwire_server.api.reply import AdapterInfo, Chunk, ModelInfo, Tokenized
from tokenwire_server.api.request import Input, RawRequest
from tokenwire_server.config.settings import Config
from tokenwire_server.serving.admission import Admission
from tokenwire_server.serving.link import messages
from tokenwire_server.serving.link.engines import Engines
from tokenwire_server.serving.mailbox import Mailbox
from tokenwire_server.serving.memory import estimates
from tokenwire_server.serving.prepare.image_encoding import images_of
from tokenwire_server.serving.served_models import ModelCard, ServedModels
from tokenwire_server.serving.telemetry.metrics import Metrics, State
from tokenwire_server.serving.telemetry.record import Record

log = logging.getLogger(__name__)

_LARGE_INPUT_BYTES = 128 * 2**10


def _pool_for(source: Input, compiles: bool = False) -> messages.Pool:
    return "images" if images_of(source) else "compile" if compiles else "tokenize"


class Service:
    """The inference service. It runs on the event loop, and exists before the model so ports open at once."""

    def __init__(self, config: Config, engines: Engines) -> None:
        self.engines = engines
        self.fault = ""  # why the backend cannot work
        self.leaving = False  # shutting down: not ready, but calls are accepted until the drain begins
        self.metrics = Metrics(config, self._state, engines.pids)
        self._draining = False
        self._admission = Admission()
        self._reloading = asyncio.Lock()
        # An adapter that changed during a reload would be lost with the old model.
        self._changing = asyncio.Lock()

    @property
    def ready(self) -> bool:
        return self.engines.current.serving is not None and not (self.fault or self.leaving)

    def info(self) -> ModelInfo:
        return self._serving().info

    def models(self) -> ServedModels[ModelCard]:
        return self._serving().models

    async def tokenize(
        self,
        source: Input,
        adapter: str,
        record: Record,
        add_special_tokens: bool = True,
        spans: bool = False,
    ) -> Tokenized:
        """Without special tokens, a text has no start token, --prompt-template or --prompt-as-chat."""
        self.models().find(adapter)
        work: messages.Work = messages.Tokenize(source, record.envelope(adapter, ""))
        if spans:
            if not isinstance(source, str):
                raise InvalidRequestError("return_spans", "is only for a prompt")
            work = messages.TokenizeSpans(source, add_special_tokens)
        elif not add_special_tokens:
            if not isinstance(source, str):
                raise InvalidRequestError("add_special_tokens", "can be false only for a prompt")
            work = messages.TokenizeBare(source)
        with self._admitted(record) as mailbox:
            tokenized: Tokenized = await self._ask(mailbox, work, _pool_for(source), adapter, record)
        record.reservation.take(estimates.tokenized_bytes(tokenized), "the reply")
        return tokenized

    def hold_adapter(self, adapter: str, replies: int, record: Record) -> None:
        """Give all of a call's replies one version of an adapter, even if it is replaced or unloaded."""
        self._check("generate", adapter, record)
        engine = self.engines.of(record)
        record.hold = engine.hold(messages.Hold(adapter, replies))
        record.on_end.callback(engine.send, record.hold, messages.Cancel())

    async def generate(self, raw: RawRequest, record: Record) -> Chunk:
        parts: list[Chunk] = []
        async with aclosing(self.stream(raw, record, kept=True)) as chunks:
            async for chunk in chunks:
                Chunk.gather(parts, chunk)
        return Chunk.join(parts)

    async def stream(
        self, raw: RawRequest, record: Record, kept: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """Yield a request's chunks. Closing the generator, or cancelling its reader, cancels the job.

        A chunk counts against the caller's buffers until the next is asked for, or if `kept` to the end.
        """
        self._check("generate", raw.envelope.adapter, record)
        compiles = raw.constraint or (isinstance(raw.input, Chat) and raw.input.needs_grammar)
        pool = _pool_for(raw.input, bool(compiles))
        with self._admitted(record) as mailbox:
            prompt_ids = await self._start(mailbox, replace(raw, streamed=not kept), pool, record)
            chunk = replace(await mailbox.take(), prompt_ids=prompt_ids, fingerprint=record.fingerprint or "")
            del prompt_ids  # a stalled reader would keep the ids alive in this frame
            while True:
                try:
                    yield chunk
                finally:  # after the last chunk too, since a call's other replies share the reservation
                    record.reservation.give_back(estimates.freed_bytes(chunk, kept))
                if chunk.summary is not None:
                    return
                chunk = await mailbox.take()

    async def score(self, request: ScoreRequest, record: Record) -> Results[CandidateScore]:
        return await self._prefilled("generate", request, record)

    async def pool(self, task: Task, request: PoolRequest, record: Record) -> Results[Pooled]:
        """Classify or embed."""
        return await self._prefilled(task, request, record)

    async def load_adapter(
        self, name: str, source: str, record: Record, is_rollout: bool = False
    ) -> AdapterInfo:
        change = messages.LoadAdapter(name, source, is_rollout)
        async with self._changing:
            adapter: AdapterInfo = await self._administer(change, record)
        return adapter

    async def unload_adapter(self, name: str, record: Record) -> None:
        async with self._changing:
            await self._administer(messages.UnloadAdapter(name), record)

    async def reload(self, source: str, record: Record) -> messages.Serving:
        """Serve another checkpoint. Reloads take turns, so that no more than two models are in memory."""
        async with self._reloading:
            await self.engines.wait_until_drained()
            async with self._changing:
                with ExitStack() as planning:  # or this call would keep the old engine from ending
                    config = await self._administer(
                        messages.PlanReload(source), replace(record, on_end=planning)
                    )
                try:
                    serving = await self.engines.replace(config, record.request_id)
                except NoMemoryError as error:
                    raise NoRoomError(str(error)) from None
                except StartupError as error:
                    log.warning("keeping the old model: %s", error)
                    raise InvalidRequestError("source", str(error)) from None
        info, changes = serving.info, ", ".join(serving.changes) or "nothing"
        log.info(
            "now serving %r as %s; beside the weights, changed: %s", info.model, info.fingerprint, changes
        )
        return serving

    def set_paused(self, paused: bool) -> None:
        """While the engine is paused, requests are still admitted, and wait with those that have begun."""
        info = self.info()
        check_task(info.task, "generate")
        if info.execution.backend != "batching":
            raise WrongTaskError("only the batching backend can pause")
        self.engines.set_paused(paused)

    def set_fault(self, fault: str) -> None:
        """Record a backend fault, or clear it with "". A fault ends open calls, so callers can fail over."""
        self.fault = fault
        if fault:
            self._admission.end_all(UnavailableError(fault))

    async def drain(self, seconds: float) -> None:
        """Refuse new calls, give open ones `seconds` to finish, and end the rest."""
        self.engines.set_paused(False)
        self._draining = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._admission.idle.wait(), seconds)
        self._admission.end_all(UnavailableError("the server shut down before the reply was finished"))

    async def _prefilled(
        self, task: Task, request: ScoreRequest | PoolRequest, record: Record
    ) -> Results[Any]:
        """Run a call that generates nothing. It holds one slot, however many inputs it has."""
        self._check(task, request.envelope.adapter, record)
        with self._admitted(record) as mailbox:
            pool = _pool_for(request.input) if isinstance(request, ScoreRequest) else "tokenize"
            await self._start(mailbox, request, pool, record)
            results: Results[Any] = await mailbox.answer()
        self.metrics.note_prefills(record, results.summary)
        return results

    async def _start(
        self, mailbox: Mailbox, request: messages.Work, pool: messages.Pool, record: Record
    ) -> Sequence[int]:
        """Have a job prepared, count its memory, and start it. Returns its prompt."""
        prepared: messages.Prepared = await self._ask(mailbox, request, pool, record.adapter, record)
        # An adapter or the model may have been replaced since the check.
        record.prompt_tokens, record.fingerprint = prepared.prompt_tokens, prepared.fingerprint
        for what, size in prepared.sizes.items():
            record.reservation.take(size, what)
        assert mailbox.remote
        mailbox.remote.start()
        return prepared.prompt_ids

    async def _administer(self, work: messages.Admin, record: Record) -> Any:
        self._serving()
        with closing(Mailbox()) as mailbox:  # it takes no slot
            return await self._ask(mailbox, work, "adapters", "", record)

    async def _ask(
        self, mailbox: Mailbox, work: messages.Work, pool: messages.Pool, adapter: str, record: Record
    ) -> Any:
        """Send work to the engine process and await its answer. The pickled copy is counted meanwhile."""
        data = await record.reservation.convert(partial(pickle.dumps, work, pickle.HIGHEST_PROTOCOL))
        mailbox.raise_if_failed()  # admission may have displaced the call meanwhile
        if pool == "tokenize" and len(data) > _LARGE_INPUT_BYTES:
            pool = "large"
        tenant = "" if pool == "adapters" else record.tenant  # one tenant's tasks run in order
        with record.reservation.borrowed(len(data), "the request"):
            request_id = record.request_id[:MAX_LABEL_BYTES]
            opened = messages.Open(data, pool, tenant, adapter, request_id, record.hold)
            mailbox.remote = self.engines.of(record).open(
                opened, record.reservation, partial(self._receive, mailbox, record)
            )
            del data, opened
            return await mailbox.answer()

    def _receive(
        self, mailbox: Mailbox, record: Record, item: Chunk | messages.Answer | RequestError, sent: float
    ) -> None:
        """Take an event from the link. This must not raise, or the link would close for all calls."""
        refusal: RequestError | None = None
        try:
            if isinstance(item, Chunk):
                self.metrics.note_chunk(record, item, sent)
                refusal = record.reservation.try_take(estimates.delivered_bytes(item), "the reply")
        except Exception:
            log.exception("request %r failed", request_id := record.request_id[:MAX_LABEL_BYTES])
            refusal = InternalError(request_id)
        mailbox.put(refusal or item)
        if refusal:
            mailbox.close()

    def _check(self, task: Task, adapter: str, record: Record) -> None:
        check_task(self.info().task, task)
        if not record.hold:
            record.fingerprint, record.adapter = self.models().find(adapter).fingerprint, adapter

    def _serving(self) -> messages.Serving:
        if self._draining:
            raise UnavailableError("the server is shutting down")
        if (serving := self.engines.current.serving) is None or self.fault:
            raise UnavailableError(self.fault or "the model is still loading")
        return serving

    def _admitted(self, record: Record) -> AbstractContextManager[Mailbox]:
        info = self.info()
        return self._admission.admit(record.tenant, info.execution.max_running, info.max_queued)

    def _state(self) -> State:
        if (serving := self.engines.current.serving) is None:
            return State()
        stats = self.engines.stats()
        waiting = max(0, self._admission.unfinished - stats.running)
        return State(self.ready, waiting, stats, serving.models.names(), serving.info.fingerprint)
