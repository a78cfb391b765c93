"""The structs of csrc/model.h and the functions of csrc/library.cpp, for ctypes."""

from ctypes import CDLL, POINTER, Structure, c_bool, c_float, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

FORMATS = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.int8: 3,
    torch.uint8: 4,
}  # uint8: two nibbles
PROJECTIONS = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
)
DEPTH_STEP = 64  # kDepthStep in csrc/arithmetic.h
ACTIVATIONS = {"silu": 0, "swish": 0, "gelu_pytorch_tanh": 1, "gelu_new": 1}


def _all(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = _all(c_void_p, "weights bias scales tables") + _all(
        c_int32, "outputs depth block_shift format integer_products"
    )


class LowRank(Structure):
    _fields_ = _all(Matrix, "down up") + _all(c_void_p, "gain shift")


class Layer(Structure):
    _fields_ = (
        _all(Matrix * len(PROJECTIONS), "projections")
        + _all(c_void_p, "attention_norm mlp_norm query_norm key_norm attention_output_norm mlp_output_norm")
        + _all(c_int32, "window")
    )


class Model(Structure):
    _fields_ = (
        _all(Matrix, "embedding head")
        + _all(POINTER(Layer), "layers")
        + _all(c_void_p, "final_norm rope")
        + _all(c_int32, "layer_count hidden_size heads kv_heads head_size activation cache_format")
        + _all(c_float, "norm_epsilon embedding_scale attention_scale attention_softcap logit_softcap")
    )


class Step(Structure):
    _fields_ = _all(
        c_void_p, "token_ids positions row_starts block_tables logit_rows adapters cache logits"
    ) + _all(c_int32, "span_count table_width logit_count max_rank")


def bind(path: Path) -> CDLL:
    """Load a built library. ctypes releases the GIL for each call."""
    library = CDLL(str(path))
    signatures: dict[str, tuple[Any, list[Any]]] = {
        "tokenwire_lanes": (c_int32, []),
        "tokenwire_block_elements": (c_size_t, [POINTER(Model)]),
        "tokenwire_packed_bytes": (c_size_t, [POINTER(Matrix)]),
        "tokenwire_pack": (None, [POINTER(Matrix), c_void_p, c_int32]),
        "tokenwire_table_bytes": (c_size_t, []),
        "tokenwire_fill_tables": (None, [c_void_p, c_void_p]),
        "tokenwire_unpack": (None, [POINTER(Matrix), c_void_p]),
        "tokenwire_open": (c_void_p, [POINTER(Model), c_int32]),
        "tokenwire_close": (None, [c_void_p]),
        "tokenwire_run": (c_bool, [c_void_p, POINTER(Step)]),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
