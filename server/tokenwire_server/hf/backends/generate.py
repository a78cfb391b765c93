"""The reference backend: transformers `generate` on a thread, read through a TextIteratorStreamer.

It serves every model that transformers can generate with. Three hooks hand the decisions to the job, so
that it answers as the batching engine does.
"""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, cast

import torch
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteria,
    StoppingCriteriaList,
    TextIteratorStreamer,
)

from tokenwire_server.api.errors import DeviceLostError
from tokenwire_server.api.reply import Chunk
from tokenwire_server.decoding.generation_job import GenerationJob, SampledToken
from tokenwire_server.decoding.host_sampling import sample
from tokenwire_server.decoding.job import Job
from tokenwire_server.engine.backend import CLOSE_SECONDS, EngineStats
from tokenwire_server.engine.fair_queue import FairQueue
from tokenwire_server.hf import placed
from tokenwire_server.hf.backends.beams import ReferenceSearch
from tokenwire_server.hf.lora.attached import without_peft
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.models import gpu

log = logging.getLogger(__name__)

_SCORED_ROWS_PER_CHUNK = 128


class _JobSampler(LogitsProcessor):
    """A logits processor that samples for the job, and leaves `generate` no other token."""

    def __init__(self, job: GenerationJob) -> None:
        self._job = job
        # `put` lags a step on some devices, so sampled tokens wait here for it.
        self.pending: deque[SampledToken] = deque()

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self._job.over:
            return scores
        token = self._job.advance(sample(scores[0].float().cpu().numpy(), self._job.sampler.next_input()))
        self.pending.append(token)
        forced = torch.full_like(scores, -torch.inf)
        forced[0, token.token_id] = 0
        return forced


class _JobIsOver(StoppingCriteria):
    """Stops `generate` when the job has ended or was cancelled."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        return torch.full((1,), self._job.over, dtype=torch.bool, device=input_ids.device)


class _ChunkStreamer(TextIteratorStreamer):
    """Queues the job's chunks. transformers' own streamer holds text back, and knows nothing of stops."""

    def __init__(self, tokenizer: Any, job: GenerationJob, sampler: _JobSampler) -> None:
        super().__init__(tokenizer)
        self._job = job
        self._sampler = sampler

    def put(self, value: Any) -> None:
        # The prompt comes before any sampled token, and one late token can come after the end.
        if self._sampler.pending and not self._job.over:
            self.text_queue.put(self._job.accept(self._sampler.pending.popleft()))

    def end(self) -> None:
        """`generate` skips this when it raises, so its thread calls `close` instead."""

    def close(self) -> None:
        self.text_queue.put(self.stop_signal)


class _Towers(threading.local):
    """Lends a model that was loaded without its tower the one of each thread's job."""

    current: Any = None

    def lend_to(self, model: torch.nn.Module) -> None:
        inner: Any = getattr(without_peft(model), "base_model", None)
        if hasattr(inner, "get_image_features"):

            @wraps(inner.get_image_features)  # `generate` reads its signature
            def get_image_features(*args: Any, **kwargs: Any) -> Any:
                return self.current.base_model.get_image_features(*args, **kwargs)

            inner.get_image_features = get_image_features


def _image_inputs(job: Job) -> dict[str, Any]:
    inputs = dict(images.inputs or {}) if (images := job.request.images) else {}
    for name, values in inputs.items():
        if name.endswith("token_type_ids"):  # they are the prompt's, and Score appends a candidate
            inputs[name] = torch.nn.functional.pad(values, (0, len(job.request.prompt_ids) - values.shape[1]))
    return inputs


class ModelWrapper:
    """Runs `generate` for one job at a time on each calling thread."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: Any, hooks: AdapterHooks, take_turns: bool, reset_rope: bool
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._hooks = hooks
        self._reset_rope = reset_rope
        self._towers = _Towers()
        self._towers.lend_to(model)
        self.last_progress = time.monotonic()
        # Each layer counts, since one pass over a long prompt can take minutes.
        lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
        for module in (model, *(layer for layers in lists for layer in layers if layer is not None)):
            module.register_forward_hook(self.note_progress)
        if take_turns:
            # Each thread has compute threads of its own, so passes that overlap would exceed the CPU quota.
            turn = threading.Lock()
            model.register_forward_pre_hook(lambda *_: turn.acquire() and None, prepend=True)
            model.register_forward_hook(lambda *_: turn.release(), always_call=True)

    def note_progress(self, *_: object) -> None:
        self.last_progress = time.monotonic()

    def check_devices(self) -> None:
        gpu.check_usable(placed.devices_of(self._model))

    @contextmanager
    def _computing(self, job: Job) -> Iterator[None]:
        adapter, images = job.request.adapter, job.request.images
        self._towers.current = images.tower if images else None
        try:
            with torch.inference_mode(), self._hooks.applied_throughout(adapter.weights if adapter else None):
                yield
        finally:
            self._towers.current = None

    def stream(self, job: Job) -> Iterator[Chunk]:
        """Yield the job's chunks as `generate` makes them, and raise what it raises."""
        job.start()
        prompt = torch.tensor([job.request.prompt_ids], device=self._model.device)
        if self._reset_rope:
            # Dynamic rope keeps the frequencies of the longest sequence so far, until it sees a short one.
            with self._computing(job):
                self._model(input_ids=prompt[:, :1], use_cache=False)
        if job.scoring_prompt:
            yield from (chunk for chunk in self._score_prompt(job, prompt) if chunk.prompt_logprobs)
        if not isinstance(job, GenerationJob):
            return

        mask = torch.ones_like(prompt)
        generate = partial(
            cast(Callable[..., Any], self._model.generate),
            input_ids=prompt,
            attention_mask=mask,
            **_image_inputs(job),
        )
        decode = self._search if job.request.sampling.num_beams > 1 else self._sample
        yield from decode(job, generate)
        if not job.over:
            raise RuntimeError("generate returned before the reply ended")

    def _search(self, job: GenerationJob, generate: Callable[..., Any]) -> Iterator[Chunk]:
        """No token of a beam search is certain until it has ended, so its chunks all come then."""
        with self._computing(job):
            outputs = ReferenceSearch(job).run(generate)
        yield from job.accept_all(outputs)

    def _sample(self, job: GenerationJob, generate: Callable[..., Any]) -> Iterator[Chunk]:
        sampler = _JobSampler(job)
        streamer = _ChunkStreamer(self._tokenizer, job, sampler)
        failures: list[BaseException] = []

        def run() -> None:
            try:
                with self._computing(job):
                    generate(
                        generation_config=GenerationConfig(
                            max_new_tokens=job.request.token_limit, do_sample=False, use_cache=True
                        ),
                        logits_processor=LogitsProcessorList([sampler]),
                        stopping_criteria=StoppingCriteriaList([_JobIsOver(job)]),
                        streamer=streamer,
                    )
            except BaseException as error:
                failures.append(error)
            finally:
                streamer.close()

        thread = threading.Thread(target=run, name="generate", daemon=True)
        thread.start()
        yield from cast(Iterator[Chunk], streamer)
        thread.join()
        if failures:
            raise failures[0]

    def _score_prompt(self, job: Job, prompt: torch.Tensor) -> Iterator[Chunk]:
        inputs = {"input_ids": prompt, **_image_inputs(job)}
        if encoder_ids := job.request.encoder_ids:
            inputs = {"input_ids": prompt.new_tensor([encoder_ids]), "decoder_input_ids": prompt}
        with self._computing(job):
            mask = torch.ones_like(inputs["input_ids"])
            output = self._model(**inputs, attention_mask=mask, use_cache=False)
        logits = output.logits[0, -prompt.shape[1] :]  # prompt tuning puts virtual tokens first
        for start in range(job.first_scored_row, len(logits), _SCORED_ROWS_PER_CHUNK):
            if not job.over:
                rows = logits[start : start + _SCORED_ROWS_PER_CHUNK]
                yield job.score_prompt(rows.float().cpu().numpy(), start)


class GenerateBackend:
    """Runs up to `max_running` jobs at once. Tenants take turns at the places that come free."""

    def __init__(self, wrapper: ModelWrapper, max_running: int) -> None:
        self._wrapper = wrapper
        self._waiting: FairQueue[Job] = FairQueue(lambda job: job.tenant)
        self._changed = threading.Condition()
        self._closed = False
        self._running = Counter[str]()  # by tenant
        self._workers = [
            threading.Thread(target=self._work, name="generate-reader", daemon=True)
            for _ in range(max_running)
        ]
        for worker in self._workers:
            worker.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            # Cancelled jobs no longer count against the queue's bound, so they must not pile up.
            self._waiting.drop(lambda waiting: waiting.over)
            self._waiting.append(job)
            self._changed.notify()

    @property
    def alive(self) -> bool:
        return all(worker.is_alive() for worker in self._workers)

    @property
    def stalled_seconds(self) -> float:
        return time.monotonic() - self._wrapper.last_progress if self._running else 0.0

    @property
    def stats(self) -> EngineStats:
        return EngineStats(sum([*self._running.values()]))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        deadline = time.monotonic() + CLOSE_SECONDS
        for worker in self._workers:
            worker.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        try:
            while job := self._next_job():
                self._serve(job)
        except DeviceLostError:
            log.exception("the backend has died")

    def _serve(self, job: Job) -> None:
        try:
            for chunk in self._wrapper.stream(job):
                job.emit(chunk)
        except Exception as error:
            job.fail(error)
            self._wrapper.check_devices()
        finally:
            with self._changed:
                self._running -= Counter([job.tenant])

    def _next_job(self) -> Job | None:
        with self._changed:
            while not self._closed:
                if not (job := self._waiting.head(self._running)):
                    self._changed.wait()
                    continue
                self._waiting.take(job)
                job.end_if_late()
                if not job.over:
                    if not self._running:  # being idle was no stall
                        self._wrapper.note_progress()
                    self._running[job.tenant] += 1
                    return job
        return None
