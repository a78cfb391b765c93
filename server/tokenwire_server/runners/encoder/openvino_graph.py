"""Writes an Encoder as an OpenVINO graph, in floats or in int8, and compiles it."""

import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_server.models.encoder import Dense, Encoder, LayerNorm, PackedInputs

Node = Any
_MASKED = np.float32(-1e30)
_LEAST_PEAK = np.float32(0.01)


@cache
def _openvino() -> Any:
    """OpenVINO without its model converter, which sends telemetry as it is imported."""
    for name in ("openvino.tools.ovc", "openvino_telemetry"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    import openvino

    return openvino


def computing_dtype(dtype: torch.dtype) -> torch.dtype:
    """bfloat16 where the model has it and the CPU has instructions for it, and otherwise float32."""
    has_it = dtype == torch.bfloat16 and "BF16" in _openvino().Core().get_property(
        "CPU", "OPTIMIZATION_CAPABILITIES"
    )
    return dtype if has_it else torch.float32


def _floats(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.float().numpy()


class Graph:
    """Builds the graph. Constants are copies, so none stays mapped from the checkpoint's file."""

    def __init__(self, encoder: Encoder, peaks: Mapping[Dense, Tensor] | None) -> None:
        self._encoder, self._peaks = encoder, peaks
        self._ops = ops = _openvino().opset13
        self._ids = ops.parameter([3, -1], np.int32)
        self._grid = ops.parameter([-1, -1], np.int32)  # the rows as [inputs, longest]
        self._mask = ops.parameter([-1, 1, 1, -1], np.float32)
        self._cells = ops.parameter([-1], np.int32)  # each row's place in the grid
        self._starts = ops.parameter([-1], np.int32)

    def model(self) -> Any:
        encoder, ops = self._encoder, self._ops
        x, *others = (
            ops.gather(ops.constant(_floats(table)), ops.gather(self._ids, index, 0), 0)
            for index, table in enumerate(encoder.tables)
        )
        for other in reversed(others):
            x = ops.add(x, other)
        x, bias = self._norm(x, encoder.embedding_norm), self._attention_bias()
        for layer in encoder.layers:
            mixed = self._attention(self._linear(x, layer.qkv), bias, layer.output.weight.shape[1])
            if encoder.first_token_only and layer is encoder.layers[-1]:  # no other row reaches the scores
                x, mixed = (ops.gather(rows, self._starts, 0) for rows in (x, mixed))
            x = self._norm(ops.add(self._linear(mixed, layer.output), x), layer.attention_norm)
            x = self._norm(ops.add(self._linear(self._linear(x, layer.up), layer.down), x), layer.mlp_norm)
        for dense in encoder.classifier:
            x = self._linear(x, dense)
        return _openvino().Model([x], [self._ids, self._grid, self._mask, self._cells, self._starts])

    def _attention_bias(self) -> Node:
        ops, table = self._ops, self._encoder.relative_bias
        if table is None:
            return self._mask
        columns = ops.range(0, ops.gather(ops.shape_of(self._grid), 1, 0), 1, "i64")
        distances = ops.subtract(columns, ops.unsqueeze(columns, 1))
        return ops.add(self._mask, ops.gather(_floats(table), ops.add(distances, table.shape[1] // 2), 1))

    def _attention(self, qkv: Node, bias: Node, width: int) -> Node:
        """Only here do the inputs stand side by side, each as long as the longest."""
        ops, heads = self._ops, self._encoder.heads
        queries, keys, values = (
            ops.transpose(ops.reshape(part, [0, 0, heads, width // heads], True), [0, 2, 1, 3])
            for part in ops.split(ops.gather(qkv, self._grid, 0), 2, 3).outputs()
        )
        scores = ops.multiply(ops.matmul(queries, keys, False, True), np.float32((width // heads) ** -0.5))
        weights = ops.softmax(ops.add(scores, bias), 3)
        mixed = ops.transpose(ops.matmul(weights, values, False, False), [0, 2, 1, 3])
        return ops.gather(ops.reshape(mixed, [-1, width], False), self._cells, 0)

    def _norm(self, x: Node, norm: LayerNorm) -> Node:
        ops = self._ops
        normalized = ops.mvn(x, [1], True, norm.epsilon, "inside_sqrt")
        return ops.add(ops.multiply(normalized, _floats(norm.weight)[None]), _floats(norm.bias)[None])

    def _linear(self, x: Node, dense: Dense) -> Node:
        ops, weight = self._ops, _floats(dense.weight)
        if self._peaks is None or dense in self._encoder.classifier:
            product = ops.matmul(x, weight, False, True)
        else:
            if any(dense in (layer.qkv, layer.up) for layer in self._encoder.layers):
                # A norm's output has a few large columns, which would leave the others few bits.
                # SmoothQuant moves a part of each column's size into the weights, and halves the error.
                sizes = np.maximum([_floats(self._peaks[dense]), np.abs(weight).max(axis=0)], _LEAST_PEAK)
                shares = np.sqrt(sizes[:1] / sizes[1:])
                x, weight = ops.multiply(x, 1 / shares), weight * shares
            product = _int8_product(x, weight, _largest_code())
        y = ops.add(product, _floats(dense.bias)[None])
        if dense.activation.startswith("gelu"):
            return ops.gelu(y, "erf" if dense.activation == "gelu" else "tanh")
        return y if dense.activation == "none" else getattr(ops, dense.activation)(y)


def _int8_product(x: Node, weight: NDArray[np.float32], largest_code: int) -> Node:
    """Each output's weights and each token have their own scale, so no input affects another."""
    ops, tiny = _openvino().opset13, np.float32(1e-20)
    scales = np.maximum(np.abs(weight).max(axis=1, keepdims=True), tiny) / np.float32(largest_code)
    codes = ops.convert(np.rint(weight / scales).astype(np.int8), np.float32)
    largest = ops.maximum(ops.reduce_max(ops.abs(x), [1], True), tiny)
    low, high = np.float32(-128 / 127), np.float32(1)
    # OpenVINO makes one integer product of a FakeQuantize, scaled codes and a MatMul.
    rounded = ops.fake_quantize(ops.divide(x, largest), low, high, low, high, 256)
    return ops.multiply(ops.matmul(rounded, ops.multiply(codes, scales), False, True), largest)


@cache
def _largest_code() -> int:
    """63 on a CPU without VNNI, where the sum of two products saturates at 16 bits. Otherwise 127."""
    ones = np.ones((64, 64), np.float32)
    x = _openvino().opset13.parameter([-1, len(ones)], np.float32)
    request = compiled(_openvino().Model([_int8_product(x, ones, 127)], [x]), torch.float32, 1)
    return 127 if np.allclose(request.infer([ones])[0], len(ones), rtol=0.01) else 63


def compiled(model: Any, dtype: torch.dtype, threads: int) -> Any:
    """An infer request on one stream. Two are a little faster, but suspected of rare wrong results."""
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if dtype == torch.bfloat16 else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": False,  # the front end shares the cores
        "CPU_RUNTIME_CACHE_CAPACITY": 512,  # bounds the kernels, which are made for each shape
    }
    return _openvino().Core().compile_model(model, "CPU", settings).create_infer_request()


def graph_inputs(inputs: PackedInputs) -> list[NDArray[Any]]:
    """The values of a Graph's parameters."""
    columns, lengths = np.arange(inputs.lengths.max(), dtype=np.int32), inputs.lengths[:, None]
    # A spare cell repeats its input's last row, so that another input's NaN cannot reach it.
    grid, is_real = inputs.starts[:, None] + np.minimum(columns, lengths - 1), columns < lengths
    mask = np.where(is_real, np.float32(0), _MASKED)[:, None, None]
    return [inputs.ids, grid, mask, np.flatnonzero(is_real).astype(np.int32), inputs.starts]
