"""The families that mix attention with convolutions or recurrences."""

from dataclasses import replace

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.families.llama import Llama
from tokenwire_server.models.families.llama_like import Granite, Qwen2, Qwen3
from tokenwire_server.models.spec import (
    Activation,
    Attention,
    Convolution,
    Embedding,
    GatedDelta,
    Layer,
    Linear,
    Mamba2,
    Mixer,
    Mlp,
    Norm,
    Rope,
    ShortConvolution,
    Sublayer,
)


class Qwen3_5(Qwen3):
    """Gated delta layers, and attention whose query projection also makes a gate for each head."""

    layer_types = ("full_attention", "linear_attention")
    norm_offset = 1

    def mixer(self, index: int) -> Mixer:
        if self.config.layer_types[index] == "full_attention":
            return self.attention(index)
        config = self.config
        _check_silu(config.hidden_act)
        heads, value_size = config.linear_num_value_heads, config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + heads * value_size
        return GatedDelta(
            heads=heads,
            key_heads=config.linear_num_key_heads,
            key_size=config.linear_key_head_dim,
            value_size=value_size,
            mixed=self.linear(index, "linear_attn.in_proj_qkv", self.hidden, channels),
            convolution=Convolution(
                self.path(index, "linear_attn.conv1d"), channels, config.linear_conv_kernel_dim
            ),
            step=self.linear(index, "linear_attn.in_proj_a", self.hidden, heads),
            step_bias=self.vector(index, "linear_attn.dt_bias", heads),
            log_rate=self.vector(index, "linear_attn.A_log", heads),
            gate=self.linear(index, "linear_attn.in_proj_z", self.hidden, heads * value_size),
            norm=replace(self.norm(index, "linear_attn.norm", value_size), offset=0),
            output=self.linear(index, "linear_attn.out_proj", heads * value_size, self.hidden),
            beta=self.linear(index, "linear_attn.in_proj_b", self.hidden, heads),
        )

    def attention(self, index: int) -> Attention:
        plain = super().attention(index)
        size = plain.head_size
        query, gate = (plain.query.interleaved(2 * size, (first, size)) for first in (0, size))
        return replace(plain, query=query, gate=gate)

    def rope(self, index: int) -> Rope:
        return self.partial_rope(index)


class Qwen3Next(Qwen3_5):
    """Two fused projections, in which each key head's outputs lie together."""

    def mixer(self, index: int) -> Mixer:
        plain = super().mixer(index)
        if not isinstance(plain, GatedDelta):
            return plain
        heads = plain.heads // plain.key_heads
        key, values = plain.key_size, heads * plain.value_size

        def part(of: Linear, name: str, period: int, *runs: tuple[int, int]) -> Linear:
            return replace(of, path=self.path(index, f"linear_attn.in_proj_{name}")).interleaved(
                period, *runs
            )

        return replace(
            plain,
            mixed=part(plain.mixed, "qkvz", 2 * (key + values), (0, key), (key, key), (2 * key, values)),
            gate=part(plain.gate, "qkvz", 2 * (key + values), (2 * key + values, values)),
            beta=part(plain.beta, "ba", 2 * heads, (0, heads)),
            step=part(plain.step, "ba", 2 * heads, (heads, heads)),
        )


class Lfm3(Qwen3):
    """Gated short convolutions. Norms after the branches and a gate for each attention head are optional."""

    epsilon_key = "norm_eps"
    final_norm_name = "embedding_norm"
    layer_types = (*Qwen2.layer_types, "conv")
    rope_by_layer_type = True

    def layer(self, index: int) -> Layer:
        def sublayer(operation: Mixer | Mlp, name: str) -> Sublayer:
            sandwiched = getattr(self.config, "use_sandwich_norm", False)
            after = self.norm(index, f"post_{name}_norm") if sandwiched else None
            return Sublayer(operation, self.norm(index, f"{name}_norm"), after)

        return Layer((sublayer(self.mixer(index), "operator"), sublayer(self.mlp(index), "ffn")))

    def mixer(self, index: int) -> Mixer:
        if self.config.layer_types[index] != "conv":
            return self.attention(index)
        size = self.hidden
        input_gate, output_gate, inputs = (
            self.linear(index, "conv.in_proj", size, size, n * size) for n in range(3)
        )
        convolution = Convolution(self.path(index, "conv.conv"), size, self.config.conv_L_cache)
        output = self.linear(index, "conv.out_proj", size, size)
        return ShortConvolution(inputs, input_gate, output_gate, convolution, output)

    def attention(self, index: int) -> Attention:
        plain = super().attention(index)
        if not getattr(self.config, "use_attention_gate", False):
            return plain
        return replace(plain, gate=self.linear(index, "self_attn.g_proj", self.hidden, plain.heads))

    def mlp(self, index: int) -> Mlp:
        width = self.mlp_width(index)
        gate, up = (self.linear(index, f"feed_forward.{name}", self.hidden, width) for name in ("w1", "w3"))
        return Mlp(gate, up, self.linear(index, "feed_forward.w2", width, self.hidden), Activation.SILU)


class Lfm2(Lfm3):
    """The same without windows or options, under other names, and with an MLP width that is worked out."""

    layer_types = ("full_attention", "conv")
    rope_by_layer_type = False

    def attention(self, index: int) -> Attention:
        plain = super().attention(index)
        return replace(plain, output=replace(plain.output, path=self.path(index, "self_attn.out_proj")))

    def head_norm(self, index: int, name: str, heads: int) -> Norm:
        return super().head_norm(index, name.replace("norm", "layernorm"), heads)

    def mlp_width(self, index: int) -> int:
        config, width = self.config, super().mlp_width(index)
        if config.block_auto_adjust_ff_dim:
            width = int(2 * width / 3)
            if config.block_ffn_dim_multiplier is not None:
                step = config.block_multiple_of
                width = -(-int(config.block_ffn_dim_multiplier * width) // step) * step
        return width


class Granite4(Granite):
    """Mamba 2 and attention, or attention alone. Its MLP is the shared expert of the larger models."""

    layer_types = ("full_attention", "linear_attention")

    def mixer(self, index: int) -> Mixer:
        config = self.config
        if config.layer_types[index] == "full_attention":
            return self.attention(index)
        _check_silu(config.hidden_act)
        sizes = config.mamba_n_heads, config.mamba_d_head, config.mamba_n_groups, config.mamba_d_state
        return _mamba2(self, index, "mamba", *sizes, taps=config.mamba_d_conv)

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.config.position_embedding_type == "rope" else None

    def mlp(self, index: int) -> Mlp:
        return self.fused_mlp(index, "shared_mlp.input_linear", "shared_mlp.output_linear")

    def mlp_width(self, index: int) -> int:
        return int(self.config.shared_intermediate_size)


class NemotronH(Llama):
    """Each layer is one of Mamba 2, attention without rope, and an MLP without a gate."""

    activation_key = "mlp_hidden_act"
    attention_name = "mixer"
    epsilon_key = "layer_norm_epsilon"
    final_norm_name = "norm_f"
    layer_types: tuple[str, ...] = ("full_attention", "linear_attention", "mlp")

    def embedding(self) -> Embedding:
        return Embedding(self.path(None, "embeddings"), self.hidden)

    def layer(self, index: int) -> Layer:
        mixes = self.config.layer_types[index].endswith("attention")
        operation = self.mixer(index) if mixes else self.feed_forward(index)
        return Layer((Sublayer(operation, self.norm(index, "norm")),))

    def mixer(self, index: int) -> Mixer:
        config = self.config
        if config.layer_types[index] == "full_attention":
            return self.attention(index)
        _check_silu(config.mamba_hidden_act)
        sizes = config.mamba_num_heads, config.mamba_head_dim, config.n_groups, config.ssm_state_size
        return _mamba2(self, index, "mixer", *sizes, taps=config.conv_kernel)

    def rope(self, index: int) -> None:
        return None

    def mlp(self, index: int) -> Mlp:
        return self.ungated_mlp(index, "mixer", self.mlp_width(index))

    def ungated_mlp(self, index: int, name: str, width: int) -> Mlp:
        up = self.linear(index, f"{name}.up_proj", self.hidden, width)
        return Mlp(up, None, self.linear(index, f"{name}.down_proj", width, self.hidden), self.activation())


def _mamba2(
    family: Llama, index: int, name: str, heads: int, head_size: int, groups: int, state_size: int, taps: int
) -> Mamba2:
    width = heads * head_size
    channels = width + 2 * groups * state_size

    def part(outputs: int, first: int) -> Linear:
        return family.linear(index, f"{name}.in_proj", family.hidden, outputs, first)

    return Mamba2(
        heads=heads,
        key_heads=groups,
        key_size=state_size,
        value_size=head_size,
        mixed=part(channels, width),
        convolution=Convolution(family.path(index, f"{name}.conv1d"), channels, taps),
        step=part(heads, width + channels),
        step_bias=family.vector(index, f"{name}.dt_bias", heads),
        log_rate=family.vector(index, f"{name}.A_log", heads),
        gate=part(width, 0),
        norm=replace(family.norm(index, f"{name}.norm", width // groups), groups=groups),
        output=family.linear(index, f"{name}.out_proj", width, family.hidden),
        skip=family.vector(index, f"{name}.D", heads),
    )


def _check_silu(activation: str) -> None:
    if activation not in ("silu", "swish"):
        raise UnsupportedError(f"it has no {activation} activation after a convolution")
