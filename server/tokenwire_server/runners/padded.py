"""The padded backend: transformers' own class classifies or embeds a batch of inputs in one forward pass.

Each round takes the waiting inputs of all callers in fair turns, and sorts them into batches of like length.
"""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenwire_server.api.errors import DeviceLostError, UnavailableError
from tokenwire_server.decoding.job import Job
from tokenwire_server.decoding.prefill_job import PrefillJob
from tokenwire_server.decoding.sampler_io import Logits
from tokenwire_server.engine.backend import CLOSE_SECONDS, EngineStats
from tokenwire_server.engine.fair_queue import FairQueue
from tokenwire_server.models import gpu, placement
from tokenwire_server.models.adapters.hooks import AdapterHooks
from tokenwire_server.models.adapters.low_rank import BaseLayer, Updates

log = logging.getLogger(__name__)

# The tokens of a round, which bound a newcomer's wait, and what one more pass costs, counted in tokens.
_CPU_TOKENS, _GPU_TOKENS = (4096, 32), (32768, 2048)


@dataclass(frozen=True, eq=False)
class PaddedAdapter:
    updates: Updates
    head: Mapping[str, Tensor] = field(
        default_factory=dict
    )  # in place of the model's parameters of those names


class PaddedModel:
    """Runs inputs that are padded on the right. One thread calls it at a time."""

    def __init__(self, model: Any, has_own_head: bool) -> None:
        self.model = model
        self.has_own_head = has_own_head
        self._hooks = AdapterHooks(model)
        self._module = model if has_own_head else model.base_model
        self._device = model.device
        self._pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
        stock = model.get_base_model() if hasattr(model, "get_base_model") else self._module
        self._accepted = signature(stock.forward).parameters.keys()

    def layers(self) -> dict[str, BaseLayer]:
        return self._hooks.layers()

    def prepare(self, updates: Updates, head: Mapping[str, Tensor] | None = None) -> PaddedAdapter:
        placed = {name: each.to(self.model.get_parameter(name)) for name, each in (head or {}).items()}
        return PaddedAdapter(self._hooks.prepare(updates), placed)

    def run(
        self,
        token_ids: Sequence[Sequence[int]],
        type_ids: Sequence[Sequence[int]],
        adapter: PaddedAdapter | None,
    ) -> Logits:
        """The head's scores as [inputs, labels], or else the hidden states as [inputs, longest, width]."""
        ids, mask, types = np.zeros((3, len(token_ids), max(map(len, token_ids))), np.int64)
        ids[:] = self._pad_id
        for row, (tokens, segments) in enumerate(zip(token_ids, type_ids, strict=True)):
            ids[row, : len(tokens)], mask[row, : len(tokens)], types[row, : len(segments)] = (
                tokens,
                1,
                segments,
            )
        arrays = {"input_ids": ids, "attention_mask": mask}
        if any(type_ids) and "token_type_ids" in self._accepted:
            arrays["token_type_ids"] = types
        inputs: dict[str, Any] = {
            name: torch.from_numpy(each).to(self._device) for name, each in arrays.items()
        }
        if "use_cache" in self._accepted:
            inputs["use_cache"] = False
        with torch.inference_mode(), self._hooks.applied_throughout(adapter.updates if adapter else None):
            if adapter and adapter.head:
                output = torch.func.functional_call(self._module, dict(adapter.head), kwargs=inputs)
            else:
                output = self._module(**inputs)
            values: Logits = (output.logits if self.has_own_head else output[0]).float().cpu().numpy()
        return values


def batches_of(lengths: Sequence[int], pass_tokens: int) -> list[range]:
    """Cut ascending lengths into the batches that cost least, as padded tokens plus `pass_tokens` each."""
    costs, starts = [0], [0]  # of the best cut of each first few: its cost, and where its last batch starts
    for end, longest in enumerate(lengths, 1):
        cost, start = min((costs[n] + pass_tokens + (end - n) * longest, n) for n in range(end))
        costs.append(cost)
        starts.append(start)
    batches, end = [], len(lengths)
    while end:
        batches.append(range(starts[end], end))
        end = starts[end]
    return batches[::-1]


class PaddedBackend:
    """One thread runs rounds of up to `max_running` inputs. Without `pads`, each has a pass of its own."""

    def __init__(self, model: PaddedModel, max_running: int, pads: bool) -> None:
        self.model = model
        self._max_running, self._pads = max_running, pads
        self._round_tokens, self._pass_tokens = _GPU_TOKENS if gpu.is_gpu(model.model.device) else _CPU_TOKENS
        self._waiting: FairQueue[PrefillJob] = FairQueue(lambda job: job.request.party)
        self._changed = threading.Condition()
        self._closed = False
        self._running: list[PrefillJob] = []
        self._pass_started: float | None = None
        self._thread = threading.Thread(target=self._loop, name="padded", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        assert isinstance(job, PrefillJob)
        with self._changed:
            if self._closed:
                raise UnavailableError("the backend has stopped")
            self._waiting.append(job)
            self._changed.notify()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def stalled_seconds(self) -> float:
        started = self._pass_started
        return 0.0 if started is None else time.monotonic() - started

    @property
    def stats(self) -> EngineStats:
        return EngineStats(len(self._running))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(CLOSE_SECONDS)

    def _loop(self) -> None:
        try:
            while self._take_round():
                self._run_round()
        except DeviceLostError as error:
            log.exception("the backend has died")
            with self._changed:
                self._closed = True
            for job in (*self._running, *self._waiting):
                job.fail(error)

    def _take_round(self) -> bool:
        """Wait for jobs, and make some of them the running ones. False means that the backend is closed."""
        self._running, self._pass_started = [], None
        held, tokens = Counter[str](), 0
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._waiting)
            self._waiting.drop(lambda job: job.over)
            while len(self._running) < self._max_running and (job := self._waiting.head(held)):
                length = len(job.request.prompt_ids)
                if self._running and tokens + length > self._round_tokens:
                    break
                self._waiting.take(job)
                self._running.append(job)
                held[job.request.party] += length
                tokens += length
            return not self._closed

    def _run_round(self) -> None:
        by_adapter: dict[PaddedAdapter | None, list[PrefillJob]] = defaultdict(list)
        for job in sorted(self._running, key=lambda job: len(job.request.prompt_ids)):
            job.start()
            by_adapter[job.request.adapter.weights if job.request.adapter else None].append(job)
        for adapter, jobs in by_adapter.items():
            lengths = [len(job.request.prompt_ids) for job in jobs]
            batches = (
                batches_of(lengths, self._pass_tokens) if self._pads else [[n] for n in range(len(jobs))]
            )
            for batch in batches:
                self._run_batch([jobs[index] for index in batch], adapter)

    def _run_batch(self, jobs: list[PrefillJob], adapter: PaddedAdapter | None) -> None:
        """If the pass fails, its inputs are retried one by one, so that only the cause fails."""
        for job in jobs:
            job.end_if_late()
        if not (jobs := [job for job in jobs if not job.over]):
            return
        self._pass_started = time.monotonic()
        requests = [job.request for job in jobs]
        try:
            outputs = self.model.run(
                [r.prompt_ids for r in requests], [r.type_ids for r in requests], adapter
            )
        except Exception as error:
            gpu.check_usable(placement.devices_of(self.model.model))
            if len(jobs) == 1:
                jobs[0].fail(error)
                return
            log.warning("a batch failed with %s; retrying its inputs one by one", type(error).__name__)
        else:
            self._deliver(jobs, outputs)
            return
        for job in jobs:  # outside the handler, whose traceback would keep the failed pass's memory
            self._run_batch([job], adapter)

    def _deliver(self, jobs: list[PrefillJob], outputs: Logits) -> None:
        for job, output in zip(jobs, outputs, strict=True):
            try:
                if self.model.has_own_head:
                    job.finish(output)
                else:
                    job.score_prompt(output[: len(job.request.prompt_ids)], 0)
            except Exception as error:
                job.fail(error)
