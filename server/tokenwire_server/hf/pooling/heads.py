"""Describes a loaded classifier or embedder as a Pooling, and settles its labels and its context."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.pooling import Activation, Pooling, Task, TextTemplate, Vector
from tokenwire_server.models.files.checkpoint_sources import CheckpointSources
from tokenwire_server.models.lora.files import AdapterFiles
from tokenwire_server.models.pooling import sentence_folder
from tokenwire_server.models.pooling.task import head_task

# The last layer of each kind of head that peft saves.
_OUTPUT_WEIGHTS = (".score.weight", ".classifier.weight", ".out_proj.weight", ".logits_proj.weight")


def fit_config_to_adapter(config: Any, adapter: AdapterFiles, tokenizer: Any) -> None:
    """Give the base's config what training gave it. peft records neither the labels nor the pad token."""
    counts = [shape[0] for name, shape in adapter.shapes.items() if f".{name}".endswith(_OUTPUT_WEIGHTS)]
    if counts and counts[-1] != config.num_labels:
        config.num_labels = counts[-1]
    saved = adapter.source.json("config.json")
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


def read_pooling(task: Task, model: Any, sources: CheckpointSources) -> Pooling:
    config, source = model.config, sentence_folder.sentence_source(sources)
    if task == "classify":
        return read_classifier(sources, config.num_labels)
    if config.is_encoder_decoder:
        raise LoadError(f"a {config.model_type} model has a decoder beside its encoder, and cannot embed")
    hidden_size = config.get_text_config().hidden_size
    if source:
        return sentence_folder.read_embedder(source, hidden_size)
    # What sentence-transformers does with a folder that is not its own.
    saved_as = (config.architectures or [""])[0]
    is_language_model = saved_as.endswith("ForCausalLM") and getattr(config, "is_causal", True)
    return Pooling("embed", hidden_size, ["lasttoken" if is_language_model else "mean"])


def read_classifier(sources: CheckpointSources, outputs: int) -> Pooling:
    """The labels and activations that the adapter's files give a head of that size, or else the base's."""
    head = head_task(sources, "classify")
    is_causal = head == "generate"
    outputs = 1 if is_causal else outputs
    base = sources.weights.json("config.json")
    own = sources.adapter.json("config.json") if sources.adapter else {}
    saved = base | {name: value for name, value in own.items() if value is not None}
    names = saved.get("id2label") or {}
    if len(names) != outputs:
        if own.get("id2label") and not is_causal:
            raise LoadError(f"config.json names {len(names)} labels, and the head has {outputs}")
        names = {}
    labels = [str(names.get(str(index), f"LABEL_{index}")) for index in range(outputs)]
    if head == "tag":
        return Pooling("classify", outputs, labels=labels, classifies_tokens=True)
    # As in transformers' pipeline.
    activation: Activation = "softmax"
    if saved.get("problem_type") == "regression":
        activation = "none"
    elif saved.get("problem_type") == "multi_label_classification" or outputs == 1:
        activation = "sigmoid"
    source = sentence_folder.sentence_source(sources)
    ranks_with = str(
        (source and source.json(sentence_folder.SETTINGS).get("activation_fn"))
        or (saved.get("sentence_transformers") or {}).get("activation_fn")
        or saved.get("sbert_ce_default_activation_function")
        or ("Identity" if activation == "none" else "Sigmoid")
    ).rpartition(".")[2]
    if outputs == 1 and ranks_with not in ("Identity", "Sigmoid"):
        raise LoadError(
            f"the model is a cross-encoder with the activation {ranks_with}, which is not supported"
        )
    pooling = Pooling(
        task="classify",
        width=outputs,
        template=TextTemplate(),
        labels=labels,
        activation=activation,
        ranks_by_raw_score=ranks_with == "Identity",
    )
    return sentence_folder.read_cross_encoder(source, pooling, is_causal) if source else pooling


def linear_head(weight: Tensor) -> Callable[[Vector], Vector]:
    """A decoder's `score` layer, as a step of a Pooling."""
    return partial(np.matmul, weight.float().cpu().numpy().copy())


def longest_input(
    model: Any, tokenizer: Any, sources: CheckpointSources, context: int, wanted: int | None
) -> int:
    """The tokens that an input may have. `context` is --max-context, or else the model's positions."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and its kin count positions from after the pad token's id.
    if (pad_id := getattr(table, "padding_idx", None)) is not None and table is not None:
        positions = table.num_embeddings - pad_id - 1
        if (wanted or 0) > positions:
            raise LoadError(f"--max-context {wanted} is more than the model's {positions} positions")
        context = min(context, positions)
    source = sentence_folder.sentence_source(sources)
    saved = (source and sentence_folder.longest_input(source)) or tokenizer.model_max_length
    return wanted or min(context, int(saved))
