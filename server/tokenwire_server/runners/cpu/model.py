"""A ModelSpec and its tensors, turned into the structs that the C++ decoder runs."""

from ctypes import CDLL
from typing import Any

import torch

from tokenwire_server.models.spec import (
    Attention,
    Embedding,
    KeysAndValues,
    LayerInputs,
    Linear,
    Mlp,
    ModelSpec,
    Norm,
    Rope,
    Sublayer,
)
from tokenwire_server.runners.cpu import abi
from tokenwire_server.runners.cpu.packing import Packer
from tokenwire_server.runners.cpu.rope_table import RopeTable
from tokenwire_server.runners.cpu.weights import PackedWeights


class PackedModel:
    """Owns all the memory that `struct` points to, and keeps no reference to the stock model."""

    def __init__(
        self, spec: ModelSpec, model: Any, weights: PackedWeights, context: int, library: CDLL
    ) -> None:
        self.weights = weights
        self.ropes = {rope: RopeTable(rope, context) for rope in spec.all(Rope)}
        self._library = library
        self._packer = Packer(library)
        self._norms = {norm: self._pack_norm(norm, model) for norm in spec.all(Norm)}
        self._page_offsets: dict[KeysAndValues, int] = {}
        self._block_elements = 0

        sublayers: list[abi.Sublayer] = []
        for index, layer in enumerate(spec.layers):
            sublayers += [self._sublayer(sublayer, index) for sublayer in layer.sublayers]
            if layer.scale_path:
                sublayers[-1].stream_scale = model.get_buffer(layer.scale_path).item()
        self.struct = abi.Model(
            embedding=self._embedding(spec.embedding),
            layer_inputs=self._layer_inputs(spec.layer_inputs),
            final_norm=self._norm(spec.final_norm),
            linears=weights.matrices,
            sublayers=(abi.Sublayer * len(sublayers))(*sublayers),
            sublayer_count=len(sublayers),
            head=self._number(spec.head),
            block_elements=self._block_elements,
            cache_format=abi.FORMATS[model.dtype],
            logit_scale=spec.logit_scale,
            logit_softcap=spec.logit_softcap or 0,
        )

    def _pack_norm(self, norm: Norm, model: Any) -> abi.Norm:
        weight = model.get_submodule(norm.path).weight.float() if norm.path else torch.ones(norm.size)
        return abi.Norm(self._packer.floats(weight + norm.offset), norm.size, norm.epsilon)

    def _norm(self, norm: Norm | None) -> abi.Norm:
        return self._norms[norm] if norm else abi.Norm()

    def _number(self, linear: Linear | None) -> int:
        return self.weights.numbers[linear] if linear else abi.NO_LINEAR

    def _embedding(self, embedding: Embedding) -> abi.Embedding:
        return abi.Embedding(self.weights.tables[embedding.path], self._norm(embedding.norm), embedding.scale)

    def _layer_inputs(self, inputs: LayerInputs | None) -> abi.LayerInputs:
        if not inputs:
            return abi.LayerInputs(projection=abi.NO_LINEAR)
        return abi.LayerInputs(
            embedding=self._embedding(inputs.embedding),
            norm=self._norm(inputs.norm),
            projection=self._number(inputs.projection),
            projection_scale=inputs.projection_scale,
            scale=inputs.scale,
        )

    def _sublayer(self, sublayer: Sublayer, layer_index: int) -> abi.Sublayer:
        struct = abi.Sublayer(
            input_norm=self._norm(sublayer.input_norm),
            output_norm=self._norm(sublayer.output_norm),
            branch_scale=sublayer.scale,
            stream_scale=1,
        )
        match sublayer.operation:
            case Attention() as attention:
                struct.operation, struct.attention = abi.ATTENTION, self._attention(attention)
            case Mlp() as mlp:
                struct.operation, struct.mlp = abi.MLP, self._mlp(mlp, layer_index)
        return struct

    def _attention(self, attention: Attention) -> abi.AttentionSpec:
        kv = attention.kv
        if stores := kv not in self._page_offsets:
            self._page_offsets[kv] = self._block_elements
            self._block_elements += kv.heads * self._library.tokenwire_page_elements(attention.head_size)
        return abi.AttentionSpec(
            query_norm=self._norm(attention.query_norm),
            key_norm=self._norm(kv.key_norm),
            value_norm=self._norm(kv.value_norm),
            rope=self.ropes[attention.rope].struct if attention.rope else abi.Rope(),
            query=self._number(attention.query),
            key=self._number(kv.key if stores else None),
            value=self._number(kv.value if stores else None),
            gate=self._number(attention.gate),
            output=self._number(attention.output),
            heads=attention.heads,
            kv_heads=kv.heads,
            head_size=attention.head_size,
            window=min(attention.window or 0, 2**31 - 1),
            page_offset=self._page_offsets[kv],
            scale=attention.scale,
            softcap=attention.softcap or 0,
            query_growth=attention.query_growth,
            query_growth_period=attention.query_growth_period,
        )

    def _mlp(self, mlp: Mlp, layer_index: int) -> abi.MlpSpec:
        return abi.MlpSpec(
            gate=self._number(mlp.gate),
            up=self._number(mlp.up),
            down=self._number(mlp.down),
            layer_input_offset=0 if mlp.up else layer_index * mlp.gate.outputs,
            activation=mlp.activation.value,
        )
