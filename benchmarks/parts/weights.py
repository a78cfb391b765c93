"""Where a model's weights are, and how many bytes the native runner holds of them."""

from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

from tokenwire_server.hf.bridge import Bridge
from tokenwire_server.models.weights.calibration import sensitive_layers


def folder_of(model: str) -> str:
    if Path(model).is_dir():
        return model
    return str(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"]))


def weight_bytes(model: str, bits: int) -> float:
    """With --quantize the head is 8-bit, and only int4 embeds from it. int4 takes 5 bits, or else 8."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    if bits == 16:
        return 2.0 * sum(weight.numel() for weight in skeleton.parameters())
    table = skeleton.get_input_embeddings().weight.numel()
    layers = sum(weight.numel() for weight in skeleton.get_decoder().layers.parameters())
    if bits == 8:
        return float(3 * table + layers)
    kept = sum(
        skeleton.get_submodule(path).weight.numel() for path in sensitive_layers(Bridge(skeleton).spec)
    )
    return float((1 if skeleton.config.tie_word_embeddings else 3) * table + kept + (layers - kept) * 5 / 8)
