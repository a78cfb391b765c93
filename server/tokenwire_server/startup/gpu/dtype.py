"""What `--dtype auto` computes in on a GPU, where float16 may overflow and old cards have no bfloat16."""

import logging
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.quantized import bnb_layers
from tokenwire_server.models import gpu, placement
from tokenwire_server.startup.comparison import expect

log = logging.getLogger(__name__)

# The largest activations come with a text's first token and its punctuation, so any text shows their scale.
_SAFE_PEAK = torch.finfo(torch.float16).max / 4


def use_float16_if_safe(checkpoint: Checkpoint, dtype: str) -> None:
    """Use float16 where it was saved or a card has no bfloat16, unless activations come near its limit."""
    model = checkpoint.model
    is_old = not all(map(gpu.is_ampere_or_newer, placement.devices_of(model)))
    if dtype != "auto" or not (model.dtype == torch.float16 or (is_old and model.dtype == torch.bfloat16)):
        return
    peak = _largest_activation(checkpoint)
    if peak <= _SAFE_PEAK:
        placement.convert(model, torch.float16)
        log.info("computing in float16; the largest activation seen is %.0f", peak)
    else:
        if model.dtype == torch.float16:
            placement.convert(model, torch.float32)
        log.warning(
            "computing in %s, without tensor cores: an activation of %.0f is too large for float16",
            placement.dtype_name(model.dtype),
            peak,
        )
    bnb_layers.compute_in_model_dtype(model)


def _largest_activation(checkpoint: Checkpoint) -> float:
    """The largest magnitude that any module returns. It is NaN or infinite if one has overflowed."""
    peaks: list[Tensor] = []

    def note(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        if isinstance(first, Tensor) and first.is_floating_point() and first.numel():
            peaks.append(first.abs().max().float().cpu())

    with ExitStack() as hooks:
        for module in checkpoint.model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        expect(checkpoint.model, checkpoint.metadata.tokenizer, checkpoint.metadata.context_tokens)
    return float(torch.stack(peaks).max())
