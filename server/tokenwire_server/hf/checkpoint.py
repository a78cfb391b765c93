"""A checkpoint, as plain data for our runners or as a transformers model for the fallbacks."""

import gc
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from tokenwire_server.api.errors import LoadError, UnsupportedError, cause_of, explained
from tokenwire_server.config.settings import Config
from tokenwire_server.hf import placed
from tokenwire_server.hf.backends.batched import why_not_batched
from tokenwire_server.hf.backends.long_rope import keep_context_at_switch
from tokenwire_server.hf.bridge import Bridge
from tokenwire_server.hf.direct import DirectModel, open_directly
from tokenwire_server.hf.loading import load_model
from tokenwire_server.hf.lora.attached import attach, detach
from tokenwire_server.hf.lora.hooks import adaptable_layers
from tokenwire_server.hf.lora.plain import read_plain
from tokenwire_server.hf.lora.renaming import fit_adapter
from tokenwire_server.hf.mapped_weights import unmap_weights
from tokenwire_server.hf.metadata import ModelMetadata, metadata_of
from tokenwire_server.hf.module_tree import ModuleTree
from tokenwire_server.hf.pooling import heads
from tokenwire_server.hf.pooling.decoders import decoder_pooling
from tokenwire_server.hf.quantized import methods, packed_tensor
from tokenwire_server.hf.reference import keep_layers, with_layers
from tokenwire_server.hf.saved import SavedModel, open_model
from tokenwire_server.models.files.checkpoint_sources import find_sources
from tokenwire_server.models.lora.files import AdapterFiles
from tokenwire_server.models.lora.low_rank import Updates
from tokenwire_server.models.spec import ModelSpec
from tokenwire_server.models.weights import Weights

log = logging.getLogger(__name__)

_FIRST_CARD = "cuda:0"


@dataclass(frozen=True)
class PlainModel:
    spec: ModelSpec
    weights: Weights
    # Gives transformers' model with only the layers of those indices. It can be called once.
    reference: Callable[[Collection[int]], PreTrainedModel]
    # Says that the weights are about to be read for the last time, so that a bridge can free them.
    release: Callable[[], None] = lambda: None


class Checkpoint:
    """Our reader opens it if it can. Otherwise transformers loads it, and a bridge gives the plain data."""

    metadata: ModelMetadata
    devices: frozenset[torch.device]
    updates: Updates | None  # the served adapter, if it runs without peft
    needs_peft: str | None = None  # why it does not; the model is then a PeftModel

    def __init__(self, config: Config) -> None:
        self._failure = f"cannot load {config.model!r}"
        self._direct: DirectModel | None = None
        self._model: Any = None
        with explained(self._failure):
            self._saved = open_model(find_sources(config), config)
        self.ranks = 1  # of tensor parallelism. The weights are then on the first rank's device
        if config.backend != "generate":
            self._open_directly(config)
        if direct := self._direct:
            model, self.metadata, self.updates = direct.skeleton, direct.metadata, direct.updates
            self.devices = direct.weights.devices
        else:
            model = self._model = self._load()
            self.devices = placed.devices_of(model)
        self.saved_format = self._saved.plan.saved_format  # how the files are quantized, if they are
        self.model_config: Any = model.config
        self.dtype: torch.dtype = model.dtype
        self.memory_advice = "" if self.metadata.quantization else placed.memory_advice(model)
        self.spec, self.why_no_spec = direct.spec if direct else None, ""
        if not (direct or self.needs_peft):
            try:
                self.spec = self._bridge(model).spec
            except Exception as error:  # a family may meet a config that lacks one of its keys
                self.why_no_spec = cause_of(error)
        context = self.metadata.context_tokens
        self.why_not_batched = (
            "" if self.spec or self.needs_peft else why_not_batched(model, context, self.why_no_spec)
        )

    def _open_directly(self, config: Config) -> None:
        saved, ranks = self._saved, config.tensor_parallel or 1
        if saved.plan.devices == "auto" and config.tensor_parallel != 1:  # no one card has room for it
            saved = replace(saved, plan=replace(saved.plan, devices=_FIRST_CARD))
            ranks = config.tensor_parallel or torch.cuda.device_count()
        try:
            self._direct, self._saved, self.ranks = open_directly(saved), saved, ranks
        except Exception as error:  # a fault in the files is then reported in transformers' words
            if config.needs_ranks:
                raise LoadError(f"--tensor-parallel cannot shard it, because {cause_of(error)}") from error
            log.debug("transformers loads the weights: %s", error, exc_info=True)

    def take_model(self) -> PreTrainedModel:
        """The whole model in transformers, which the caller may change. Another call loads it anew."""
        model, self._model = self._model, None
        if model is None:
            gc.collect()
            torch.cuda.empty_cache()  # torch's cached blocks would count as used
        taken: PreTrainedModel = self._load() if model is None else model
        return taken

    def take_plain(self) -> PlainModel:
        """For a checkpoint that has a spec."""
        if direct := self._direct:
            return PlainModel(direct.spec, direct.weights, self._load_layers)
        models = [self.take_model()]
        unmap_weights(models[0])
        bridge = self._bridge(models[0])

        def release() -> None:
            while models:  # a reference cycle may keep the model alive, so its layers are emptied
                keep_layers(models.pop(), ())
            bridge.release()

        return PlainModel(
            bridge.spec, bridge.weights, lambda layers: keep_layers(models.pop(), layers), release
        )

    def _bridge(self, model: Any) -> Bridge:
        pooling = self.metadata.pooling
        return Bridge(model, with_head=not pooling or pooling.reads_logits)

    def _load_layers(self, layers: Collection[int]) -> Any:
        with explained(self._failure):
            return load_model(self._saved, with_layers(type(self._saved.plan.skeleton), layers))

    def _load(self) -> Any:
        with explained(self._failure):
            model, metadata, adapter = _load_base(self._saved)
            self.updates = None
            if adapter and not adapter.beyond_plain_lora():
                with suppress(LoadError):  # peft then loads the adapter, or says what is wrong with it
                    self.updates = read_plain(adapter, adaptable_layers(model))
            if adapter and not self.updates:
                model, metadata = _attach(model, metadata, adapter)
                try:
                    model, self.updates = detach(model, adapter)
                except UnsupportedError as error:  # peft's wrappers stay in the base
                    self.needs_peft = str(error)
                    metadata = replace(metadata, changed_base=metadata.changed_base or [str(error)])
            pooling = None if self.needs_peft else metadata.pooling
            if pooling and (pooling := decoder_pooling(model, pooling, self.updates)):
                metadata = replace(metadata, pooling=pooling, is_headless_decoder=True)
        self.metadata = metadata
        return model


def load_with_peft(saved: SavedModel) -> tuple[Any, ModelMetadata, AdapterFiles | None]:
    """The model and its adapter as transformers and peft run them, which is the reference of --check."""
    model, metadata, adapter = _load_base(saved)
    return *(_attach(model, metadata, adapter) if adapter else (model, metadata)), adapter


def _load_base(saved: SavedModel) -> tuple[Any, ModelMetadata, AdapterFiles | None]:
    model = load_model(saved)
    tree = ModuleTree.of(model)
    adapter = saved.adapter and fit_adapter(saved.adapter, tree)
    metadata = metadata_of(saved, model, tree, adapter, methods.saved_kind(model.config))
    # The checkpoint's generation settings would leak into `generate` beside ours.
    model.generation_config = GenerationConfig(decoder_start_token_id=metadata.decoder_start_id)
    keep_context_at_switch(model)
    return model, metadata, adapter


def _attach(model: Any, metadata: ModelMetadata, adapter: AdapterFiles) -> tuple[Any, ModelMetadata]:
    if "init_lora_weights" in adapter.beyond_plain_lora():  # peft then changes the base in place
        packed_tensor.dequantize(model)
    model = attach(model, heads.keeping_base_head(adapter, metadata.head_shapes), len(metadata.tokenizer))
    lora = heads.without_head(adapter, metadata.head_shapes)  # each adapter of a classifier brings its own
    changed_base = lora.beyond_plain_lora() or [name for name in lora.shapes if ".lora_" not in name]
    rows = model.config.get_text_config(decoder=True).vocab_size
    return model, replace(metadata, changed_base=changed_base, vocabulary_rows=rows)
