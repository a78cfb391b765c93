"""Calls, errors, tokens and latency by adapter. Their names and labels are public."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenwire_server.serving.served_models import BASE
from tokenwire_server.serving.telemetry.record import Record

_SERVED = "@model"  # the label of a call that names no adapter; an empty label would count as absent
_COUNTERS = {
    "requests": "Calls that have ended.",
    "prompt_tokens": "Prompt tokens of those.",
    "generated_tokens": "Tokens generated for those.",
}


@dataclass
class _Counts:
    totals: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)  # by status


class AdapterMetrics(Collector):
    """Only a loaded adapter has series, so --max-adapters bounds them however many names come and go."""

    def __init__(self, loaded: Callable[[], Sequence[str]], buckets: Sequence[float]) -> None:
        def seconds(name: str, about: str) -> Histogram:
            return Histogram(
                f"tokenwire_adapter_{name}_seconds", about, ["adapter"], buckets=buckets, registry=None
            )

        self._loaded = loaded
        self._counts: dict[str, _Counts] = {}
        self._first_token = seconds("first_token", "From a call's arrival until its first token.")
        self._reply = seconds("reply", "From a call's arrival until its last token.")

    def note_end(self, record: Record) -> None:
        if record.fingerprint is None:
            return
        label = record.adapter or _SERVED
        if label not in self._counts:
            self._follow_loaded()
        if label == BASE:
            self._add(BASE)
        if not (counts := self._counts.get(label)):  # it was unloaded during the call
            return
        counts.totals.update(
            requests=1, prompt_tokens=record.prompt_tokens, generated_tokens=record.generated_tokens
        )
        if record.status != "OK":
            counts.errors[record.status] += 1
        if record.first_token:
            self._first_token.labels(label).observe(record.first_token - record.arrival)
        if timings := record.summary.timings if record.summary else record.prefill_summary:
            self._reply.labels(label).observe(timings.total_seconds)

    def collect(self) -> Iterator[Metric]:
        self._follow_loaded()
        for name, about in _COUNTERS.items():
            family = CounterMetricFamily(f"tokenwire_adapter_{name}", about, labels=["adapter"])
            for label, counts in self._counts.items():
                family.add_metric([label], counts.totals[name])
            yield family
        errors = CounterMetricFamily(
            "tokenwire_adapter_errors", "Calls that did not end with OK.", labels=["adapter", "status"]
        )
        for label, counts in self._counts.items():
            for status, count in counts.errors.items():
                errors.add_metric([label, status], count)
        yield errors
        yield from self._first_token.collect()
        yield from self._reply.collect()

    def _follow_loaded(self) -> None:
        labels = [_SERVED, *self._loaded()]
        for label in self._counts.keys() - {BASE, *labels}:
            del self._counts[label]
            self._first_token.remove(label)
            self._reply.remove(label)
        for label in labels:
            self._add(label)

    def _add(self, label: str) -> None:
        """Start a label's series at 0, so that `rate` sees its first call."""
        if label not in self._counts:
            self._counts[label] = _Counts()
            self._first_token.labels(label)
            self._reply.labels(label)
