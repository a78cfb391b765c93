"""Opens a checkpoint without reading its weights, and plans where and in what form they are loaded."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.pooling import Head, Task
from tokenwire_server.config.predecessor import Shape
from tokenwire_server.config.settings import Config
from tokenwire_server.hf.architecture import model_class, skeleton_of
from tokenwire_server.hf.footprint import check_fits_in_memory, weight_bytes
from tokenwire_server.hf.lora.opening import open_adapter
from tokenwire_server.hf.pooling import heads
from tokenwire_server.hf.quantized import methods
from tokenwire_server.hf.quantized.calibrator import Calibrator
from tokenwire_server.models import families, placement
from tokenwire_server.models.files import formats, generation_settings
from tokenwire_server.models.files.checkpoint_sources import CheckpointSources
from tokenwire_server.models.files.fingerprint import saved_fingerprint
from tokenwire_server.models.files.metadata import find_tokenizer
from tokenwire_server.models.files.source import ADAPTER_CONFIG, Source
from tokenwire_server.models.files.weight_files import FileStamps, download_weights
from tokenwire_server.models.lora.files import AdapterFiles, check_architecture
from tokenwire_server.models.pooling.task import find_task, head_task
from tokenwire_server.models.weights import DEQUANTIZED, fp8, int4, mxfp4
from tokenwire_server.models.weights.quantize import Quantizer, quantize
from tokenwire_server.runners.cpu import quantizer as native

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadPlan:
    devices: str  # a `device_map`
    dtype: torch.dtype | str  # "auto" is as saved
    saved_format: str  # how the files are quantized, if they are
    new_format: str  # what --quantize makes of them, if it changes them
    quantizer: Quantizer  # for --quantize
    skeleton: Any  # the model on the meta device; None if it cannot be built there


@dataclass(frozen=True)
class SavedModel:
    config: Config
    sources: CheckpointSources
    stamps: FileStamps
    task: Task
    head: Head  # the task whose class holds the model
    adapter: AdapterFiles | None
    model_config: Any
    loader: Any  # the class that has `from_pretrained`
    tokenizer: Any
    context_tokens: int
    plan: LoadPlan
    shape: Shape | None  # None if the server cannot reload

    @property
    def has_labels(self) -> bool:
        """Whether the model's class ends in a head with an output for each label."""
        return self.head in ("classify", "tag")

    @cached_property
    def fingerprint(self) -> str:
        """Of the base's files."""
        return saved_fingerprint(self.sources.weights)

    @cached_property
    def calibrator(self) -> Calibrator:
        return Calibrator(self.config.quantize, self.fingerprint, self.tokenizer, self.stamps)


def open_model(sources: CheckpointSources, config: Config) -> SavedModel:
    stamps = FileStamps.of(sources.weights, sources.adapter)
    task = find_task(sources, config.task)
    head = head_task(sources, task)
    adapter = open_adapter(sources.adapter, head) if sources.adapter else None
    with without_adapter(sources.weights) as weights:
        model_config = read_config(weights, config)
    loader = model_class(sources.weights.location, model_config, config.trust_remote_code, head)
    tokenizer = find_tokenizer(sources.all, config.trust_remote_code)
    if tokenizer is None:
        raise LoadError(
            f"{config.model!r} has no tokenizer; save one there, or name its base with --base-model"
        )
    if head == "tag" and not tokenizer.is_fast:
        raise LoadError(f"{config.model!r} classifies tokens, and its tokenizer cannot say where they are")
    context = generation_settings.context_tokens(tokenizer, model_config, config.max_context)
    if adapter:
        check_architecture(adapter, sources.weights)
        log.info("applying the adapter %s to %s", adapter.source.location, sources.weights.location)
        if task == "classify" and head != "generate":
            heads.fit_config_to_adapter(model_config, adapter, tokenizer)
    plan = _plan(loader, model_config, config)
    shape = (
        Shape.of(
            "classify tokens" if head == "tag" else task, model_config.model_type, plan.skeleton, tokenizer
        )
        if config.adapter_root
        else None
    )
    if shape and config.predecessor:
        config.predecessor.shape.check_same(shape)
    download_weights(sources.weights)
    # cuDNN's attention makes a plan for each new length, and every step has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return SavedModel(
        config, sources, stamps, task, head, adapter, model_config, loader, tokenizer, context, plan, shape
    )


def read_config(source: Source, config: Config) -> Any:
    return AutoConfig.from_pretrained(
        source.location, trust_remote_code=config.trust_remote_code, **source.options
    )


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


def _plan(loader: Any, model_config: Any, config: Config) -> LoadPlan:
    devices = placement.device_map(
        "cpu" if (config.runner, config.device) == ("native", "auto") else config.device
    )
    dtype = placement.load_dtype(config.dtype, model_config.dtype, devices)
    saved = methods.loaded_kind(model_config, devices == "cpu")
    formats.check_hub_kernels(config.model, saved, config.trust_remote_code)
    _check_quantize_flag(config.quantize, saved, model_config, devices)
    held = kind = config.quantize.removeprefix("auto") or saved
    has_no_kernel = (kind == mxfp4.KIND and devices != "cpu") or (kind, devices) == (int4.KIND, "mps")
    if has_no_kernel or kind == methods.OTHER_FP8_KIND:
        log.warning(DEQUANTIZED)
        held = ""
    # transformers loads all weights before we quantize them, and only mapped ones take no memory.
    stays_mapped = devices == "cpu" and (isinstance(dtype, str) or model_config.dtype in (None, dtype))
    if not stays_mapped and kind != saved and (saved or kind in (int4.KIND, fp8.KIND)):
        held = saved
    if config.backend == "generate" and saved == fp8.KIND:
        held = ""  # `generate` takes plain tensors
    skeleton = skeleton_of(loader, model_config, model_config.dtype if isinstance(dtype, str) else dtype)
    scheme = fp8.scheme_of(model_config.quantization_config) if held and saved == fp8.KIND else None
    size = weight_bytes(skeleton, placement.value_bytes(model_config, dtype), held, scheme)
    if devices == "cpu":
        check_fits_in_memory(size, kind)
    elif devices == "auto":
        cache = config.kv_cache_bytes or placement.cache_bytes(model_config, dtype, config.max_context)
        devices = "cuda:0" if placement.fits_one_gpu(size, cache) else devices
    is_native = devices == "cpu" and config.backend != "generate" and config.runner != "torch"
    quantizer = native.quantize if is_native else quantize
    return LoadPlan(devices, dtype, saved, "" if kind == saved else kind, quantizer, skeleton)


def _check_quantize_flag(flag: str, saved: str, model_config: Any, devices: str) -> None:
    if flag in ("auto", saved):
        return
    if saved not in ("", fp8.KIND):
        raise LoadError(f"--quantize {flag} cannot apply to weights that were saved as {saved}")
    if flag == fp8.KIND and not placement.has_fp8(devices):
        raise LoadError(
            "--quantize fp8 needs a GPU with FP8 tensor cores (Ada, Hopper or newer); try --quantize int8"
        )
    if flag == fp8.KIND and not families.family_of(model_config):
        raise LoadError(f"--quantize fp8 has no kernels for {model_config.model_type}; try --quantize int8")
