"""Describes a loaded classifier or embedder as a Pooling, and settles its labels and its context."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.pooling import Pooling, Task, Vector
from tokenwire_server.models.adapters.files import AdapterFiles
from tokenwire_server.models.layout import Layout
from tokenwire_server.models.pooling import sentence_folder

# The last layer of each kind of head that peft saves.
_OUTPUT_WEIGHTS = (".score.weight", ".classifier.weight", ".out_proj.weight", ".logits_proj.weight")


def fit_config_to_adapter(config: Any, adapter: AdapterFiles, tokenizer: Any) -> None:
    """Give the base's config what training gave it. peft records neither the labels nor the pad token."""
    counts = [shape[0] for name, shape in adapter.shapes.items() if f".{name}".endswith(_OUTPUT_WEIGHTS)]
    if counts and counts[-1] != config.num_labels:
        config.num_labels = counts[-1]
    saved = adapter.source.json("config.json")
    if labels := saved.get("id2label"):
        if len(labels) != config.num_labels:
            raise LoadError(f"config.json names {len(labels)} labels, and the head has {config.num_labels}")
        config.id2label = {int(index): label for index, label in labels.items()}
    config.problem_type = saved.get("problem_type") or config.problem_type
    text = config.get_text_config()
    stated = (saved.get("pad_token_id"), getattr(text, "pad_token_id", None), tokenizer.pad_token_id)
    text.pad_token_id = next((token_id for token_id in stated if token_id is not None), None)


def head_shapes(model: Any) -> Mapping[str, tuple[int, ...]]:
    """A classifier's parameters outside its base model."""
    inside = f"{model.base_model_prefix}."
    return {name: tuple(each.shape) for name, each in model.named_parameters() if not name.startswith(inside)}


def without_head(adapter: AdapterFiles, head: Collection[str]) -> AdapterFiles:
    """A fitted adapter, less a classifier's head that it has saved whole."""
    if not (head and adapter.names):
        return adapter
    names = {saved: name for saved, name in adapter.names.items() if name not in head}
    return replace(adapter, names=names, settings=adapter.settings | {"modules_to_save": None})


def keeping_base_head(adapter: AdapterFiles, head: Collection[str]) -> AdapterFiles:
    """An adapter for which peft looks for no head, if it has none. `add_adapter` saves a SEQ_CLS one so."""
    if not head or adapter.settings.get("modules_to_save") or adapter.shapes.keys() & head:
        return adapter
    config = copy.copy(adapter.config)
    config.task_type = None
    return replace(adapter, config=config)


def read_pooling(task: Task, model: Any, layout: Layout) -> Pooling:
    config, source = model.config, sentence_folder.sentence_source(layout)
    if task == "classify":
        return _classifier(config, layout)
    if config.is_encoder_decoder:
        raise LoadError(f"a {config.model_type} model has a decoder beside its encoder, and cannot embed")
    hidden_size = config.get_text_config().hidden_size
    if source:
        return sentence_folder.read_embedder(source, hidden_size)
    # What sentence-transformers does with a folder that is not its own.
    saved_as = (config.architectures or [""])[0]
    is_language_model = saved_as.endswith("ForCausalLM") and getattr(config, "is_causal", True)
    return Pooling("embed", hidden_size, ["lasttoken" if is_language_model else "mean"])


def _classifier(config: Any, layout: Layout) -> Pooling:
    settings: dict[str, Any] = {}
    if source := sentence_folder.sentence_source(layout):
        settings = source.json(sentence_folder.SETTINGS)
        if sentence_folder.later_modules(source) or settings.get("default_prompt_name"):
            raise LoadError(f"{source.location!r} is a cross-encoder with more than a classifier's own head")
    # As in transformers' pipeline.
    activation: Literal["softmax", "sigmoid", "none"] = "softmax"
    if config.problem_type == "regression":
        activation = "none"
    elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
        activation = "sigmoid"
    ranks_with = (
        settings.get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    return Pooling(
        task="classify",
        width=config.num_labels,
        lowers_case=bool(source and sentence_folder.lowers_case(source)),
        labels=[str(config.id2label[index]) for index in range(config.num_labels)],
        activation=activation,
        ranks_by_raw_score=activation == "none" or str(ranks_with).endswith(".Identity"),
    )


def linear_head(weight: Tensor) -> Callable[[Vector], Vector]:
    """A decoder's `score` layer, as a step of a Pooling."""
    return partial(np.matmul, weight.float().cpu().numpy().copy())


def longest_input(model: Any, tokenizer: Any, layout: Layout, context: int, wanted: int | None) -> int:
    """The tokens that an input may have. `context` is --max-context, or else the model's positions."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and its kin count positions from after the pad token's id.
    if (pad_id := getattr(table, "padding_idx", None)) is not None and table is not None:
        positions = table.num_embeddings - pad_id - 1
        if (wanted or 0) > positions:
            raise LoadError(f"--max-context {wanted} is more than the model's {positions} positions")
        context = min(context, positions)
    source = sentence_folder.sentence_source(layout)
    saved = (source and sentence_folder.longest_input(source)) or tokenizer.model_max_length
    return wanted or min(context, int(saved))
