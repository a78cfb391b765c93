"""Reads from a model's folders whether it generates, classifies or embeds."""

from typing import cast

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.pooling import Task
from tokenwire_server.models.adapters.files import TASK_TYPES
from tokenwire_server.models.layout import Layout
from tokenwire_server.models.pooling.sentence_folder import SETTINGS, sentence_source
from tokenwire_server.models.source import ADAPTER_CONFIG


def find_task(layout: Layout, asked: str) -> Task:
    """`asked` is the value of --task."""
    found = _saved_task(layout)
    name = (layout.adapter or layout.weights).location
    if asked == "generate" and found == "embed" and not layout.adapter:
        raise LoadError(f"{name!r} is a sentence-transformers embedding model, which does not generate text")
    return found if asked == "auto" else cast(Task, asked)


def _saved_task(layout: Layout) -> Task:
    if layout.adapter and (task := TASK_TYPES.get(str(layout.adapter.json(ADAPTER_CONFIG).get("task_type")))):
        return task
    saved_as = str(layout.weights.json("config.json").get("architectures"))
    if "ForSequenceClassification" in saved_as:
        return "classify"
    if source := sentence_source(layout):
        return "classify" if source.json(SETTINGS).get("model_type") == "CrossEncoder" else "embed"
    return "generate"
