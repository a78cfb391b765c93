"""Estimates the memory that a model's weights need, before they are loaded."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tokenwire_server.api.errors import NoMemoryError
from tokenwire_server.config.resources import available_memory, return_freed_memory
from tokenwire_server.hf.quantized.methods import UNPACKED_KIND
from tokenwire_server.models.weights import fp8, mxfp4


def weight_bytes(
    skeleton: Any, plain: int, quantization: str, saved_fp8: fp8.Scheme | None = None
) -> float | None:
    """A lower bound on the weights' size, so that none that fit are refused. A float has `plain` bytes."""
    if skeleton is None:
        return None
    if quantization == mxfp4.KIND:  # MXFP4 covers the stacks of experts, and nothing else
        return sum(
            p.numel() * (mxfp4.BYTES_PER_WEIGHT if p.ndim == 3 else plain) for p in skeleton.parameters()
        )
    fp8_bytes = saved_fp8.bytes_per_weight if saved_fp8 else 1
    layer_bytes = {"": plain, UNPACKED_KIND: plain, "int8": 1, fp8.KIND: fp8_bytes}.get(quantization, 0.5)
    head = skeleton.get_output_embeddings()
    layers = [m for m in skeleton.modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head]
    in_layers = sum(weight.numel() for weight in {layer.weight for layer in layers})
    in_fp8_experts = sum(p.numel() for p in skeleton.parameters() if saved_fp8 and p.ndim == 3)
    others = sum(parameter.numel() for parameter in skeleton.parameters()) - in_layers - in_fp8_experts
    # Other methods of quantizing also cover tensors that are not linear layers.
    other_bytes = plain if quantization in ("", "int8", "int4", "nf4", "fp4", fp8.KIND) else layer_bytes
    return float(in_layers * layer_bytes + in_fp8_experts * fp8_bytes + others * other_bytes)


def check_fits_in_memory(needed: float | None, quantization: str) -> None:
    """Refuse weights that exceed the free memory. The kernel would kill the process without a message."""
    return_freed_memory()  # a path that failed may have just dropped a copy of the model
    if needed and needed > (free := available_memory()):
        advice = "" if quantization else ", or try --quantize int8, int4 or nf4"
        raise NoMemoryError(
            f"the model's weights need at least {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB of "
            f"memory is free; give it more{advice}"
        )
