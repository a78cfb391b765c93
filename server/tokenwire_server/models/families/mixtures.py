"""The families that add experts to another."""

from dataclasses import replace

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.families import gemma, hybrids
from tokenwire_server.models.families.llama import Llama
from tokenwire_server.models.families.llama_like import Mistral, Qwen2, Qwen3, Qwen3VL
from tokenwire_server.models.spec import (
    Attention,
    ClampedSwiglu,
    Experts,
    FeedForward,
    Linear,
    Mlp,
    Norm,
    Rope,
    Router,
)


class Qwen3Moe(Mistral, Qwen3):
    """Experts in some or all layers, and one window, if any, for all."""

    def feed_forward(self, index: int) -> FeedForward:
        config, count = self.config, self.config.num_experts
        if index in config.mlp_only_layers or not count or (index + 1) % config.decoder_sparse_step:
            return self.mlp(index)
        logits = self.linear(index, "mlp.gate", self.hidden, count)
        router = Router(logits, config.num_experts_per_tok, self.normalizes_weights())
        return Experts(router, self.stacked_mlps(index, "mlp.experts", count, config.moe_intermediate_size))

    def normalizes_weights(self) -> bool:
        return bool(self.config.norm_topk_prob)


class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    """Its router always normalizes."""

    def normalizes_weights(self) -> bool:
        return True


class Qwen3_5Moe(hybrids.Qwen3_5):
    """A shared expert behind a gate of its own."""

    def feed_forward(self, index: int) -> Experts:
        config, count = self.config, self.config.num_experts
        router = Router(self.linear(index, "mlp.gate", self.hidden, count), config.num_experts_per_tok)
        routed = self.stacked_mlps(index, "mlp.experts", count, config.moe_intermediate_size)
        return _with_gated_shared_expert(self, index, Experts(router, routed))


class Qwen3Next(hybrids.Qwen3Next, Qwen3Moe):
    """Qwen3's choice of layers with experts, and Qwen3.5's shared expert."""

    def window(self, index: int) -> None:
        return None

    def feed_forward(self, index: int) -> FeedForward:
        plain = super().feed_forward(index)
        return _with_gated_shared_expert(self, index, plain) if isinstance(plain, Experts) else plain


class Gemma4(gemma.Gemma4):
    """Optional experts beside the MLP. They and their router each norm the residual stream for themselves."""

    def feed_forward(self, index: int) -> FeedForward:
        config = self.config
        if not getattr(config, "enable_moe_block", False):
            return self.mlp(index)
        router = Router(
            logits=self.linear(index, "router.proj", self.hidden, config.num_experts),
            top_k=config.top_k_experts,
            expert_scales=self.vector(index, "router.per_expert_scale", config.num_experts),
            norm=replace(self.norm(index, "router.scale"), scale=self.hidden**-0.5),
        )
        return Experts(
            router=router,
            routed=self.stacked_mlps(index, "experts", config.num_experts, config.moe_intermediate_size),
            shared=self.mlp(index),
            input_norm=self.norm(index, "pre_feedforward_layernorm_2"),
            routed_norm=self.norm(index, "post_feedforward_layernorm_2"),
            shared_norm=self.norm(index, "post_feedforward_layernorm_1"),
        )


class GptOss(Qwen2):
    """Attention sinks, and transposed experts whose gate and up rows alternate."""

    def attention(self, index: int) -> Attention:
        plain = super().attention(index)
        return replace(plain, sinks=self.vector(index, "self_attn.sinks", plain.heads))

    def feed_forward(self, index: int) -> Experts:
        config, count = self.config, self.config.num_local_experts
        plain = self.stacked_mlps(index, "mlp.experts", count, config.intermediate_size)
        gate, up = (replace(plain.gate, transposed=True).interleaved(2, (first, 1)) for first in (0, 1))
        # Older versions of transformers have neither key, and fix these values.
        activation = ClampedSwiglu(
            getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
        )
        if not activation.limit:  # to the kernels, that is no clamped SwiGLU
            raise UnsupportedError("it cannot run a model with a swiglu_limit of 0")
        router = Router(self.linear(index, "mlp.router", self.hidden, count), config.num_experts_per_tok)
        return Experts(router, Mlp(gate, up, replace(plain.down, transposed=True), activation))


class Glm4Moe(Llama):
    """DeepSeek's router and a shared expert, after a few dense layers."""

    def head_norm(self, index: int, name: str, heads: int) -> Norm | None:
        return (
            self.norm(index, f"self_attn.{name}", self.head_size(index)) if self.config.use_qk_norm else None
        )

    def rope(self, index: int) -> Rope:
        return self.partial_rope(index)

    def feed_forward(self, index: int) -> FeedForward:
        config, width = self.config, self.config.moe_intermediate_size
        if index < config.first_k_dense_replace:
            return self.mlp(index)
        return Experts(
            router=_deepseek_router(self, index, "mlp.gate"),
            routed=self.stacked_mlps(index, "mlp.experts", config.n_routed_experts, width),
            shared=self.split_mlp(index, "mlp.shared_experts", width * config.n_shared_experts),
        )


class Granite4(hybrids.Granite4):
    """Optional experts beside the MLP."""

    def feed_forward(self, index: int) -> FeedForward:
        config, count = self.config, self.config.num_local_experts
        if not count:
            return self.mlp(index)
        logits = self.linear(index, "block_sparse_moe.router", self.hidden, count)
        routed = self.stacked_mlps(index, "block_sparse_moe.experts", count, config.intermediate_size)
        return Experts(Router(logits, config.num_experts_per_tok), routed, self.mlp(index))


class NemotronH(hybrids.NemotronH):
    """A fourth kind of layer: experts without gates, under DeepSeek's router."""

    layer_types = (*hybrids.NemotronH.layer_types, "moe")

    def feed_forward(self, index: int) -> FeedForward:
        config = self.config
        if config.layer_types[index] == "mlp":
            return self.mlp(index)
        if getattr(config, "moe_latent_size", None):
            raise UnsupportedError("it cannot run a model with moe_latent_size")
        count, width = config.n_routed_experts, config.moe_intermediate_size
        up = Linear(self.path(index, "mixer.experts.up_proj"), self.hidden, width, experts=count)
        down = Linear(self.path(index, "mixer.experts.down_proj"), width, self.hidden, experts=count)
        shared = self.ungated_mlp(index, "mixer.shared_experts", config.moe_shared_expert_intermediate_size)
        return Experts(
            _deepseek_router(self, index, "mixer.gate"), Mlp(up, None, down, self.activation()), shared
        )


def _with_gated_shared_expert(family: Llama, index: int, experts: Experts) -> Experts:
    shared = family.split_mlp(index, "mlp.shared_expert", family.config.shared_expert_intermediate_size)
    gate = family.linear(index, "mlp.shared_expert_gate", family.hidden, 1)
    return replace(experts, shared=shared, shared_gate=gate)


def _deepseek_router(family: Llama, index: int, name: str) -> Router:
    config = family.config
    return Router(
        logits=family.linear(index, name, family.hidden, config.n_routed_experts),
        top_k=config.num_experts_per_tok,
        normalize=config.norm_topk_prob,
        sigmoid=True,
        scale=config.routed_scaling_factor,
        bias=family.vector(index, f"{name}.e_score_correction_bias", config.n_routed_experts),
        groups=config.n_group,
        top_groups=config.topk_group,
    )
