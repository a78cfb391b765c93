"""Gives a BERT-like classifier or embedder to an encoder runner, if that matches transformers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tokenwire_server.api.errors import DeviceLostError, StartupError, UnsupportedError, cause_of
from tokenwire_server.config.resources import available_memory
from tokenwire_server.config.settings import Config
from tokenwire_server.hf import placed
from tokenwire_server.hf.backends.padded import PaddedModel
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.metadata import ModelMetadata
from tokenwire_server.hf.pooling.encoders import FAMILIES, read_encoder
from tokenwire_server.models import gpu
from tokenwire_server.models.encoder import Encoder
from tokenwire_server.models.tolerances import tolerances
from tokenwire_server.runners.encoder.base import EncoderRunner
from tokenwire_server.runners.encoder.cuda_graphs import GraphedEncoder
from tokenwire_server.runners.encoder.openvino import OpenVinoEncoder
from tokenwire_server.runners.encoder.openvino_graph import computing_dtype
from tokenwire_server.runners.encoder.plain import PeakRecorder, TorchEncoder
from tokenwire_server.startup.comparison import compared_text
from tokenwire_server.startup.runners import prepared

log = logging.getLogger(__name__)

_Compare = Callable[[EncoderRunner], EncoderRunner]

_OPENVINO_COPIES = 2  # of the weights: the graph's own, and a packed one
_COMPARED_TOKENS = (7, 16, 50, 70)
_CALIBRATION_TEXT = (
    "Why does bread rise? In 1984, Dr. Okafor measured 37.5 degrees in her kitchen; she didn't like it! "
    "The committee (see page 12) will publish its results, and customers may ask for a refund."
)


@dataclass(frozen=True)
class VerifiedEncoder:
    runner: EncoderRunner
    name: str
    title: str
    dtype: torch.dtype


def verified_encoder(
    model: Any, checkpoint: Checkpoint, config: Config, max_running: int
) -> tuple[VerifiedEncoder | None, list[str]]:
    """The runner, and why it or a feature of it is left out. No cause is given for another kind of model."""
    metadata = checkpoint.metadata
    assert metadata.pooling
    if config.backend == "generate" or metadata.model_type not in FAMILIES:
        return None, []
    if cause := _why_not(model, checkpoint, config):
        return None, [f"not on an encoder runner, because {cause}"]
    try:
        if metadata.quantization:  # OpenVINO needs the floats, of which bitsandbytes has kept none
            checkpoint = Checkpoint(replace(config, quantize="auto"))
            placed.convert(model := checkpoint.take_model(), torch.float32)
        encoder = read_encoder(model, checkpoint.updates, metadata.pooling.head)
        compare = _comparison(model, checkpoint, metadata.quantization or model.dtype)
        if gpu.is_gpu(model.device):
            return _on_gpu(encoder, compare, checkpoint, config, max_running)
        return _on_cpu(encoder, compare, metadata), []
    except StartupError:
        raise
    except Exception as error:  # an unusual model or machine breaks a runner in its own way
        return None, [_fallback("not on an encoder runner", error, checkpoint, "--gpu-kernels")]


def _why_not(model: Any, checkpoint: Checkpoint, config: Config) -> str | None:
    [device, *others], quantization = checkpoint.devices, checkpoint.metadata.quantization
    if others or device.type not in ("cpu", "cuda"):
        return "the model is not on a CPU or on one GPU"
    if checkpoint.saved_format:
        return f"its weights were saved as {checkpoint.saved_format}, and it needs the unquantized ones"
    if quantization and (gpu.is_gpu(device) or quantization != "int8"):
        return "of quantized weights it takes only --quantize int8 on a CPU"
    if gpu.is_gpu(device) and not (config.gpu_kernels == "auto" and gpu.is_ampere_or_newer(device)):
        return "it needs --gpu-kernels auto, and an Ampere or newer card"
    needed = _OPENVINO_COPIES * torch.float32.itemsize * model.num_parameters()
    if not gpu.is_gpu(device) and needed > available_memory():
        return f"OpenVINO needs up to {needed >> 20} MiB of free memory"
    return checkpoint.needs_peft


def _on_cpu(encoder: Encoder, compare: _Compare, metadata: ModelMetadata) -> VerifiedEncoder:
    recorder, dtype = PeakRecorder(encoder), computing_dtype(encoder.tables[0].dtype)
    if metadata.quantization:
        recorder.run([metadata.tokenizer.encode(_CALIBRATION_TEXT)[-metadata.context_tokens :]], [()])
    runner = OpenVinoEncoder(encoder, dtype, recorder.peaks if metadata.quantization else None)
    return VerifiedEncoder(compare(runner), "openvino", "OpenVINO", dtype)


def _on_gpu(
    encoder: Encoder,
    compare: _Compare,
    checkpoint: Checkpoint,
    config: Config,
    max_running: int,
) -> tuple[VerifiedEncoder, list[str]]:
    from tokenwire_server.runners.torch.kernels.encoder_attention import packed_attention  # it needs Triton

    attend = partial(packed_attention, longest=checkpoint.metadata.context_tokens)
    runner, title = compare(TorchEncoder(encoder, attend)), "the torch runner with a Triton kernel"
    fallbacks = []
    if config.cuda_graphs == "auto":
        try:
            runner = compare(GraphedEncoder(encoder, attend, max_running))
            title += " and CUDA graphs"
        except Exception as error:
            fallbacks.append(_fallback("no CUDA graphs", error, checkpoint, "--cuda-graphs"))
    return VerifiedEncoder(runner, "torch", title, encoder.tables[0].dtype), fallbacks


def _fallback(loss: str, error: Exception, checkpoint: Checkpoint, flag: str) -> str:
    """Log and return the cause. Start-up stops if the fault has lost the device."""
    try:
        gpu.check_usable(checkpoint.devices)
    except DeviceLostError as lost:
        raise StartupError(f"{lost}; try {flag} off") from lost
    log.warning("%s", reason := f"{loss}, because {cause_of(error)}")
    return reason


def _comparison(model: Any, checkpoint: Checkpoint, precision: torch.dtype | str) -> _Compare:
    """A function that returns a runner if its one pass gives what transformers gives for each input alone."""
    metadata = checkpoint.metadata
    assert metadata.pooling
    tokens = compared_text(metadata.tokenizer, metadata.context_tokens)[0]
    token_ids = [tokens[:length] for length in _COMPARED_TOKENS]
    last_type = max(getattr(model.config, "type_vocab_size", 0) - 1, 0)
    type_ids = [[0] * 4 + [last_type] * len(each[4:]) for each in token_ids]
    reference = PaddedModel(model, metadata.pooling)
    adapter = prepared(reference, checkpoint.updates)
    expected = [reference.run([a], [b], adapter)[0] for a, b in zip(token_ids, type_ids, strict=True)]

    def compare(runner: EncoderRunner) -> EncoderRunner:
        allowed = tolerances(precision).answer
        for ours, theirs in zip(runner.run(token_ids, type_ids), expected, strict=True):
            # A lone score may be near zero, and is then no measure of how far is far.
            distance = np.linalg.norm(ours - theirs) / max(1.0, float(np.linalg.norm(theirs)))
            if not distance <= allowed:
                raise UnsupportedError(f"it differs from transformers by {distance:.2g} (allowed {allowed})")
        return runner

    return compare
