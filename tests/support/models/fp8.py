"""Tiny checkpoints in the FP8 layouts of Qwen3, Ministral 3 and compressed-tensors."""

import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.models.families import load_as_saved, random_family_model
from tests.support.models.int4 import edit_quantization
from tests.support.models.tokenizers import byte_level

# As in the releases, a gated delta layer's small projections, the routers and the towers stay in floats.
_QUANTIZED = re.compile(r"^(?!.*(visual|vision)).*\.layers\..*(_proj|in_proj_qkv|in_proj_z)\.weight$")


def blocks(height, width):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [height, width]}


def compressed(rounds_inputs=True, **weights):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    inputs = fp8 | {"strategy": "token", "dynamic": True} if rounds_inputs else None
    group = {"targets": ["Linear"], "weights": fp8 | weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


BLOCKS = blocks(32, 64)
STATIC = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
BY_CHANNEL = compressed(strategy="channel")


def quantized(weight, tile):
    """Codes, a scale for each tile, and the values that those stand for. The last tiles may be cut short."""
    grid = [-(-size // step) for size, step in zip(weight.shape, tile, strict=True)]
    scales = weight.abs().max().float() / 448 * (1 + torch.rand(grid))
    spread = torch.kron(scales, torch.ones(tile))[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def save_fp8(root, family="qwen3", settings=BLOCKS, **sizes):
    """Two folders in `root`: the checkpoint, and the same values in plain float32."""
    random_family_model(family, **sizes).save_pretrained(plain := root / "plain")
    byte_level().save_pretrained(plain)
    return fp8_copy(plain, settings), plain


def fp8_copy(plain, settings):
    """A checkpoint beside `plain`, which gets the same values."""
    folder = shutil.copytree(plain, plain.with_name("fp8"))
    tensors, values = (load_file(folder / "model.safetensors") for _ in range(2))
    is_ours, by_row = settings["quant_method"] == "fp8", "config_groups" in settings
    for name in filter(_QUANTIZED.search, values):
        outputs, inputs = values[name].shape
        tile = settings.get("weight_block_size") or (1 if by_row else outputs, inputs)
        tensors[name], scales, values[name] = quantized(values[name], tile)
        tensors[name + ("_scale_inv" if is_ours else "_scale")] = (
            scales.squeeze() if settings is STATIC else scales
        )
        if settings is STATIC:
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.05)
    for place, own in ((plain, values), (folder, tensors)):
        save_file({name: each.clone() for name, each in own.items()}, place / "new", {"format": "pt"})
        (place / "new").replace(place / "model.safetensors")
    edit_quantization(folder, **settings)
    return folder


def load_plain(plain):
    return load_as_saved(plain, experts_implementation="eager").requires_grad_(False)
