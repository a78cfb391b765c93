"""A ModelSpec and its tensors, turned into the structs that the C++ decoder runs."""

from ctypes import CDLL

import torch
from torch.nn.functional import pad

from tokenwire_server.models.spec import (
    Attention,
    ClampedSwiglu,
    Convolution,
    Embedding,
    Experts,
    GatedDelta,
    KeysAndValues,
    LayerInput,
    LayerInputs,
    Linear,
    Mamba2,
    Mlp,
    ModelSpec,
    Norm,
    Rope,
    ShortConvolution,
    Sublayer,
    Vector,
)
from tokenwire_server.models.weights import Weights
from tokenwire_server.runners.cpu import abi
from tokenwire_server.runners.cpu.packing import Packer
from tokenwire_server.runners.cpu.rope_table import RopeTable
from tokenwire_server.runners.cpu.weights import PackedWeights


class PackedModel:
    """Owns all the memory that `struct` points to."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, packed: PackedWeights, context: int, library: CDLL
    ) -> None:
        self.weights = packed
        self.ropes = {rope: RopeTable(rope, context) for rope in spec.all(Rope)}
        self._library = library
        self._packer = Packer(library)
        self._norms = {norm: self._pack_norm(norm, weights) for norm in spec.all(Norm)}
        self._page_offsets: dict[KeysAndValues, int] = {}
        self._block_elements = [0 for _ in abi.POOLS]
        self._state_floats = 0
        # Keys that several layers share slide only if all of those do.
        self._kept_whole = {attention.kv for attention in spec.all(Attention) if not attention.window}
        self._vectors = {vector: weights.floats(vector.path).float() for vector in spec.all(Vector)}
        self._convolutions = {part: self._pack_convolution(part, weights) for part in spec.all(Convolution)}

        sublayers: list[abi.Sublayer] = []
        for count, layer in enumerate(spec.layers, 1):
            sublayers += map(self._sublayer, layer.sublayers)
            sublayers[-1].finished_layers = count
            if layer.scale:
                sublayers[-1].stream_scale = self._vectors[layer.scale].item()
        self.struct = abi.Model(
            embedding=self._embedding(spec.embedding),
            layer_inputs=self._layer_inputs(spec.layer_inputs),
            final_norm=self._norm(spec.final_norm),
            linears=packed.matrices,
            sublayers=(abi.Sublayer * len(sublayers))(*sublayers),
            sublayer_count=len(sublayers),
            head=self._number(spec.head),
            block_elements=tuple(self._block_elements),
            state_floats=self._state_floats,
            cache_format=abi.FORMATS[weights.dtype],
            logit_scale=spec.logit_scale,
            logit_softcap=spec.logit_softcap or 0,
        )

    def _pack_norm(self, norm: Norm, weights: Weights) -> abi.Norm:
        weight = weights.floats(norm.path).float() if norm.path else torch.ones(norm.size)
        stride = norm.size if norm.groups > 1 else 0
        return abi.Norm(
            self._packer.floats((weight + norm.offset) * norm.scale), norm.size, stride, norm.epsilon
        )

    def _pack_convolution(self, convolution: Convolution, weights: Weights) -> abi.Convolution:
        bias, padding = weights.bias(convolution.path), -convolution.channels % abi.CHANNEL_STEP
        struct = abi.Convolution(
            weights=self._packer.floats(pad(weights.floats(convolution.path)[:, 0].T, (0, padding))),
            bias=self._packer.floats(
                torch.zeros(1) if bias is None else bias, convolution.channels + padding
            ),
            channels=convolution.channels,
            taps=convolution.taps,
            state_offset=self._state_floats,
        )
        self._state_floats += self._library.tokenwire_convolution_floats(struct)
        return struct

    def _norm(self, norm: Norm | None) -> abi.Norm:
        return self._norms[norm] if norm else abi.Norm()

    def _floats(self, vector: Vector | None) -> int | None:
        return self._packer.floats(self._vectors[vector]) if vector else None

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

    def _sublayer(self, sublayer: Sublayer) -> abi.Sublayer:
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
                struct.operation, struct.mlp = abi.MLP, self._mlp(mlp)
            case Experts() as experts:
                struct.operation, struct.experts = abi.EXPERTS, self._experts(experts)
            case ShortConvolution() as mixer:
                struct.operation = abi.SHORT_CONVOLUTION
                linears = (mixer.input, mixer.input_gate, mixer.output_gate, mixer.output)
                convolution = self._convolutions[mixer.convolution]
                struct.short_convolution = abi.ShortConvolutionSpec(convolution, *map(self._number, linears))
            case GatedDelta() | Mamba2() as recurrence:
                struct.operation, struct.recurrence = abi.RECURRENCE, self._recurrence(recurrence)
        return struct

    def _attention(self, attention: Attention) -> abi.AttentionSpec:
        kv = attention.kv
        pool = abi.FULL_POOL if kv in self._kept_whole else abi.WINDOW_POOL
        if stores := kv not in self._page_offsets:
            self._page_offsets[kv] = self._block_elements[pool]
            self._block_elements[pool] += kv.heads * self._library.tokenwire_page_elements(
                attention.head_size
            )
        return abi.AttentionSpec(
            query_norm=self._norm(attention.query_norm),
            key_norm=self._norm(kv.key_norm),
            value_norm=self._norm(kv.value_norm),
            rope=self.ropes[attention.rope].struct if attention.rope else abi.Rope(),
            sinks=self._floats(attention.sinks),
            query=self._number(attention.query),
            key=self._number(kv.key if stores else None),
            value=self._number(kv.value if stores else None),
            gate=self._number(attention.gate),
            output=self._number(attention.output),
            gate_per_head=bool(attention.gate and attention.gate.outputs == attention.heads),
            heads=attention.heads,
            kv_heads=kv.heads,
            head_size=attention.head_size,
            window=min(attention.window or 0, 2**31 - 1),
            pool=pool,
            page_offset=self._page_offsets[kv],
            scale=attention.scale,
            softcap=attention.softcap or 0,
            query_growth=attention.query_growth,
            query_growth_period=attention.query_growth_period,
        )

    def _recurrence(self, mixer: GatedDelta | Mamba2) -> abi.RecurrenceSpec:
        struct = abi.RecurrenceSpec(
            convolution=self._convolutions[mixer.convolution],
            norm=self._norm(mixer.norm),
            log_decay=self._packer.floats(-self._vectors[mixer.log_rate].exp()),
            step_bias=self._floats(mixer.step_bias),
            mixed=self._number(mixer.mixed),
            gate=self._number(mixer.gate),
            step=self._number(mixer.step),
            output=self._number(mixer.output),
            heads=mixer.heads,
            key_heads=mixer.key_heads,
            key_size=mixer.key_size,
            value_size=mixer.value_size,
            state_offset=self._state_floats,
        )
        keys, values = mixer.key_heads * mixer.key_size, mixer.heads * mixer.value_size
        if isinstance(mixer, GatedDelta):
            struct.rate = self._number(mixer.beta)
            struct.query_column, struct.key_column, struct.value_column = 0, keys, 2 * keys
        else:
            struct.rate, struct.skip = abi.NO_LINEAR, self._floats(mixer.skip)
            struct.value_column, struct.key_column, struct.query_column = 0, values, values + keys
        self._state_floats += self._library.tokenwire_recurrence_floats(struct)
        return struct

    def _mlp(self, mlp: Mlp) -> abi.MlpSpec:
        struct = abi.MlpSpec(
            gate=self._number(mlp.gate),
            up=self._number(mlp.up if isinstance(mlp.up, Linear) else None),
            down=self._number(mlp.down),
            layer_input_column=mlp.up.index * mlp.gate.outputs if isinstance(mlp.up, LayerInput) else -1,
        )
        if isinstance(mlp.activation, ClampedSwiglu):
            struct.alpha, struct.limit = mlp.activation.alpha, mlp.activation.limit
        else:
            struct.activation = mlp.activation.value
        return struct

    def _experts(self, experts: Experts) -> abi.ExpertsSpec:
        router = experts.router
        return abi.ExpertsSpec(
            router=abi.RouterSpec(
                norm=self._norm(router.norm),
                bias=self._floats(router.bias),
                expert_scales=self._floats(router.expert_scales),
                logits=self._number(router.logits),
                experts=router.logits.outputs,
                top_k=router.top_k,
                groups=router.groups,
                top_groups=router.top_groups,
                sigmoid=router.sigmoid,
                normalize=router.normalize,
                scale=router.scale,
            ),
            input_norm=self._norm(experts.input_norm),
            routed_norm=self._norm(experts.routed_norm),
            shared_norm=self._norm(experts.shared_norm),
            routed=self._mlp(experts.routed),
            shared=self._mlp(experts.shared) if experts.shared else abi.MlpSpec(gate=abi.NO_LINEAR),
            shared_gate=self._number(experts.shared_gate),
        )
