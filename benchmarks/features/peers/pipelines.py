"""transformers' pipelines for token and zero-shot classification, in batches."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import pipeline

from benchmarks.features.calls.pooling import Entities, ZeroShot, entity_numbers

_BATCH = 16


class EntityPipeline:
    def __init__(self, model: str, _: Path) -> None:
        self._pipeline: Any = pipeline("token-classification", model, device="cpu")

    def __call__(self, calls: Sequence[Entities]) -> list[Any]:
        [call] = calls
        found = self._pipeline(call.inputs, aggregation_strategy="simple", batch_size=_BATCH)
        return [entity_numbers((each["start"], each["end"], each["score"]) for each in chain(*found))]


class ZeroShotPipeline:
    def __init__(self, model: str, _: Path) -> None:
        self._pipeline: Any = pipeline("zero-shot-classification", model, device="cpu")

    def __call__(self, calls: Sequence[ZeroShot]) -> list[Any]:
        [call] = calls
        return [[each["scores"] for each in self._pipeline(call.inputs, call.labels, batch_size=_BATCH)]]
