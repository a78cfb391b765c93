"""Writes a LoRA adapter with random weights, without loading its base."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tokenwire_server.models.weights.bnb import bitsandbytes


def projection_shapes(model: str) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    return {
        path: tuple(layer.weight.shape) for path, layer in skeleton.named_modules() if path.endswith("_proj")
    }


def save_random_adapter(folder: Path, model: str, rank: int) -> None:
    """It covers every attention and MLP projection, which is the costliest common choice."""
    bitsandbytes()
    from peft import LoraConfig

    shapes = projection_shapes(model)
    tensors = {}
    for path, (outputs, inputs) in shapes.items():
        tensors[f"base_model.model.{path}.lora_A.weight"] = 0.01 * torch.randn(rank, inputs)
        tensors[f"base_model.model.{path}.lora_B.weight"] = 0.01 * torch.randn(outputs, rank)
    targets = sorted({path.rpartition(".")[2] for path in shapes})
    config = LoraConfig(r=rank, target_modules=targets, task_type="CAUSAL_LM", base_model_name_or_path=model)
    config.save_pretrained(str(folder))
    save_file(tensors, folder / "adapter_model.safetensors")
