"""Loads a multimodal model's vision tower and projector, without its decoder."""

import logging
import threading
from dataclasses import replace
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.reply import Execution
from tokenwire_server.config.settings import Config
from tokenwire_server.hf import placed
from tokenwire_server.hf.architecture import model_class
from tokenwire_server.hf.loading import load_options
from tokenwire_server.hf.metadata import ModelMetadata
from tokenwire_server.hf.module_tree import is_in_tower
from tokenwire_server.hf.quantized import bnb_layers, methods
from tokenwire_server.hf.saved import read_config, without_adapter
from tokenwire_server.hf.towers import without_decoder
from tokenwire_server.hf.vision.families import BATCHED, image_family
from tokenwire_server.hf.vision.int8 import quantize_tower
from tokenwire_server.hf.vision.onednn import move_to_onednn
from tokenwire_server.models.files.fingerprint import saved_fingerprint
from tokenwire_server.models.files.source import COMPILED, Source
from tokenwire_server.models.files.weight_files import FileStamps, weight_files
from tokenwire_server.models.weights.safetensors import saved_tensors
from tokenwire_server.runners.cpu.build import runnable_instruction_sets
from tokenwire_server.runners.torch.onednn import is_mkl_slow

log = logging.getLogger(__name__)


class Tower:
    """The tower that all of a base's adapters share. It is loaded when it is first asked for."""

    def __init__(self, metadata: ModelMetadata, config: Config, execution: Execution) -> None:
        self._metadata, self._config = metadata, config
        self._device = execution.device.split(",")[0]
        # `generate` is the reference, and mixes the tower's tensors with the decoder's.
        is_apart = execution.backend == "batching" and self._device == "cpu"
        self._dtype = getattr(torch, execution.dtype)
        # Few CPUs are fast in 16 bits. The native runner makes the same choice for its own products.
        if is_apart and (self._dtype, runnable_instruction_sets()[0]) != (torch.bfloat16, "avx512_bf16"):
            self._dtype = torch.float32
        self._uses_onednn = is_apart and is_mkl_slow()
        # torch has no fast int8 product without VNNI, and bfloat16 is as fast where the tower keeps that.
        wants_int8 = is_apart and config.quantize == "int8" and self._dtype == torch.float32
        self._uses_int8 = wants_int8 and "avx512_vnni" in runnable_instruction_sets()
        self._lock = threading.Lock()
        self._model: Any = None

    def model(self) -> Any:
        """The multimodal class, of which only `get_image_features` works."""
        with self._lock:
            if self._model is None:
                self._model = self._load()
            return self._model

    def _load(self) -> Any:
        # A new Source, which reads config.json again.
        saved, config = replace(self._metadata.sources.weights), self._config
        stamps = FileStamps.of(saved)
        is_touched = not stamps.stamps.items() <= self._metadata.stamps.stamps.items()
        if is_touched and saved_fingerprint(saved) != self._metadata.saved_fingerprint:
            raise LoadError("the model's files have changed since start-up, which --images on allows")
        with without_adapter(saved) as source:
            model_config = read_config(source, config)
            wrapper: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(model_config), None)
            served = model_class(source.location, model_config, config.trust_remote_code)
            if not (wrapper and issubclass(served, wrapper)):
                raise LoadError("it is not served as one of transformers' own image-and-text decoders")
            model, report = without_decoder(wrapper).from_pretrained(
                # Another would be the whole process's default for a while, under the running requests.
                dtype=torch.float32,
                device_map=self._device,
                **load_options(source, "auto", model_config, self._device == "cpu")
                | self._weights(source, model_config),
            )
        if missing := sorted(report["missing_keys"]):
            raise LoadError(f"it lacks {len(missing)} of its tower's tensors, such as {missing[0]}")
        if not hasattr(model.base_model, "get_image_features"):
            raise LoadError(f"{wrapper.__name__} does not run its tower apart from its decoder")
        bnb_layers.restore_skipped_layers(model)
        methods.unpack(model)
        placed.settle(model, self._dtype)
        stamps.check_unchanged()
        model.eval().requires_grad_(False)
        if self._uses_int8 and image_family(model_config).tiled:
            quantize_tower(model)
        if self._uses_onednn:
            move_to_onednn(model)
        log.info("loaded the vision tower: %.0f MiB", sum(p.nbytes for p in model.parameters()) / 2**20)
        return model

    def _weights(self, source: Source, model_config: Any) -> dict[str, Any]:
        """Where `from_pretrained` finds them. It would map the files, and one that is cut raises SIGBUS."""
        paths = weight_files(source)
        # Of other families, nothing tells which saved names are the tower's.
        is_known = model_config.model_type in BATCHED and not getattr(
            model_config, "quantization_config", None
        )
        if not is_known or {path.suffix for path in paths} != {".safetensors"}:
            return {"pretrained_model_name_or_path": source.location}
        named = {saved.name.replace(COMPILED, ""): saved for saved in saved_tensors(paths) if saved.dtype}
        tensors = {
            name: saved.read() for name, saved in named.items() if is_in_tower(name) and "audio" not in name
        }
        return {"pretrained_model_name_or_path": None, "config": model_config, "state_dict": tensors}
