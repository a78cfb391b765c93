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
from tokenwire_server.hf.quantized import bnb_layers, methods
from tokenwire_server.hf.saved import read_config, without_adapter
from tokenwire_server.hf.towers import without_decoder
from tokenwire_server.models.files.fingerprint import saved_fingerprint
from tokenwire_server.models.files.weight_files import FileStamps

log = logging.getLogger(__name__)


class Tower:
    """The tower that all of a base's adapters share. It is loaded when it is first asked for."""

    def __init__(self, metadata: ModelMetadata, config: Config, execution: Execution) -> None:
        self._metadata, self._config = metadata, config
        self._device = execution.device.split(",")[0]
        # Few CPUs are fast in 16 bits, but `generate` mixes the tower's tensors with the decoder's.
        is_apart = execution.backend == "batching" and self._device == "cpu"
        self._dtype = torch.float32 if is_apart else getattr(torch, execution.dtype)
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
                source.location,
                # Another would be the whole process's default for a while, under the running requests.
                dtype=torch.float32,
                device_map=self._device,
                **load_options(source, "auto", model_config, self._device == "cpu"),
            )
        if missing := sorted(report["missing_keys"]):
            raise LoadError(f"it lacks {len(missing)} of its tower's tensors, such as {missing[0]}")
        if not hasattr(model.base_model, "get_image_features"):
            raise LoadError(f"{wrapper.__name__} does not run its tower apart from its decoder")
        bnb_layers.restore_skipped_layers(model)
        methods.unpack(model)
        placed.settle(model, self._dtype)
        stamps.check_unchanged()
        log.info("loaded the vision tower: %.0f MiB", sum(p.nbytes for p in model.parameters()) / 2**20)
        return model.eval().requires_grad_(False)
