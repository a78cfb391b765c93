"""The structs of csrc/model.h and the functions of csrc/library.cpp, for ctypes."""

from ctypes import CDLL, POINTER, Structure, c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p, sizeof
from pathlib import Path
from typing import Any

import torch

from tokenwire_server.api.errors import UnsupportedError

FORMATS = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.int8: 3,
    torch.uint8: 4,  # two nibbles
    torch.float4_e2m1fn_x2: 5,
    torch.bits4x2: 6,  # int4
    torch.float8_e4m3fn: 7,
}
DEPTH_STEP = 64  # kDepthStep in csrc/simd/arithmetic.h
INT8_BLOCK = 32  # Int8Dot::kBlock
NO_LINEAR = -1
ATTENTION, MLP, SHORT_CONVOLUTION, RECURRENCE, EXPERTS = range(5)
POOLS = FULL_POOL, WINDOW_POOL = range(2)
CHANNEL_STEP = 64  # kChannelStep in csrc/convolution.h
MOST_TAPS = 16


def _all(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = _all(c_void_p, "weights bias scales tables order") + _all(
        c_int32, "outputs depth block_shift format integer_products bfloat16_products"
    )


class LowRank(Structure):
    _fields_ = _all(Matrix, "up") + _all(c_void_p, "down gain shift") + _all(c_int32, "depth")


class Norm(Structure):
    _fields_ = _all(c_void_p, "weight") + _all(c_int32, "size weight_stride") + _all(c_float, "epsilon")


class Rope(Structure):
    _fields_ = _all(c_void_p, "table") + _all(c_int32, "pairs interleaved")


class AttentionSpec(Structure):
    _fields_ = (
        _all(Norm, "query_norm key_norm value_norm")
        + _all(Rope, "rope")
        + _all(c_void_p, "sinks")
        + _all(c_int32, "query key value gate output gate_per_head heads kv_heads head_size")
        + _all(c_int32, "window pool page_offset")
        + _all(c_float, "scale softcap query_growth")
        + _all(c_int32, "query_growth_period")
    )


class MlpSpec(Structure):
    _fields_ = _all(c_int32, "gate up down layer_input_column activation") + _all(c_float, "limit alpha")


class RouterSpec(Structure):
    _fields_ = (
        _all(Norm, "norm")
        + _all(c_void_p, "bias expert_scales")
        + _all(c_int32, "logits experts top_k groups top_groups sigmoid normalize")
        + _all(c_float, "scale")
    )


class ExpertsSpec(Structure):
    _fields_ = (
        _all(RouterSpec, "router")
        + _all(Norm, "input_norm routed_norm shared_norm")
        + _all(MlpSpec, "routed shared")
        + _all(c_int32, "shared_gate")
    )


class Convolution(Structure):
    _fields_ = _all(c_void_p, "weights bias") + _all(c_int32, "channels taps state_offset")


class ShortConvolutionSpec(Structure):
    _fields_ = _all(Convolution, "convolution") + _all(c_int32, "input input_gate output_gate output")


class RecurrenceSpec(Structure):
    _fields_ = (
        _all(Convolution, "convolution")
        + _all(Norm, "norm")
        + _all(c_void_p, "log_decay step_bias skip")
        + _all(c_int32, "mixed gate step rate output query_column key_column value_column")
        + _all(c_int32, "heads key_heads key_size value_size state_offset")
    )


class Sublayer(Structure):
    _fields_ = (
        _all(Norm, "input_norm output_norm")
        + _all(AttentionSpec, "attention")
        + _all(MlpSpec, "mlp")
        + _all(ShortConvolutionSpec, "short_convolution")
        + _all(RecurrenceSpec, "recurrence")
        + _all(ExpertsSpec, "experts")
        + _all(c_int32, "operation")
        + _all(c_float, "branch_scale stream_scale")
        + _all(c_int32, "finished_layers")
    )


class Embedding(Structure):
    _fields_ = _all(Matrix, "table") + _all(Norm, "norm") + _all(c_float, "scale")


class LayerInputs(Structure):
    _fields_ = (
        _all(Embedding, "embedding")
        + _all(Norm, "norm")
        + _all(c_int32, "projection")
        + _all(c_float, "projection_scale scale")
    )


class Model(Structure):
    _fields_ = (
        _all(Embedding, "embedding")
        + _all(LayerInputs, "layer_inputs")
        + _all(Norm, "final_norm")
        + _all(POINTER(Matrix), "linears")
        + _all(POINTER(Sublayer), "sublayers")
        + _all(c_int32, "sublayer_count head")
        + _all(c_int32 * len(POOLS), "block_elements")
        + _all(c_int32, "state_floats cache_format")
        + _all(c_float, "logit_scale logit_softcap")
    )


class ImageRows(Structure):
    _fields_ = _all(c_void_p, "rows features rope_axes pair_axes ahead") + _all(
        c_int32, "count depth pair_count"
    )


class Step(Structure):
    _fields_ = (
        _all(c_void_p, "token_ids positions rope_positions row_starts")
        + _all(c_void_p * len(POOLS), "block_tables")
        + _all(c_void_p, "state_slots logit_rows adapters")
        + _all(c_void_p * len(POOLS), "caches")
        + _all(c_void_p, "states logits hidden_states")
        + _all(c_int32, "span_count table_width logit_count hidden_count max_rank")
        + _all(ImageRows, "images")
    )


def check_ran(succeeded: bool) -> None:
    """For the result of a function that starts threads."""
    if not succeeded:
        raise UnsupportedError("it could not start its threads")


def bind(path: Path) -> CDLL:
    """Load a built library, if its structs are as large as ours. ctypes releases the GIL for each call."""
    try:
        library = CDLL(str(path))
    except OSError as error:  # as from a folder that is mounted noexec
        raise UnsupportedError(f"it cannot be loaded ({error}); set TOKENWIRE_KERNEL_CACHE") from error
    signatures: dict[str, tuple[Any, list[Any]]] = {
        "tokenwire_lanes": (c_int32, []),
        "tokenwire_struct_bytes": (c_size_t, [c_char_p]),
        "tokenwire_page_elements": (c_size_t, [c_int32]),
        "tokenwire_convolution_floats": (c_int32, [POINTER(Convolution)]),
        "tokenwire_recurrence_floats": (c_int32, [POINTER(RecurrenceSpec)]),
        "tokenwire_packed_bytes": (c_size_t, [POINTER(Matrix)]),
        "tokenwire_pack": (c_bool, [POINTER(Matrix), c_void_p, c_int32, c_int32]),
        "tokenwire_to_int8": (c_bool, [c_void_p, *[c_int32] * 4, c_void_p, c_void_p]),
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
    for struct in Structure.__subclasses__():
        if struct.__module__ == __name__:
            built = library.tokenwire_struct_bytes(struct.__name__.encode())
            if built != sizeof(struct):
                raise UnsupportedError(
                    f"{struct.__name__} has {built} bytes in C++ and {sizeof(struct)} in Python"
                )
    return library
