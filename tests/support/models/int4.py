"""Tiny checkpoints in the 4-bit layouts of GPTQ, AWQ and compressed-tensors."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from tests.support.models.checkpoints import save_random
from tests.support.models.fine_tunes import load


def edit_quantization(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))


def _words(codes, order=range(8)):
    """Each eight codes along the last dimension as an int32, whose nibble i is code order[i]."""
    eights = codes.numpy().astype(np.uint32).reshape(len(codes), -1, 8)
    return torch.from_numpy(sum(eights[..., code] << 4 * at for at, code in enumerate(order)).view(np.int32))


def _rounded(weight, groups):
    """Codes, float16 scales and zeros. Zeros take every value, 0 and 15 too."""
    shape = (len(weight), int(groups.max()) + 1)
    scales = (weight.std() / 3 * (0.5 + torch.rand(shape))).half()
    zeros = torch.randint(6, 10, shape).where(torch.rand(shape) > 0.05, torch.randint(16, shape))
    return ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15), scales, zeros


def save_4_bit(folder, layout, group=32, act_order=False, model_type="qwen2", **settings):
    """Save a model as gptq, gptq_v2 or awq, and return it with the same values in plain float32."""
    save_random(folder, model_type, **settings)
    dense, tensors = load(folder), load_file(folder / "model.safetensors")
    for path, layer in dense.named_modules():
        if not isinstance(layer, torch.nn.Linear | Conv1D) or path == "lm_head":
            continue
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (group if group > 0 else inputs)
        if act_order:  # layers that share an input share their order
            seed = torch.Generator().manual_seed(len(path.rpartition(".")[0]) + ("o_proj" in path))
            groups = groups[torch.randperm(inputs, generator=seed)]
        codes, scales, zeros = _rounded(weight, groups)
        weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
        if layout == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            saved = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order)}
        else:
            offset = 0x11111111 if layout == "gptq" else 0
            saved = {"qweight": _words(codes).T, "qzeros": _words(zeros.T) - offset, "g_idx": groups.int()}
            tensors.setdefault(f"{path}.bias", torch.zeros(len(weight)))  # as AutoGPTQ did
        del tensors[f"{path}.weight"]
        tensors |= {
            f"{path}.{name}": part.contiguous() for name, part in (saved | {"scales": scales.T}).items()
        }
    save_file(tensors, folder / "model.safetensors")
    form = {"version": "GEMM", "zero_point": True} if layout == "awq" else {"checkpoint_format": layout}
    edit_quantization(folder, quant_method=layout.removesuffix("_v2"), bits=4, group_size=group, **form)
    return dense


@torch.no_grad()
def save_w4a16(folder, package, group=32, symmetric=True, bits=4):
    """The same for compressed-tensors, whose own `package` packs and saves it."""
    save_random(folder, "llama")
    schemes, base, dense = package.quantization, load(folder), load(folder)
    size = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    weights = schemes.QuantizationArgs(num_bits=bits, symmetric=symmetric, **size)
    scheme = schemes.QuantizationScheme(targets=["Linear"], weights=weights)
    config = schemes.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    schemes.apply_quantization_config(base, config)
    for path, layer in base.named_modules():
        if hasattr(layer, "weight_scale"):
            groups = torch.arange(layer.in_features) // (group or layer.in_features)
            _, scales, zeros = _rounded(layer.weight, groups)
            scales, zeros = scales.float(), (zeros - 8) * (not symmetric)
            layer.weight_scale.copy_(scales)
            if not symmetric:
                layer.weight_zero_point.copy_(zeros)
            scales, zeros, most = scales[:, groups], zeros[:, groups], 2 ** (bits - 1)
            codes = (layer.weight / scales + zeros).round().clamp(-most, most - 1)
            dense.get_submodule(path).weight.copy_((codes - zeros) * scales)
    compressor = package.ModelCompressor.from_pretrained_model(base, quantization_format="pack-quantized")
    compressor.compress_model(base)
    base.save_pretrained(folder)
    compressor.update_config(folder)
    assert any("weight_packed" in name for name in load_file(folder / "model.safetensors"))
    return dense
