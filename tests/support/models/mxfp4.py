"""A tiny gpt-oss checkpoint as OpenAI releases it: MXFP4 experts, and bfloat16 for the rest."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from tests.support.models.families import random_family_model
from tests.support.models.tokenizers import byte_level
from tests.support.runners import loaded_by_transformers

# 5 and 11 blocks deep, so that neither the kernels' steps of 64 nor their words of 4 scales come out even.
SIZES = {"hidden_size": 160, "intermediate_size": 352}
NOT_CONVERTED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def save_mxfp4(folder, change=lambda tensors: None, **settings):
    """`change` may alter the tensors before they are saved."""
    model = random_family_model("gpt_oss", **SIZES | settings)
    tensors = {}
    for name, tensor in model.state_dict().items():
        if tensor.ndim != 3:
            tensors[name] = tensor.bfloat16()
            continue
        experts, inputs, outputs = tensor.shape
        blocks = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 123, blocks, dtype=torch.uint8)
        tensors[f"{name}_scales"][:, 1, 0] = 0  # the least exponent
    change(tensors)
    byte_level().save_pretrained(folder)
    # In shards, and a stack's blocks and scales need not share one.
    files = {name: f"model-{int(name.endswith('scales'))}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config = model.config.to_diff_dict() | {
        "architectures": [type(model).__name__],
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": NOT_CONVERTED},
    }
    del config["dtype"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load_dequantized(folder):
    """By transformers alone, in float32."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=Mxfp4Config(dequantize=True), experts_implementation="eager"
    )
    return model.float().requires_grad_(False)


def load_packed(folder, dtype="auto"):
    """As the fallbacks get it on a CPU."""
    return loaded_by_transformers(folder, dtype=dtype)
