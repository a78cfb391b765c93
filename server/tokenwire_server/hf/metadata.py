"""Reads what serving needs to know from a transformers model, which may be on the meta device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.pooling import Pooling
from tokenwire_server.config.predecessor import Shape
from tokenwire_server.hf.module_tree import ModuleTree
from tokenwire_server.hf.pooling import heads
from tokenwire_server.hf.saved import SavedModel
from tokenwire_server.hf.vision.families import bidirectional_tokens
from tokenwire_server.models.files.checkpoint_sources import CheckpointSources
from tokenwire_server.models.files.fingerprint import (
    adapted_fingerprint,
    loaded_fingerprint,
)
from tokenwire_server.models.files.metadata import GenerationMetadata, read_generation_metadata
from tokenwire_server.models.files.weight_files import FileStamps
from tokenwire_server.models.lora.files import AdapterFiles
from tokenwire_server.models.weights.calibration import NO_CALIBRATION, Calibration


@dataclass(frozen=True)
class ModelMetadata:
    """The facts about a checkpoint that serving needs beside its weights."""

    sources: CheckpointSources
    tokenizer: Any
    generation: GenerationMetadata
    generation_config: dict[str, Any]
    model_type: str
    tree: ModuleTree
    quantization: str
    context_tokens: int
    vocabulary_rows: int
    decoder_start_id: int | None  # encoder-decoder models only
    stamps: FileStamps
    saved_fingerprint: str  # of the base's files
    base_fingerprint: str  # of the base as it was loaded
    fingerprint: str  # with the served adapter
    shape: Shape | None = None  # None if the server cannot reload
    calibration: Calibration = NO_CALIBRATION  # for --quantize int4
    changed_base: Sequence[str] = ()  # how the served adapter has made the base unfit for other adapters
    on_towers: AdapterFiles | None = None  # the part of the served adapter that text does not pass through
    is_tower_only: bool = False  # the served adapter has no other part
    bidirectional_tokens: int = 0  # the most of one image, which a step cannot split
    # Only for a model that classifies or embeds.
    pooling: Pooling | None = None
    head_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of a classifier's head
    replaced_head: frozenset[str] = frozenset()  # the head's tensors that came with the served adapter
    hidden_size: int = 0
    is_headless_decoder: bool = False  # a decoder whose hidden states are pooled, which a runner can batch


def metadata_of(
    saved: SavedModel, model: Any, tree: ModuleTree, adapter: AdapterFiles | None, quantization: str
) -> ModelMetadata:
    """`model` is without its adapter, and `adapter` is the saved one as it was fitted to `tree`."""
    sources, task, context, as_saved = saved.sources, saved.task, saved.context_tokens, saved.adapter
    generation = model.generation_config.to_dict() if task == "generate" else {}
    start_id, pooling = None, None
    head_shapes = heads.head_shapes(model) if saved.has_labels else {}
    if task != "generate":
        if adapter and adapter.config.is_prompt_learning:
            raise LoadError(f"an adapter with virtual tokens can only generate, not {task}")
        pooling = heads.read_pooling(task, model, sources)
        context = heads.longest_input(model, saved.tokenizer, sources, context, saved.config.max_context)
    elif saved.model_config.is_encoder_decoder:
        stated = (generation.get("decoder_start_token_id"), generation.get("bos_token_id"))
        start_id = next(token_id for token_id in stated if token_id is not None)
    takes_images = task == "generate" and saved.config.images != "off"
    of_files = saved.fingerprint
    fingerprint = loaded_fingerprint(of_files, saved.config.quantize, model.dtype)
    return ModelMetadata(
        sources=sources,
        tokenizer=saved.tokenizer,
        generation=read_generation_metadata(sources.all, saved.tokenizer, generation),
        generation_config=generation,
        model_type=saved.model_config.model_type,
        tree=tree,
        quantization=quantization,
        context_tokens=context - ((adapter and adapter.settings.get("num_virtual_tokens")) or 0),
        vocabulary_rows=model.config.get_text_config(decoder=True).vocab_size,
        decoder_start_id=start_id,
        stamps=saved.stamps,
        saved_fingerprint=of_files,
        base_fingerprint=fingerprint,
        fingerprint=adapted_fingerprint(fingerprint, as_saved) if as_saved else fingerprint,
        shape=saved.shape,
        calibration=saved.calibrator.result or NO_CALIBRATION,
        on_towers=as_saved and as_saved.only(tree.is_left_out),
        is_tower_only=bool(as_saved and not adapter),
        bidirectional_tokens=bidirectional_tokens(saved.model_config, sources.all) if takes_images else 0,
        pooling=pooling,
        head_shapes=head_shapes,
        replaced_head=frozenset(head_shapes).intersection(adapter.shapes if adapter else ()),
        hidden_size=saved.model_config.get_text_config().hidden_size if task == "embed" else 0,
    )
