"""The families that differ from Llama in a few details."""

from dataclasses import replace

from tokenwire_server.models.families.llama import Llama
from tokenwire_server.models.spec import (
    Attention,
    Embedding,
    KeysAndValues,
    Layer,
    Linear,
    Mlp,
    ModelSpec,
    Norm,
    Rope,
    Sublayer,
)


class Mistral(Llama):
    """One window, if any, for all layers."""

    def window(self, index: int) -> int | None:
        window: int | None = self.config.sliding_window
        return window


class Ministral3(Mistral):
    """Queries grow with the logarithm of the position, as in Llama 4."""

    def attention(self, index: int) -> Attention:
        rope = self.config.rope_parameters
        growth, period = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
        return replace(super().attention(index), query_growth=growth, query_growth_period=period)


class Qwen2(Llama):
    """`layer_types` says which layers have a window."""

    def window(self, index: int) -> int | None:
        return self.config.sliding_window if self.config.layer_types[index] == "sliding_attention" else None


class Qwen3(Qwen2):
    """Each head's query and key are normed."""

    def head_norm(self, index: int, name: str, heads: int) -> Norm:
        return self.norm(index, f"self_attn.{name}", self.head_size(index))


class Qwen3VL(Qwen3):
    """No windows. On text, the three axes of its rope agree, and it is the ordinary one."""

    def window(self, index: int) -> None:
        return None


class SmolLM3(Qwen2):
    """Some layers have no rope."""

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.config.no_rope_layers[index] else None  # 1 means that it has one


class Olmo3(Qwen2):
    """Norms follow the branches, and the query and key norms span all heads."""

    rope_by_layer_type = True

    def head_norm(self, index: int, name: str, heads: int) -> Norm:
        return self.norm(index, f"self_attn.{name}", heads * self.head_size(index))

    def layer(self, index: int) -> Layer:
        mixer = Sublayer(self.attention(index), None, self.norm(index, "post_attention_layernorm"))
        return Layer((mixer, Sublayer(self.mlp(index), None, self.norm(index, "post_feedforward_layernorm"))))


class Phi3(Mistral):
    """Fused projections and a partial rope. Phi-3.5, Phi-4 and Phi-4-mini are all of this type."""

    def _qkv(self, index: int) -> list[Linear]:
        size = self.head_size(index)
        queries, keys = self.config.num_attention_heads * size, self.kv_heads(index) * size
        parts = ((queries, 0), (keys, queries), (keys, queries + keys))
        return [self.linear(index, "self_attn.qkv_proj", self.hidden, *part) for part in parts]

    def attention(self, index: int) -> Attention:
        query, key, value = self._qkv(index)
        kv = KeysAndValues(self.kv_heads(index), key, value)
        return replace(super().attention(index), query=query, kv=kv)

    def rope(self, index: int) -> Rope:
        return self.partial_rope(index)

    def mlp(self, index: int) -> Mlp:
        return self.fused_mlp(index)


class Glm4(Llama):
    """Norms on both sides of each branch, a fused MLP, and a partial rope over neighbours."""

    def layer(self, index: int) -> Layer:
        mixer, feed_forward = super().layer(index).sublayers
        mixer = replace(mixer, output_norm=self.norm(index, "post_self_attn_layernorm"))
        return Layer((mixer, replace(feed_forward, output_norm=self.norm(index, "post_mlp_layernorm"))))

    def rope(self, index: int) -> Rope:
        return self.partial_rope(index, interleaved=True)

    def mlp(self, index: int) -> Mlp:
        return self.fused_mlp(index)


class Granite(Llama):
    """Four multipliers."""

    def spec(self) -> ModelSpec:
        return replace(super().spec(), logit_scale=1 / self.config.logits_scaling)

    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=self.config.embedding_multiplier)

    def layer(self, index: int) -> Layer:
        scale = self.config.residual_multiplier
        return Layer(tuple(replace(sublayer, scale=scale) for sublayer in super().layer(index).sublayers))

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), scale=self.config.attention_multiplier)
