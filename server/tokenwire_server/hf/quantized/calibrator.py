"""Calibrates a checkpoint for --quantize int4, or finds the calibration that an earlier start has cached."""

import logging
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from tokenwire_server.api.errors import StartupError, cause_of
from tokenwire_server.models.files.weight_files import FileStamps
from tokenwire_server.models.spec import ModelSpec
from tokenwire_server.models.weights import Weights, calibration, int4
from tokenwire_server.models.weights.calibration import NO_CALIBRATION, Calibration
from tokenwire_server.runners.cpu import build
from tokenwire_server.runners.torch.importance import measure_importance

log = logging.getLogger(__name__)


class Calibrator:
    """Calibrates once, so that a runner and its reference in transformers get the same codes."""

    def __init__(self, quantize: str, fingerprint: str, tokenizer: Any, stamps: FileStamps) -> None:
        """`fingerprint` is that of the model's files."""
        self._fingerprint, self._tokenizer, self._stamps = fingerprint, tokenizer, stamps
        self._is_due = quantize == int4.KIND
        self.result: Calibration | None = None

    def run(self, plain: Callable[[], tuple[ModelSpec, Weights]]) -> Calibration:
        """`plain` gives the model before it is quantized. Other formats get an empty calibration."""
        if self._is_due and not self.result:
            try:
                spec, weights = plain()
                importance = self._importance(spec, weights)
                self.result = Calibration(importance, calibration.sensitive_layers(spec))
            except StartupError:
                raise
            except Exception as error:  # most often a family without a spec
                log.warning("int4 is not calibrated, and loses more quality, because %s", cause_of(error))
                self.result = NO_CALIBRATION
        return self.result or NO_CALIBRATION

    def _importance(self, spec: ModelSpec, weights: Weights) -> dict[str, Tensor]:
        texts = calibration.sequences(self._tokenizer, spec)
        key = calibration.cache_key(f"{self._fingerprint} {weights.dtype}", spec, texts)
        path = build.cache_folder() / "calibrated" / f"{key}.safetensors"
        with suppress(OSError, safetensors.SafetensorError):
            return safetensors.torch.load(path.read_bytes())
        log.info("calibrating int4 on %d tokens", sum(map(len, texts)))
        started, importance = time.monotonic(), measure_importance(spec, weights, texts)
        log.info("calibrated in %.1f s", time.monotonic() - started)
        self._stamps.check_unchanged()  # or the key would name other weights than were measured
        if self._fingerprint:
            _save(importance, path)
        return importance


def _save(importance: dict[str, Tensor], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that servers that start together never read half a file.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (written := Path(folder) / path.name).write_bytes(safetensors.torch.save(importance))
            written.replace(path)
    except OSError as error:
        log.warning("the next start will calibrate again, as %s: %s", path.parent, error.strerror)
