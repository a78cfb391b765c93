"""Random tensors for a checkpoint that is written without building its model."""

import json
from pathlib import Path

import torch
from transformers import BitsAndBytesConfig

from tokenwire_server.models.weights.bnb import bitsandbytes


def noise(*shape: int, device: str = "cpu") -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=0.02)


def nf4_parts(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """What a checkpoint stores for one linear layer, by the name that follows the layer's path."""
    codes, state = bitsandbytes().functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    return {"weight": codes, **{f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}}


def mark_as_nf4(folder: Path) -> None:
    quantization = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    path = folder / "config.json"
    settings = json.loads(path.read_text()) | {"quantization_config": quantization.to_dict()}
    path.write_text(json.dumps(settings))
