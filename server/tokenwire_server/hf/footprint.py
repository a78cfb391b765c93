"""Estimates the memory that a model's weights need, before they are loaded."""

import copy
import logging
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.resources import available_memory, return_freed_memory
from tokenwire_server.hf.quantized.bnb_layers import FP8_KINDS, UNPACKED_KIND
from tokenwire_server.models import placement
from tokenwire_server.models.weights import mxfp4

log = logging.getLogger(__name__)


def weight_bytes(loader: Any, model_config: Any, dtype: torch.dtype | str, quantization: str) -> float | None:
    """A lower bound on the weights' size, so that no model that fits is refused. None if unknown."""
    try:
        with torch.device("meta"):
            # Remote code is not sized: this call would fetch it without the pinned revision.
            skeleton = loader.from_config(copy.deepcopy(model_config), trust_remote_code=False)
    except Exception:  # loading it for real gives the better message
        log.debug("cannot size the model", exc_info=True)
        return None
    plain = placement.value_bytes(model_config, dtype)
    if quantization == mxfp4.KIND:  # it covers the stacks of experts, and nothing else
        return sum(
            p.numel() * (mxfp4.BYTES_PER_WEIGHT if p.ndim == 3 else plain) for p in skeleton.parameters()
        )
    layer_bytes = ({"": plain, UNPACKED_KIND: plain} | dict.fromkeys(("int8", *FP8_KINDS), 1)).get(
        quantization, 0.5
    )
    head = skeleton.get_output_embeddings()
    layers = [m for m in skeleton.modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head]
    in_layers = sum(weight.numel() for weight in {layer.weight for layer in layers})
    others = sum(parameter.numel() for parameter in skeleton.parameters()) - in_layers
    # Other methods of quantizing also cover tensors that are not linear layers.
    other_bytes = plain if quantization in ("", "int8", "int4", "nf4", "fp4") else layer_bytes
    return float(in_layers * layer_bytes + others * other_bytes)


def check_fits_in_memory(needed: float | None, quantization: str) -> None:
    """Refuse weights that exceed the free memory. The kernel would kill the process without a message."""
    return_freed_memory()  # a path that failed may have just dropped a copy of the model
    if needed and needed > (free := available_memory()):
        advice = "" if quantization else ", or try --quantize int8, int4 or nf4"
        raise StartupError(
            f"the model's weights need at least {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB of "
            f"memory is free; give it more{advice}"
        )
