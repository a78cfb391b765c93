"""Reads from a model's folders whether it generates, classifies or embeds."""

import re
from typing import cast

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.pooling import Head, Task
from tokenwire_server.models.files.checkpoint_sources import CheckpointSources
from tokenwire_server.models.files.source import ADAPTER_CONFIG
from tokenwire_server.models.lora.files import TASK_TYPES
from tokenwire_server.models.pooling.sentence_folder import SETTINGS, sentence_source, transformer_settings

# The heads of these classes can have a sequence classifier's names and shapes, and would load as one.
_OTHER_HEAD = re.compile(r"\w*For(?!Sequence|Token)\w*(Classification|QuestionAnswering|MultipleChoice)\w*")


def find_task(sources: CheckpointSources, asked: str) -> Task:
    """`asked` is the value of --task."""
    head = _saved_head(sources)
    found = "classify" if head == "tag" else head
    name = (sources.adapter or sources.weights).location
    if asked == "generate" and found == "embed" and not sources.adapter:
        raise LoadError(f"{name!r} is a sentence-transformers embedding model, which does not generate text")
    if asked == "classify" and found != "classify" and (other := _OTHER_HEAD.search(_saved_as(sources))):
        raise LoadError(f"{name!r} was saved as a {other[0]}, whose head does not label a whole text")
    return found if asked == "auto" else cast(Task, asked)


def head_task(sources: CheckpointSources, task: Task) -> Head:
    """The task whose transformers class holds the model. A causal reranker is a language model."""
    if task == "classify" and _saved_head(sources) == "tag":
        return "tag"
    source = sentence_source(sources) if task == "classify" and _adapter_task(sources) != "classify" else None
    is_causal = source and transformer_settings(source).get("transformer_task") == "text-generation"
    return "generate" if is_causal else task


def _saved_head(sources: CheckpointSources) -> Head:
    source = sentence_source(sources)
    if (
        source
        and source.json(SETTINGS).get("model_type") == "CrossEncoder"
        and _adapter_task(sources) != "embed"
    ):
        return "classify"
    if task := _adapter_task(sources):
        return task
    if "ForSequenceClassification" in _saved_as(sources):
        return "classify"
    if "ForTokenClassification" in _saved_as(sources) and not source:
        return "tag"
    return "embed" if source else "generate"


def _adapter_task(sources: CheckpointSources) -> Head | None:
    return (
        TASK_TYPES.get(str(sources.adapter.json(ADAPTER_CONFIG).get("task_type")))
        if sources.adapter
        else None
    )


def _saved_as(sources: CheckpointSources) -> str:
    """The class with a head that an adapter without a task type records, or else the base's."""
    recorded = (sources.adapter.json(ADAPTER_CONFIG).get("auto_mapping") if sources.adapter else None) or {}
    name = str(recorded.get("base_model_class"))
    return name if "For" in name else str(sources.weights.json("config.json").get("architectures"))
