"""The Gemma families, and Muse Glimmer, which is built like them."""

from dataclasses import replace

import torch

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.families.llama_like import Qwen2
from tokenwire_server.models.spec import (
    Attention,
    Embedding,
    KeysAndValues,
    Layer,
    LayerInput,
    LayerInputs,
    Mlp,
    ModelSpec,
    Norm,
    Rope,
    Sublayer,
)


class _Gemma(Qwen2):
    """Norms on both sides of each branch, a scaled embedding and capped logits."""

    activation_key = "hidden_activation"
    norm_offset = 1

    def spec(self) -> ModelSpec:
        return replace(super().spec(), logit_softcap=self.config.final_logit_softcapping)

    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=self.rounded(self.hidden**0.5))

    def layer(self, index: int) -> Layer:
        names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        norms = [self.norm(index, f"{name}_layernorm") for name in names]
        mixer = Sublayer(self.attention(index), norms[0], norms[1])
        return Layer((mixer, Sublayer(self.feed_forward(index), norms[2], norms[3])))

    def rounded(self, scale: float) -> float:
        """transformers rounds an embedding's scale to the weights' type."""
        return torch.tensor(scale).to(self.dtype).item()

    def weightless_norm(self, size: int) -> Norm:
        return Norm(None, size, self.config.rms_norm_eps)


class Gemma2(_Gemma):
    """Attention scores are capped too."""

    unsupported = ("use_bidirectional_attention",)

    def attention(self, index: int) -> Attention:
        scale, softcap = self.config.query_pre_attn_scalar**-0.5, self.config.attn_logit_softcapping
        return replace(super().attention(index), scale=scale, softcap=softcap)


class Gemma3(Gemma2):
    """Query and key norms take the place of the cap, which transformers ignores even if it is set."""

    rope_by_layer_type = True

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), softcap=None)

    def head_norm(self, index: int, name: str, heads: int) -> Norm:
        return self.norm(index, f"self_attn.{name}", self.head_size(index))


class Gemma4(_Gemma):
    """Heads differ by layer, late layers may reuse keys and values, and each may have an input of its own."""

    norm_offset = 0
    rope_by_layer_type = True

    def spec(self) -> ModelSpec:
        if not (size := self._layer_input_size()):
            return super().spec()
        width = size * self.config.num_hidden_layers
        inputs = LayerInputs(
            embedding=Embedding(self.path(None, "embed_tokens_per_layer"), width, self.rounded(size**0.5)),
            projection=self.linear(None, "per_layer_model_projection", self.hidden, width),
            projection_scale=self.hidden**-0.5,
            norm=self.norm(None, "per_layer_projection_norm", size),
            scale=2**-0.5,
        )
        return replace(super().spec(), layer_inputs=inputs)

    def layer(self, index: int) -> Layer:
        sublayers = super().layer(index).sublayers
        if size := self._layer_input_size():
            gate = self.linear(index, "per_layer_input_gate", self.hidden, size)
            down = self.linear(index, "per_layer_projection", size, self.hidden)
            norm = self.norm(index, "post_per_layer_input_norm")
            sublayers += (Sublayer(Mlp(gate, LayerInput(index), down, self.activation()), None, norm),)
        return Layer(sublayers, self.vector(index, "layer_scalar", 1))

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), scale=1)

    def keys_and_values(self, index: int) -> KeysAndValues:
        types = self.config.layer_types
        if self._reuses_kv(index):
            sources = [i for i in range(index) if types[i] == types[index] and not self._reuses_kv(i)]
            if not sources:
                raise UnsupportedError(f"layer {index} reuses keys and values that no layer makes")
            return self.keys_and_values(sources[-1])
        kv = replace(super().keys_and_values(index), value_norm=self.weightless_norm(self.head_size(index)))
        keys_are_values = self.config.attention_k_eq_v and types[index] == "full_attention"
        return replace(kv, value=None) if keys_are_values else kv

    def head_size(self, index: int) -> int:
        return int(self.config.per_layer_config[index].head_dim)

    def kv_heads(self, index: int) -> int:
        return int(self.config.per_layer_config[index].num_key_value_heads)

    def head_norm(self, index: int, name: str, heads: int) -> Norm:
        return self.norm(index, f"self_attn.{name}", self.head_size(index))

    def mlp_width(self, index: int) -> int:
        doubled = self.config.use_double_wide_mlp and self._reuses_kv(index)
        return super().mlp_width(index) * (2 if doubled else 1)

    def _reuses_kv(self, index: int) -> bool:
        return bool(index >= self.config.num_hidden_layers - self.config.num_kv_shared_layers)

    def _layer_input_size(self) -> int:
        return getattr(self.config, "hidden_size_per_layer_input", None) or 0


class MuseGlimmer(_Gemma):
    """Gated attention, weightless norms of the embedding, queries and keys, and layers without rope."""

    def spec(self) -> ModelSpec:
        final_norm = replace(self.norm(None, "norm"), offset=0)
        return replace(super().spec(), final_norm=final_norm, logit_scale=self.config.output_multiplier)

    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=1, norm=self.weightless_norm(self.hidden))

    def norm(self, index: int | None, name: str, size: int | None = None) -> Norm:
        norm = super().norm(index, name, size)
        return replace(norm, epsilon=self.config.post_norm_eps) if name.startswith("post_") else norm

    def attention(self, index: int) -> Attention:
        plain = super().attention(index)
        gate = self.linear(index, "self_attn.gate_proj", self.hidden, plain.query.outputs)
        return replace(plain, gate=gate, scale=plain.scale * self.config.qk_scale_factor)

    def head_norm(self, index: int, name: str, heads: int) -> Norm:
        return self.weightless_norm(self.head_size(index))

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.config.layer_rope_theta[index] else None
