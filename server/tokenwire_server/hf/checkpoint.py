"""Loads a saved model with transformers and peft, whole or not at all."""

import logging
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig

from tokenwire_server.api.errors import LoadError, UnsupportedError, explained
from tokenwire_server.api.pooling import Pooling, Task
from tokenwire_server.config.settings import Config
from tokenwire_server.hf.allocation import weights_allocated_apart
from tokenwire_server.hf.architecture import model_class
from tokenwire_server.hf.footprint import check_fits_in_memory, weight_bytes
from tokenwire_server.hf.load_report import check_tensors, without_other_heads
from tokenwire_server.hf.lora.attached import attach, detach
from tokenwire_server.hf.lora.renaming import fit_adapter
from tokenwire_server.hf.module_tree import ModuleTree
from tokenwire_server.hf.quantized import bnb_layers, packed_layers, packed_tensor
from tokenwire_server.hf.quantized.packed_layers import Quantizer
from tokenwire_server.models import placement
from tokenwire_server.models.files import formats, generation_settings
from tokenwire_server.models.files.checkpoint_sources import CheckpointSources, find_sources
from tokenwire_server.models.files.fingerprint import (
    adapted_fingerprint,
    loaded_fingerprint,
    saved_fingerprint,
)
from tokenwire_server.models.files.metadata import (
    GenerationMetadata,
    find_tokenizer,
    read_generation_metadata,
)
from tokenwire_server.models.files.source import ADAPTER_CONFIG, COMPILED, Source
from tokenwire_server.models.files.weight_files import FileStamps, download_weights
from tokenwire_server.models.lora.files import AdapterFiles, check_architecture, open_adapter
from tokenwire_server.models.lora.low_rank import Updates
from tokenwire_server.models.pooling import heads
from tokenwire_server.models.pooling.decoders import as_decoder
from tokenwire_server.models.pooling.task import find_task, head_task
from tokenwire_server.models.rope import keep_context_at_switch
from tokenwire_server.models.weights import int4, mxfp4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelMetadata:
    """The facts about a checkpoint that are kept after its torch model is freed."""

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
    changed_base: list[str]  # how the served adapter has made the base unfit for other adapters
    stamps: FileStamps
    saved_fingerprint: str  # of the base's files
    base_fingerprint: str  # of the base as it was loaded
    fingerprint: str  # with the served adapter
    on_towers: AdapterFiles | None = None  # the part of the served adapter that text does not pass through
    is_tower_only: bool = False  # that part is all of it
    # Only for a model that classifies or embeds.
    pooling: Pooling | None = None
    head_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of a classifier's head
    replaced_head: frozenset[str] = frozenset()  # those of its tensors that came with the served adapter
    hidden_size: int = 0
    path_prefix: str = ""  # what the paths of `tree` have gained in the model that is run


@dataclass(frozen=True)
class Checkpoint:
    """A loaded model, with its adapter split off as low-rank updates where that is possible."""

    model: Any
    metadata: ModelMetadata
    updates: Updates | None = None  # the served adapter, if it is plain LoRA that runs without peft
    needs_peft: str | None = None  # why it is not; the model is then a PeftModel

    @property
    def is_native_only(self) -> bool:
        """Whether it has int8 layers that any other backend would want as bitsandbytes' own."""
        return getattr(self.model.config, "quantization_config", None) == {"quant_method": "int8"}


def load_checkpoint(config: Config, native_quantizer: Quantizer | None = None) -> Checkpoint:
    """Give `native_quantizer` if the native runner is to be tried. It does --quantize on a CPU."""
    with explained(f"cannot load {config.model!r}"):
        model, metadata, adapter = load_plainly(find_sources(config), config, native_quantizer)
        if adapter is None:
            return _ready_to_batch(Checkpoint(model, metadata))
        try:
            model, updates = detach(model, adapter)
        except UnsupportedError as error:
            # peft's wrappers stay in the base.
            metadata = replace(metadata, changed_base=metadata.changed_base or [str(error)])
            return Checkpoint(model, metadata, needs_peft=str(error))
        return _ready_to_batch(Checkpoint(model, metadata, updates))


def _ready_to_batch(checkpoint: Checkpoint) -> Checkpoint:
    """A decoder that classifies or embeds as the batching runners take it, and any other model as it is."""
    metadata, updates = checkpoint.metadata, checkpoint.updates
    if not (metadata.pooling and (found := as_decoder(checkpoint.model, metadata.pooling, updates))):
        return checkpoint
    model, pooling, prefix = found
    updates = updates and {prefix + path: update for path, update in updates.items()}
    return Checkpoint(model, replace(metadata, pooling=pooling, path_prefix=prefix), updates)


def load_plainly(
    sources: CheckpointSources, config: Config, native_quantizer: Quantizer | None = None
) -> tuple[Any, ModelMetadata, AdapterFiles | None]:
    """Load the model and its adapter as transformers and peft run them. --check uses it as its reference."""
    stamps = FileStamps.of(sources.weights, sources.adapter)
    task = find_task(sources, config.task)
    head = head_task(sources, task)
    adapter = open_adapter(sources.adapter, head) if sources.adapter else None
    with without_adapter(sources.weights) as weights:
        model_config = AutoConfig.from_pretrained(
            weights.location, trust_remote_code=config.trust_remote_code, **weights.options
        )
        loader = model_class(sources.weights.location, model_config, config.trust_remote_code, head)
        tokenizer = find_tokenizer(sources.all, config.trust_remote_code)
        if tokenizer is None:
            raise LoadError(
                f"{config.model!r} has no tokenizer; save one there, or name its base with --base-model"
            )
        context = generation_settings.context_tokens(tokenizer, model_config, config.max_context)
        if adapter:
            check_architecture(adapter, sources.weights)
            if adapter.beyond_plain_lora():  # peft may rewrite quantized layers, and knows bitsandbytes' only
                native_quantizer = None
            if head == "classify":
                heads.fit_config_to_adapter(model_config, adapter, tokenizer)
        model = _load_weights(weights, loader, model_config, config, native_quantizer, head, adapter)

    generation = model.generation_config.to_dict() if task == "generate" else {}
    start_id, pooling = None, None
    head_shapes = heads.head_shapes(model) if head == "classify" else {}
    if task != "generate":
        if adapter and adapter.config.is_prompt_learning:
            raise LoadError(f"an adapter with virtual tokens can only generate, not {task}")
        pooling = heads.read_pooling(task, model, sources)
        context = heads.longest_input(model, tokenizer, sources, context, config.max_context)
    elif model_config.is_encoder_decoder:
        stated = (generation.get("decoder_start_token_id"), generation.get("bos_token_id"))
        start_id = next(token_id for token_id in stated if token_id is not None)
    # Its values would leak into `generate` beside ours.
    model.generation_config = GenerationConfig(decoder_start_token_id=start_id)
    keep_context_at_switch(model)

    saved = saved_fingerprint(sources.weights)
    fingerprint = loaded_fingerprint(saved, config.quantize, model.dtype)
    tree = ModuleTree.of(model)
    changed_base = []
    as_saved, adapter = adapter, adapter and fit_adapter(adapter, tree)
    if adapter:
        log.info("applying the adapter %s to %s", adapter.source.location, sources.weights.location)
        if "init_lora_weights" in adapter.beyond_plain_lora():  # peft then changes the base in place
            packed_tensor.dequantize(model)
        model = attach(model, heads.keeping_base_head(adapter, head_shapes), len(tokenizer))
        context -= adapter.settings.get("num_virtual_tokens") or 0
        lora = heads.without_head(adapter, head_shapes)  # each adapter of a classifier brings its own
        changed_base = lora.beyond_plain_lora() or [name for name in lora.shapes if ".lora_" not in name]
    metadata = ModelMetadata(
        sources=sources,
        tokenizer=tokenizer,
        generation=read_generation_metadata(sources.all, tokenizer, generation),
        generation_config=generation,
        model_type=model_config.model_type,
        tree=tree,
        quantization=bnb_layers.saved_kind(model.config),
        context_tokens=context,
        vocabulary_rows=model.config.get_text_config(decoder=True).vocab_size,
        decoder_start_id=start_id,
        changed_base=changed_base,
        stamps=stamps,
        saved_fingerprint=saved,
        base_fingerprint=fingerprint,
        fingerprint=adapted_fingerprint(fingerprint, as_saved) if as_saved else fingerprint,
        on_towers=as_saved and as_saved.only(tree.is_left_out),
        is_tower_only=bool(as_saved and not adapter),
        pooling=pooling,
        head_shapes=head_shapes,
        replaced_head=frozenset(head_shapes).intersection(adapter.shapes if adapter else ()),
        hidden_size=model_config.get_text_config().hidden_size if task == "embed" else 0,
    )
    return model, metadata, adapter


@contextmanager
def without_adapter(source: Source) -> Iterator[Source]:
    """A view of the source without adapter files, which transformers would attach unchecked."""
    if not source.file(ADAPTER_CONFIG):
        yield source
        return
    with tempfile.TemporaryDirectory() as view:
        for path in source.model_folder().iterdir():
            if not path.name.startswith("adapter_"):
                (Path(view) / path.name).symlink_to(path.resolve())
        yield Source(view)


def load_options(
    source: Source, quantize: str, model_config: Any, on_cpu: bool, keeps_fp8: bool = False
) -> dict[str, Any]:
    """The arguments with which `from_pretrained` reads these weights, and reports on their tensors."""
    return {
        "key_mapping": {re.escape(COMPILED): ""},
        "output_loading_info": True,
        **bnb_layers.load_options(quantize, model_config, on_cpu, keeps_fp8),
        **source.options,
    }


def _load_weights(
    source: Source,
    loader: Any,
    model_config: Any,
    config: Config,
    native_quantizer: Quantizer | None,
    task: Task,
    adapter: AdapterFiles | None,
) -> Any:
    devices = placement.device_map(
        "cpu" if (config.runner, config.device) == ("native", "auto") else config.device
    )
    dtype = placement.load_dtype(config.dtype, model_config.dtype, devices)
    # sdpa drops the attention softcap.
    softcapped = getattr(model_config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    saved_kind = bnb_layers.loaded_kind(model_config, devices == "cpu")
    formats.check_hub_kernels(config.model, saved_kind, config.trust_remote_code)
    kind = saved_kind or config.quantize.removeprefix("auto")
    # Weights that change type are all copied as they load, and others stay mapped from their files.
    copies = not isinstance(dtype, str) and model_config.dtype not in (None, dtype)
    if devices != "cpu" or (copies and kind == "int8"):  # bitsandbytes quantizes each as it arrives
        native_quantizer = None
    quantizes_after_loading = not saved_kind and (kind == int4.KIND or (kind == "int8" and native_quantizer))
    flag = "auto" if quantizes_after_loading else config.quantize
    if (kind == mxfp4.KIND and devices != "cpu") or (kind, devices) == (int4.KIND, "mps"):
        log.warning(packed_tensor.DEQUANTIZED)  # as it loads
        kind = ""
    if quantizes_after_loading and devices != "cpu":  # the cards first hold all of it unquantized
        kind = ""
    # transformers' FP8 kernels are code from the hub.
    keeps_fp8 = config.trust_remote_code and placement.has_fp8(devices)
    if kind in bnb_layers.FP8_KINDS and not keeps_fp8:
        log.warning(
            "the FP8 weights are dequantized; keeping them takes an Ada or newer GPU and --trust-remote-code"
        )
        kind = ""
    if devices == "cpu":
        held_as = "" if copies and quantizes_after_loading else kind
        check_fits_in_memory(weight_bytes(loader, model_config, dtype, held_as), saved_kind or kind)
    elif devices == "auto":
        cache = config.kv_cache_bytes or placement.cache_bytes(model_config, dtype, config.max_context)
        if placement.fits_one_gpu(weight_bytes(loader, model_config, dtype, kind), cache):
            devices = "cuda:0"
    download_weights(source)
    # cuDNN's attention makes a plan for each new length, and every step has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    failure = f"cannot load {config.model!r}" + f", which is quantized with {saved_kind}" * bool(saved_kind)
    # A classifier's config has the adapter's labels. Packed weights bring their own copy of it.
    # Its own head may then not fit, and `without_other_heads` checks that the adapter brings one.
    labelled = {"config": model_config, "ignore_mismatched_sizes": True} if task == "classify" else {}
    with explained(failure), weights_allocated_apart():
        model, report = loader.from_pretrained(
            source.location,
            dtype=dtype,
            device_map=devices,
            attn_implementation="eager" if softcapped else None,
            trust_remote_code=config.trust_remote_code,
            **labelled | load_options(source, flag, model_config, devices == "cpu", keeps_fp8),
        )
    if task != "generate":
        report = without_other_heads(model, report, task, adapter.shapes if adapter else ())
    check_tensors(config.model, model, report)
    placement.check_not_offloaded(model)
    bnb_layers.restore_skipped_layers(model)
    bnb_layers.unpack(model)
    if not isinstance(dtype, str):  # transformers leaves a quantized checkpoint's other tensors as saved
        placement.convert(model, dtype)
    if quantizes_after_loading:
        packed_layers.quantize_layers(model, config.quantize, native_quantizer or packed_layers.quantize)
    bnb_layers.compute_in_model_dtype(model)
    return model.eval().requires_grad_(False)
