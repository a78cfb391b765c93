"""The table of model families: which transformers models have a ModelSpec, and what makes it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokenwire_server.models.families import gemma, hybrids, llama, llama_like, mixtures
from tokenwire_server.models.families.validation import check_describes
from tokenwire_server.models.spec import ModelSpec
from tokenwire_server.models.weights import Weights

# By the text config's model_type.
FAMILIES: dict[str, type[llama.Llama]] = {
    "llama": llama.Llama,
    "mistral": llama_like.Mistral,
    "ministral3": llama_like.Ministral3,
    "qwen2": llama_like.Qwen2,
    "qwen2_5_vl_text": llama_like.Qwen2,
    "qwen3": llama_like.Qwen3,
    "qwen3_vl_text": llama_like.Qwen3VL,
    "smollm3": llama_like.SmolLM3,
    "olmo3": llama_like.Olmo3,
    "phi3": llama_like.Phi3,
    "glm4": llama_like.Glm4,
    "granite": llama_like.Granite,
    "gemma2": gemma.Gemma2,
    "gemma3_text": gemma.Gemma3,
    "gemma4_text": mixtures.Gemma4,
    "gemma4_unified_text": gemma.Gemma4,
    "muse_glimmer_text": gemma.MuseGlimmer,
    "qwen3_5_text": hybrids.Qwen3_5,
    "lfm2": hybrids.Lfm2,
    "lfm3": hybrids.Lfm3,
    "granitemoehybrid": mixtures.Granite4,
    "nemotron_h": mixtures.NemotronH,
    "qwen3_moe": mixtures.Qwen3Moe,
    "qwen3_vl_moe_text": mixtures.Qwen3VLMoe,
    "qwen3_next": mixtures.Qwen3Next,
    "qwen3_5_moe_text": mixtures.Qwen3_5Moe,
    "gpt_oss": mixtures.GptOss,
    "glm4_moe": mixtures.Glm4Moe,
}


def _unchanged(spec: ModelSpec, config: Any) -> ModelSpec:
    return spec


def _placeholders_as(token_id: int, spec: ModelSpec, config: Any) -> ModelSpec:
    placeholders = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return replace(spec, token_aliases={other: token_id for other in placeholders if other is not None})


def _gemma4(spec: ModelSpec, config: Any) -> ModelSpec:
    return _placeholders_as(config.text_config.pad_token_id, spec, config)


# By a multimodal config's model_type: what that class changes about its decoder's answers to text.
MULTIMODAL: dict[str, Callable[[ModelSpec, Any], ModelSpec]] = {
    "gemma3": lambda spec, config: replace(spec, logit_softcap=None),
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4,
    "muse_glimmer": lambda spec, config: _placeholders_as(0, spec, config),
    "idefics3": _unchanged,
    "smolvlm": _unchanged,
    "mistral3": _unchanged,
    "qwen2_5_vl": _unchanged,
    "qwen3_vl": _unchanged,
    "qwen3_vl_moe": _unchanged,
    "qwen3_5": _unchanged,
    "qwen3_5_moe": _unchanged,
}


def family_of(config: Any) -> type[llama.Llama] | None:
    text = config.get_text_config(decoder=True)
    return FAMILIES.get(text.model_type) if text is config or config.model_type in MULTIMODAL else None


def describe(config: Any, weights: Weights, decoder_path: str, head_path: str | None) -> ModelSpec:
    """The spec of a model that has a family. Raises UnsupportedError if it cannot express the model."""
    family, text = family_of(config), config.get_text_config(decoder=True)
    assert family
    spec = family(text, decoder_path, head_path, weights.dtype).spec()
    if text is not config:
        spec = MULTIMODAL[config.model_type](spec, config)
    if not head_path:
        spec = replace(spec, logit_scale=1, logit_softcap=None)
    check_describes(spec, weights)
    return spec
