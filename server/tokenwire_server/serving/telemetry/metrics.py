"""Prometheus metrics. Their names and labels are public."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenwire_server.api.prefill import PrefillSummary
from tokenwire_server.api.reply import Chunk
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.backend import EngineStats
from tokenwire_server.serving.telemetry.adapter_metrics import AdapterMetrics
from tokenwire_server.serving.telemetry.record import Record

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
_VLLM_NAMES = {
    "requests_waiting": "vllm:num_requests_waiting",
    "requests_running": "vllm:num_requests_running",
    "kv_cache_usage_ratio": "vllm:kv_cache_usage_perc",
}


@dataclass(frozen=True)
class State:
    """A snapshot of the service, for the gauges."""

    ready: bool = False
    waiting: int = 0
    stats: EngineStats = field(default_factory=EngineStats)
    adapters: Sequence[str] = ()
    fingerprint: str = ""


class _Processes(Collector):
    """Prometheus' `process_*` metrics, with the engine processes' memory and CPU time added in."""

    def __init__(self, engine_pids: Callable[[], Sequence[int]]) -> None:
        self._front = ProcessCollector(registry=None)
        self._engine_pids = engine_pids

    def collect(self) -> Iterator[Metric]:
        ended = os.times()  # keeps the counter from falling when a reload ends a process
        theirs = defaultdict(float, process_cpu_seconds=ended.children_user + ended.children_system)
        for pid in self._engine_pids():
            for metric in ProcessCollector(pid=partial(int, pid), registry=None).collect():
                theirs[metric.name] += metric.samples[0].value
        for metric in self._front.collect():
            if metric.name.endswith(("memory_bytes", "cpu_seconds")):
                total = metric.samples[0].value + theirs[metric.name]
                metric.samples = [metric.samples[0]._replace(value=total)]
            yield metric


class Metrics(Collector):
    def __init__(
        self, config: Config, state: Callable[[], State], engine_pids: Callable[[], Sequence[int]] = list
    ) -> None:
        self._config = config
        self._state = state
        self._by_adapter = AdapterMetrics(lambda: state().adapters, _BUCKETS)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        registry.register(self._by_adapter)
        registry.register(_Processes(engine_pids))

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"tokenwire_{name}", about, labels, registry=registry)

        def seconds(name: str, about: str) -> Histogram:
            return Histogram(f"tokenwire_{name}_seconds", about, buckets=_BUCKETS, registry=registry)

        self._calls = counter("requests", "Calls that have ended.", "method", "status")
        self._replies = counter("replies", "Replies that were generated to their end.", "finish_reason")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of those, and of calls that only read.")
        self._cached_tokens = counter("cached_prompt_tokens", "Those that came from the prefix cache.")
        self._generated_tokens = counter("generated_tokens", "Tokens generated, for cancelled calls too.")
        self._queue = seconds("queue", "From arrival until work began.")
        self._first_token = seconds("first_token", "From arrival until the first token.")
        self._between_tokens = seconds("between_tokens", "From one token of a reply to the next.")
        self._reply = seconds("reply", "From arrival until the last token.")

    def note_chunk(self, record: Record, chunk: Chunk, now: float) -> None:
        """Count a chunk as of `now`, when it was made, so that a slow reader skews no latency."""
        if chunk.token_ids:
            if record.last_token is None:
                record.first_token = now
                self._first_token.observe(now - record.arrival)
            else:
                self._between_tokens.observe(now - record.last_token)
            record.last_token = now
            record.generated_tokens += len(chunk.token_ids)
            self._generated_tokens.inc(len(chunk.token_ids))
        if summary := chunk.summary:
            record.summary = summary
            self._replies.labels(summary.finish_reason.name.lower()).inc()
            self._prompt_tokens.inc(summary.usage.prompt_tokens)
            self._cached_tokens.inc(summary.usage.cached_prompt_tokens)
            self._queue.observe(summary.timings.queue_seconds)
            self._reply.observe(summary.timings.total_seconds)

    def note_prefills(self, record: Record, summary: PrefillSummary) -> None:
        record.prefill_summary = summary
        self._prompt_tokens.inc(summary.prompt_tokens)
        self._cached_tokens.inc(summary.cached_prompt_tokens)
        self._queue.observe(summary.queue_seconds)
        self._reply.observe(summary.total_seconds)

    def note_end(self, record: Record) -> None:
        self._calls.labels(record.method, record.status).inc()
        self._by_adapter.note_end(record)

    def collect(self) -> Iterator[Metric]:
        state = self._state()
        stats = state.stats
        model_name = next(iter(self._config.model_name), self._config.model)
        gauges = [
            ("ready", "1 while readiness is SERVING.", state.ready),
            ("requests_waiting", "Calls admitted and not yet running.", state.waiting),
            ("requests_running", "Requests being computed.", stats.running),
            ("kv_cache_usage_ratio", "Share held by requests, 0 to 1.", stats.cache_usage),
            ("adapters", "Named adapters that are loaded.", len(state.adapters)),
        ]
        for name, about, value in gauges:
            yield GaugeMetricFamily(f"tokenwire_{name}", about, value)
            if name in _VLLM_NAMES and self._config.vllm_metrics:
                alias = GaugeMetricFamily(_VLLM_NAMES[name], about, labels=["model_name"])
                alias.add_metric([model_name], value)
                yield alias
        if self._config.vllm_metrics:
            yield _lora_info(state.adapters)
        yield CounterMetricFamily(
            "tokenwire_preemptions", "Requests put back by a full cache.", stats.preemptions
        )
        model = GaugeMetricFamily("tokenwire_model_info", "The served model.", labels=["fingerprint"])
        if state.fingerprint:
            model.add_metric([state.fingerprint], 1)
        yield model


def _lora_info(adapters: Sequence[str]) -> Metric:
    """The gauge by which an inference gateway finds the replicas that have an adapter. Its value is the time.

    A request never loads an adapter, so none is waiting, and there is no room for one that is not loaded.
    """
    labels = {
        "running_lora_adapters": ",".join(adapters),
        "waiting_lora_adapters": "",
        "max_lora": str(len(adapters)),
    }
    info = GaugeMetricFamily("vllm:lora_requests_info", "The adapters that are loaded.", labels=list(labels))
    info.add_metric(list(labels.values()), time.time())
    return info
