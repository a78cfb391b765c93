"""The table of model families: which transformers models have a ModelSpec, and what makes it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.families import gemma, hybrids, llama, llama_like, mixtures
from tokenwire_server.models.families.validation import check_describes
from tokenwire_server.models.spec import ModelSpec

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
    "qwen3_5": _unchanged,
    "qwen3_5_moe": _unchanged,
}


def describe(model: Any) -> ModelSpec:
    """The spec of a loaded transformers model. Raises UnsupportedError, with the cause, if it has none."""
    config, text = model.config, model.config.get_text_config(decoder=True)
    # Remote code may take a stock name and compute something else.
    if not type(model).__module__.startswith("transformers.models."):
        raise UnsupportedError(f"{type(model).__name__} is not one of transformers' own classes")
    if text.model_type not in FAMILIES or (text is not config and config.model_type not in MULTIMODAL):
        raise UnsupportedError(f"{type(model).__name__} is not in its table of families")
    paths = {module: path for path, module in model.named_modules()}
    decoder_path = paths[model.get_input_embeddings()].rpartition(".")[0]
    spec = FAMILIES[text.model_type](
        text, decoder_path, paths[model.get_output_embeddings()], model.dtype
    ).spec()
    if text is not config:
        spec = MULTIMODAL[config.model_type](spec, config)
    if getattr(model, "gives_hidden_states", False):
        spec = replace(spec, head=replace(spec.head, outputs=spec.head.inputs))
    check_describes(spec, model, decoder_path)
    return spec
