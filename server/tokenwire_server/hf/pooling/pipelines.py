"""transformers' pipelines, which --check compares entities and zero-shot results with."""

from collections.abc import Sequence
from typing import Any

import transformers


def entity_spans(
    model: Any, tokenizer: Any, labels: Sequence[str], context: int, texts: Sequence[str]
) -> list[list[tuple[str, int, int]]]:
    """The label, start and end of each entity in each text."""
    pipeline = _pipeline(transformers.TokenClassificationPipeline, model, tokenizer, labels, context)
    found = (pipeline(text, aggregation_strategy="simple") for text in texts)
    return [[(each["entity_group"], each["start"], each["end"]) for each in entities] for entities in found]


def zero_shot(
    model: Any, tokenizer: Any, labels: Sequence[str], context: int, text: str, candidates: Sequence[str]
) -> list[float]:
    """The probability of each candidate, in their order."""
    pipeline = _pipeline(transformers.ZeroShotClassificationPipeline, model, tokenizer, labels, context)
    result = pipeline(text, candidate_labels=list(candidates))
    return [result["scores"][result["labels"].index(each)] for each in candidates]


def _pipeline(kind: Any, model: Any, tokenizer: Any, labels: Sequence[str], context: int) -> Any:
    # peft does not load the label names of an adapter's folder.
    model.config.id2label = dict(enumerate(labels))
    model.config.label2id = {label: index for index, label in enumerate(labels)}
    tokenizer.model_max_length = context
    return kind(model=model, tokenizer=tokenizer, device=model.device)
