"""Reads the 4-bit formats of GPTQ, AWQ and compressed-tensors as int4. No value changes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.models.weights.int4 import SMALLEST_BLOCK, Int4, pack_nibbles, unpack_nibbles

# By `quant_method`, what stands in a checkpoint for a layer's weight.
TENSORS = {
    "gptq": ("qweight", "qzeros", "scales", "g_idx"),
    "awq": ("qweight", "qzeros", "scales"),
    "compressed-tensors": (
        "weight_packed",
        "weight_scale",
        "weight_zero_point",
        "weight_g_idx",
        "weight_shape",
    ),
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word has each of its eight outputs


def is_readable(config: dict[str, Any]) -> bool:
    """Whether a config.json describes plain 4-bit weights in one of these formats, and no experts."""
    settings = config.get("quantization_config") or {}
    if any((config.get("text_config") or config).get(name) for name in _EXPERT_COUNTS):
        return False
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        return _is_w4a16(settings)
    # GPTQModel's `dynamic` gives single layers other settings, or with "-:" leaves them alone.
    overridden = any(not pattern.startswith("-:") for pattern in settings.get("dynamic") or {})
    return (
        (method, _format(settings)) in (("gptq", "gptq"), ("gptq", "gptq_v2"), ("awq", "gemm"))
        and settings.get("bits") == 4
        and settings.get("pack_dtype", "int32") == "int32"
        and settings.get("backend") != "llm-awq"
        and not (overridden or any(map(settings.get, ("rotation", "adapter", "is_marlin_format"))))
    )


def _format(settings: Mapping[str, Any]) -> str:
    stated = filter(None, map(settings.get, ("checkpoint_format", "format", "version")))
    return str(next(stated, "gptq" if settings.get("quant_method") == "gptq" else "gemm")).lower()


def _is_w4a16(settings: Mapping[str, Any]) -> bool:
    return (
        settings.get("format") == "pack-quantized"
        and (group := only_group(settings)) is not None
        and (group["weights"].get("num_bits"), group["weights"].get("type")) == (4, "int")
        and group["weights"].get("strategy") in ("group", "channel")
        and not group.get("input_activations")
    )


def only_group(settings: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """compressed-tensors' one scheme. None if it has several, or changes more than weights and inputs."""
    groups = list((settings.get("config_groups") or {}).values())
    is_plain = (
        len(groups) == 1
        and isinstance(groups[0].get("weights"), dict)
        and not groups[0].get("output_activations")
        and not any(map(settings.get, ("kv_cache_scheme", "transform_config")))
        # llm-compressor notes a sparsity that it has measured even if it stores every weight.
        and (settings.get("sparsity_config") or {"format": "dense"}).get("format") == "dense"
    )
    return groups[0] if is_plain else None


@dataclass(frozen=True)
class _Unpacked:
    """weight[output, input] = (code - zeros[output, group]) x scales[output, group]"""

    codes: Tensor  # uint8 [outputs, inputs]
    zeros: Tensor
    scales: Tensor
    group_size: int | None  # without a positive one, a row is one group
    groups: Tensor | None = None  # each input's, if they are not in order


def read_weight(settings: Mapping[str, Any], saved: dict[str, Tensor], shape: Sequence[int]) -> Int4 | Tensor:
    """An [outputs, inputs] matrix from its saved tensors. It is float32 if no kernel takes its groups."""
    (outputs, inputs), method = shape, settings["quant_method"]
    parts = {"gptq": _read_gptq, "awq": _read_awq}.get(method, _read_w4a16)(saved, settings)
    size = parts.group_size if parts.group_size and parts.group_size > 0 else inputs
    shapes = (parts.codes.shape, parts.scales.shape, parts.zeros.shape)
    if shapes != ((outputs, inputs), *2 * [(outputs, -(-inputs // size))]):
        raise ValueError(f"its codes and scales do not fit its shape and a group size of {size}")
    groups = torch.arange(inputs, device=parts.codes.device) // size
    if parts.groups is not None and parts.groups.min() >= 0:  # compressed-tensors saves -1 for none
        groups = parts.groups.long()
    return _packed(parts, groups) or (parts.codes.float() - parts.zeros[:, groups]) * parts.scales[:, groups]


def _read_gptq(saved: dict[str, Tensor], settings: Mapping[str, Any]) -> _Unpacked:
    # The first version stores each zero less one, and a zero of 0 borrows from its neighbour in the word.
    zeros = unpack_nibbles(saved["qzeros"] + 0x11111111 * (_format(settings) == "gptq")).T
    codes = unpack_nibbles(saved["qweight"].T)
    size = settings.get("group_size", 128)
    is_reordered = settings.get("desc_act") and not settings.get("static_groups") and size > 0
    groups = saved["g_idx"] if is_reordered else saved.get("g_idx")
    return _Unpacked(codes, zeros, saved["scales"].T, size, groups)


def _read_awq(saved: dict[str, Tensor], settings: Mapping[str, Any]) -> _Unpacked:
    codes, zeros = (
        unpack_nibbles(saved[name]).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return _Unpacked(codes, zeros, saved["scales"].T, settings.get("group_size", 128))


def _read_w4a16(saved: dict[str, Tensor], settings: Mapping[str, Any]) -> _Unpacked:
    (scheme,) = (group["weights"] for group in settings["config_groups"].values())
    (outputs, inputs), scales = saved["weight_shape"].tolist(), saved["weight_scale"]
    zeros = torch.full_like(scales, 8, dtype=torch.uint8)
    if not scheme.get("symmetric", True):
        zeros = unpack_nibbles(saved["weight_zero_point"].T).T[:outputs]
    codes = unpack_nibbles(saved["weight_packed"])[:, :inputs]
    is_reordered = scheme.get("actorder") in (True, "group", "dynamic")
    groups = saved["weight_g_idx"] if is_reordered else saved.get("weight_g_idx")
    return _Unpacked(codes, zeros, scales, scheme.get("group_size"), groups)


def _packed(parts: _Unpacked, groups: Tensor) -> Int4 | None:
    """None if its groups cannot be cut into blocks that the kernels take."""
    sizes = groups.bincount().tolist()
    common = math.gcd(*sizes)
    block = common if len(sizes) == 1 else common & -common  # the largest power of two in it
    if block % SMALLEST_BLOCK:
        return None
    columns, order = groups.sort(stable=True)
    in_order = torch.equal(columns, groups)
    return Int4(
        codes=pack_nibbles(parts.codes if in_order else parts.codes[:, order]),
        scales=parts.scales[:, columns[::block]],
        zeros=parts.zeros[:, columns[::block]],
        order=None if in_order else order,
    )
