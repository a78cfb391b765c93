"""Where a model's weights are, and how many bytes the native runner holds of them."""

from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM


def folder_of(model: str) -> str:
    if Path(model).is_dir():
        return model
    return str(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"]))


def weight_bytes(model: str, bits: int) -> float:
    """With --quantize the embedding stays 16-bit, the head is an 8-bit copy, and int4 takes 5 bits."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    if bits == 16:
        return 2.0 * sum(weight.numel() for weight in skeleton.parameters())
    table = skeleton.get_input_embeddings().weight.numel()
    layers = sum(weight.numel() for weight in skeleton.get_decoder().layers.parameters())
    return float(3 * table + layers * (5 / 8 if bits == 4 else 1))
