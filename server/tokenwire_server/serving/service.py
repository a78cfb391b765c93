"""The service behind every transport: admits a request, prepares it, streams its chunks and cancels it."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import RequestError, UnavailableError
from tokenwire_server.api.pooling import Task, check_task
from tokenwire_server.api.prefill import CandidateScore, Pooled, PoolRequest, Results, ScoreRequest
from tokenwire_server.api.reply import Chunk, ModelInfo, Tokenized
from tokenwire_server.api.request import Input, RawRequest
from tokenwire_server.config.settings import Config
from tokenwire_server.decoding.tools.enforcing import needs_grammar
from tokenwire_server.engine.backend import Backend
from tokenwire_server.engine.fair_pool import FairPool
from tokenwire_server.serving import footprints
from tokenwire_server.serving.admission import Admission
from tokenwire_server.serving.catalog import Catalog
from tokenwire_server.serving.images import images_of
from tokenwire_server.serving.mailbox import Mailbox
from tokenwire_server.serving.metrics import Metrics, State
from tokenwire_server.serving.pooling import prepare_pooling
from tokenwire_server.serving.prefills import Prefills
from tokenwire_server.serving.preparer import RequestPreparer
from tokenwire_server.serving.record import Record
from tokenwire_server.serving.scoring import prepare_score

_Request = TypeVar("_Request", ScoreRequest, PoolRequest)
_Result = TypeVar("_Result")

# Tokenizing takes much memory, so few do it at once; two, so that one long prompt blocks nobody.
_TOKENIZER_THREADS = 2
# Compiling a grammar can take seconds, so it has threads that no other request waits for.
_COMPILER_THREADS = 4
# So can a vision tower, which uses every core by itself.
_IMAGE_THREADS = 1


@dataclass(frozen=True)
class Deployment:
    """A model that is ready to serve."""

    catalog: Catalog
    backend: Backend
    info: ModelInfo


class Service:
    """The inference service. It runs on the event loop, and exists before the model so ports open at once."""

    def __init__(self, config: Config) -> None:
        self.deployment: Deployment | None = None
        self.fault = ""  # why the backend cannot work
        self.leaving = False  # shutting down: not ready, but calls are accepted until the drain begins
        self.metrics = Metrics(config, self._state)
        self._draining = False
        self._admission = Admission()
        self._tokenizers = FairPool("tokenize", _TOKENIZER_THREADS)
        self._compilers = FairPool("compile", _COMPILER_THREADS)
        self._image_readers = FairPool("images", _IMAGE_THREADS)

    @property
    def ready(self) -> bool:
        return self.deployment is not None and not (self.fault or self.leaving)

    def info(self) -> ModelInfo:
        return self._serving().info

    def catalog(self) -> Catalog:
        return self._serving().catalog

    async def tokenize(self, source: Input, adapter: str, record: Record) -> Tokenized:
        tokenize = partial(self.catalog().preparer(adapter).tokenize, source, record.hold, record.caller)
        return await self._tokenized(tokenize, record, self._threads_for(source))

    async def tokenize_bare(self, text: str, adapter: str, record: Record) -> Tokenized:
        """Tokenize a text alone: without a start token, --prompt-template or --prompt-as-chat."""
        tokenize = partial(self.catalog().preparer(adapter).tokenize_bare, text)
        return await self._tokenized(tokenize, record, self._tokenizers)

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
        deployment = self._serving()
        check_task(deployment.info.task, "generate")
        preparer = deployment.catalog.preparer(raw.adapter)
        record.adapter = raw.adapter
        with self._admitted(record) as mailbox:

            def deliver(item: Chunk | RequestError) -> None:
                if isinstance(item, Chunk):
                    self.metrics.note_chunk(record, item)
                    if refusal := record.hold.try_take(footprints.delivered_bytes(item), "the reply"):
                        item = refusal
                        if job := mailbox.job:
                            job.cancel()
                mailbox.put(item)

            compiles = raw.constraint or (isinstance(raw.input, Chat) and needs_grammar(raw.input))
            threads = self._threads_for(raw.input, bool(compiles))
            prepare = partial(
                preparer.prepare,
                replace(raw, party=record.party),
                deliver,
                lambda: mailbox.dropped,
                record.hold,
            )
            mailbox.job = job = await mailbox.prepared(threads.submit(record.party, prepare))
            prompt_ids = job.request.prompt_ids
            record.prompt_tokens = len(prompt_ids)
            record.hold.take(footprints.prompt_bytes(job.request), "the prompt")
            record.hold.take(footprints.scored_prompt_bytes(job.request), "the prompt's logprobs")
            deployment.backend.submit(job)
            del preparer, prepare, job  # a stalled reader keeps this frame, and it must not pin an adapter
            chunk = replace(await mailbox.take(), prompt_ids=prompt_ids)
            del prompt_ids  # for the same reason
            while chunk.summary is None:
                yield chunk
                record.hold.give_back(footprints.freed_bytes(chunk, kept))
                chunk = await mailbox.take()
            yield chunk

    async def score(self, request: ScoreRequest, record: Record) -> Results[CandidateScore]:
        return await self._prefilled("generate", prepare_score, request, record)

    async def pool(self, task: Task, request: PoolRequest, record: Record) -> Results[Pooled]:
        """Classify or embed."""
        return await self._prefilled(task, prepare_pooling, request, record)

    def set_fault(self, fault: str) -> None:
        """Record a backend fault, or clear it with "". A fault ends open calls, so callers can fail over."""
        self.fault = fault
        if fault:
            self._admission.end_all(UnavailableError(fault))

    async def drain(self, seconds: float) -> None:
        """Refuse new calls, give open ones `seconds` to finish, and end the rest."""
        self._draining = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._admission.idle.wait(), seconds)
        self._admission.end_all(UnavailableError("the server shut down before the reply was finished"))
        self._tokenizers.close()
        self._compilers.close()
        self._image_readers.close()

    def _threads_for(self, source: Input, compiles: bool = False) -> FairPool:
        return self._image_readers if images_of(source) else self._compilers if compiles else self._tokenizers

    async def _tokenized(
        self, tokenize: Callable[[], Tokenized], record: Record, threads: FairPool
    ) -> Tokenized:
        with self._admitted(record) as mailbox:
            tokenized = await mailbox.prepared(threads.submit(record.party, tokenize))
        record.hold.take(footprints.tokenized_bytes(tokenized), "the reply")
        return tokenized

    async def _prefilled(
        self,
        task: Task,
        prepare: Callable[[RequestPreparer, _Request, Callable[[], bool]], Prefills[_Result]],
        request: _Request,
        record: Record,
    ) -> Results[_Result]:
        """Run a call that generates nothing. It holds one slot, however many inputs it has."""
        deployment = self._serving()
        check_task(deployment.info.task, task)
        preparer = deployment.catalog.preparer(request.envelope.adapter)
        record.adapter = request.envelope.adapter
        with self._admitted(record) as mailbox:
            work = partial(prepare, preparer, request, lambda: mailbox.dropped)
            mailbox.job = prefills = await mailbox.prepared(self._tokenizers.submit(record.party, work))
            record.prompt_tokens = tokens = prefills.prompt_tokens
            record.hold.take(footprints.prefills_bytes(len(prefills.jobs), tokens), "the inputs")
            record.hold.take(footprints.numbers_bytes(prefills.value_count), "the reply")
            for _ in prefills.waves(deployment.backend, mailbox.put):
                await mailbox.take()
        results = await record.hold.convert(prefills.results)
        self.metrics.note_prefills(record, results.summary)
        return results

    def _serving(self) -> Deployment:
        if self._draining:
            raise UnavailableError("the server is shutting down")
        if self.deployment is None or self.fault:
            raise UnavailableError(self.fault or "the model is still loading")
        return self.deployment

    def _admitted(self, record: Record) -> AbstractContextManager[Mailbox]:
        info = self.info()
        return self._admission.admit(record.party, info.execution.max_running, info.max_queued)

    def _state(self) -> State:
        if self.deployment is None:
            return State()
        stats = self.deployment.backend.stats
        waiting = max(0, self._admission.unfinished - stats.running)
        return State(self.ready, waiting, stats, self.deployment.catalog.names())
