"""A tiny config of each model family that people fine-tune, with the quirks of its released model."""

import copy
from dataclasses import dataclass

from transformers import AutoConfig

WIDTH = 128
VOCABULARY = 260
CONTEXT = 1024
WINDOW = 16
SHORT_CONTEXT = 64  # where rope scaling begins: some cases stay below, one crosses it, one starts above
IMAGE, VIDEO, AUDIO, IMAGE_START, IMAGE_END, AUDIO_START, AUDIO_END = range(4, 11)  # control characters
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


@dataclass(frozen=True)
class Family:
    """A config. `logit_scale` is what the model multiplies its logits by, which the weights undo."""

    model_type: str
    settings: dict
    multimodal: bool = False
    logit_scale: float = 1.0

    def config(self, **text_settings):
        settings = copy.deepcopy(self.settings)
        settings.get("text_config", settings).update(copy.deepcopy(text_settings))
        return AutoConfig.for_model(self.model_type, **settings)


def decoder(**settings):
    """A small decoder's settings. Those given as `...` are left out."""
    defaults = {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": len(settings.get("layer_types", ())) or 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 2,
    }
    return {name: value for name, value in (defaults | settings).items() if value is not ...}


def text(model_type, logit_scale=1.0, **settings):
    """A model that is saved as a *ForCausalLM."""
    return Family(model_type, decoder(**settings), logit_scale=logit_scale)


def multimodal(model_type, language, logit_scale=1.0, **settings):
    """A model that is saved as a *ForConditionalGeneration."""
    return Family(model_type, {"text_config": decoder(**language), **settings}, True, logit_scale)


def rope(kind="default", theta=10000.0, **settings):
    """A value for `rope_parameters`."""
    return {"rope_type": kind, "rope_theta": theta, **settings}


def yarn(**settings):
    """YaRN that stretches SHORT_CONTEXT to CONTEXT."""
    factor = CONTEXT / SHORT_CONTEXT
    return rope("yarn", factor=factor, original_max_position_embeddings=SHORT_CONTEXT, **settings)


def longrope(pairs, **settings):
    """Phi's rope, which switches to other frequencies beyond SHORT_CONTEXT."""
    return rope(
        "longrope",
        short_factor=[1 + index / 20 for index in range(pairs)],
        long_factor=[1.0 + index for index in range(pairs)],
        original_max_position_embeddings=SHORT_CONTEXT,
        **settings,
    )


TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP = TOWER | {"image_size": 32, "patch_size": 8}
SMOLVLM = {"vision_config": SIGLIP, "image_token_id": IMAGE, "pad_token_id": 2}

GEMMA = {"head_dim": 64, "sliding_window": WINDOW, "layer_types": [SLIDING, SLIDING, FULL]}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 48}
GEMMA_SHARED_KV = GEMMA | {
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 16,
    "final_logit_softcapping": 30.0,
}
GEMMA3N = GEMMA_SHARED_KV | {"laurel_rank": 16, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]}
# Full layers have wider heads than sliding ones, and use their keys as values.
GEMMA4_LARGE = GEMMA | {
    "head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 30.0,
    "use_bidirectional_attention": "vision",
}
GEMMA4_VISION = TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 64}
GEMMA_TOKENS = {
    "image_token_id": IMAGE,
    "audio_token_id": AUDIO,
    "boi_token_id": IMAGE_START,
    "eoi_token_id": IMAGE_END,
    "boa_token_id": AUDIO_START,
}
GEMMA4_TOKENS = GEMMA_TOKENS | {"video_token_id": VIDEO, "eoa_token_index": AUDIO_END}

QWEN_VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": WIDTH,
}
QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": IMAGE_START,
    "vision_end_token_id": IMAGE_END,
}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN3_5 = {
    "layer_types": [LINEAR, LINEAR, FULL],
    "head_dim": 64,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": rope(partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True),
}
QWEN4 = QWEN3_5 | {
    "layer_types": [LINEAR, LINEAR, "indexed_attention"],
    "hc_lowrank": 16,
    "indexer_n_heads": 2,
    "indexer_head_dim": 64,
    "indexer_kv_heads": 1,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}

PIXTRAL = {"vision_config": SIGLIP | {"model_type": "pixtral", "head_dim": 32}, "image_token_index": IMAGE}
ROUTED_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32}
NEMOTRON = {
    "num_hidden_layers": ...,
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
}
GRANITE = {
    "embedding_multiplier": 2.0,  # the real 12 would drown these few layers
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 8.0,
    "tie_word_embeddings": True,
}

FAMILIES = {
    "llama3": text(
        "llama",
        tie_word_embeddings=True,
        rope_parameters=rope(
            "llama3",
            factor=32.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=SHORT_CONTEXT,
        ),
    ),
    "mistral": text("mistral", sliding_window=WINDOW),
    "qwen2": text("qwen2", tie_word_embeddings=True),
    "qwen3": text("qwen3", head_dim=64),
    "gemma2": text("gemma2", **GEMMA3),
    "idefics3": multimodal("idefics3", {"model_type": "llama"}, **SMOLVLM),
    "smolvlm": multimodal("smolvlm", {"model_type": "llama"}, **SMOLVLM),
    "gemma3_text": text("gemma3_text", **GEMMA3),
    "gemma3": multimodal(
        "gemma3",
        GEMMA3 | {"rope_parameters": {SLIDING: rope(), FULL: rope("linear", 1e6, factor=8.0)}},
        vision_config=SIGLIP | {"vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        boi_token_index=IMAGE_START,
        eoi_token_index=IMAGE_END,
    ),
    "gemma3n_text": text("gemma3n_text", **GEMMA3N),
    "gemma4_e": multimodal(  # E2B and E4B
        "gemma4",
        GEMMA_SHARED_KV | {"head_dim": 32, "global_head_dim": 64, "use_double_wide_mlp": True},
        vision_config=GEMMA4_VISION | {"use_clipped_linears": True},
        audio_config={"hidden_size": 64, "num_hidden_layers": 1, "output_proj_dims": 64},
        **GEMMA4_TOKENS,
    ),
    "gemma4": multimodal(  # 31B
        "gemma4",
        GEMMA4_LARGE | {"hidden_size_per_layer_input": 0},
        vision_config=GEMMA4_VISION,
        **GEMMA4_TOKENS,
    ),
    "gemma4_moe": multimodal(  # 26B-A4B
        "gemma4",
        GEMMA4_LARGE
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
        vision_config=GEMMA4_VISION,
        **GEMMA4_TOKENS,
    ),
    "gemma4_unified": multimodal(  # 12B
        "gemma4_unified",
        GEMMA4_LARGE,
        vision_config={"patch_size": 4, "mm_embed_dim": 64, "mm_posemb_size": 16, "output_proj_dims": 64},
        audio_config={"audio_embed_dim": 64},
        **GEMMA4_TOKENS,
    ),
    "qwen2_5_vl": multimodal(
        "qwen2_5_vl",
        {"rope_parameters": rope(mrope_section=[4, 6, 6])},
        vision_config=QWEN_VISION | {"fullatt_block_indexes": [1]},
        **QWEN_TOKENS,
    ),
    "qwen3_vl": multimodal(
        "qwen3_vl",
        {"head_dim": 64, "rope_parameters": rope(mrope_section=[12, 10, 10], mrope_interleaved=True)},
        vision_config=QWEN_VISION | {"deepstack_visual_indexes": [0]},
        **QWEN_TOKENS,
    ),
    "qwen3_vl_moe": multimodal(
        "qwen3_vl_moe",
        QWEN_EXPERTS
        | {"head_dim": 64, "rope_parameters": rope(mrope_section=[12, 10, 10], mrope_interleaved=True)},
        vision_config=QWEN_VISION | {"deepstack_visual_indexes": [0]},
        **QWEN_TOKENS,
    ),
    "qwen3_next": text(
        "qwen3_next",
        **QWEN3_5 | {"rope_parameters": rope(partial_rotary_factor=0.25), "linear_value_head_dim": 32},
        **QWEN_EXPERTS,
        shared_expert_intermediate_size=64,
        mlp_only_layers=[0],
    ),
    "qwen3_moe": text("qwen3_moe", head_dim=64, norm_topk_prob=True, **QWEN_EXPERTS),
    "qwen3_5": multimodal(  # and Qwen3.6 and Qwen3.8-27B
        "qwen3_5",
        QWEN3_5 | {"tie_word_embeddings": True},
        vision_config=QWEN_VISION,
        tie_word_embeddings=True,
        **QWEN_TOKENS,
    ),
    "qwen3_5_text": text("qwen3_5_text", **QWEN3_5),  # as saved after loading with AutoModelForCausalLM
    "qwen3_5_moe": multimodal(
        "qwen3_5_moe",
        QWEN3_5 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 64, "intermediate_size": ...},
        vision_config=QWEN_VISION,
        **QWEN_TOKENS,
    ),
    "qwen4": multimodal("qwen4", QWEN4, vision_config=QWEN_VISION, **QWEN_TOKENS),
    "qwen4_exp": multimodal(  # Qwen3.8-Flash-Next
        "qwen4_exp",
        QWEN4
        | QWEN_EXPERTS
        | {"shared_expert_intermediate_size": 64, "intermediate_size": ...}
        | {
            "ple_layer_ids": [2],
            "ple_embed_dim": WIDTH,
            "ngram_vocab_size_base": 512,
            "split_ngram_parts": 2,
        },
        vision_config=QWEN_VISION,
        **QWEN_TOKENS,
    ),
    "mistral3": multimodal(  # Mistral Small 3.x
        "mistral3",
        {"model_type": "mistral", "head_dim": 64, "sliding_window": None},
        tie_word_embeddings=False,
        **PIXTRAL,
    ),
    "ministral3": multimodal(
        "mistral3",
        {
            "model_type": "ministral3",
            "head_dim": 64,
            "tie_word_embeddings": True,
            "rope_parameters": yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1),
        },
        **PIXTRAL,
    ),
    "ministral3_text": text(  # as text-only conversions of it are saved
        "ministral3",
        head_dim=64,
        rope_parameters=yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1),
    ),
    "muse_glimmer": multimodal(
        "muse_glimmer",
        {"head_dim": 64, "sliding_window": WINDOW, "num_hidden_layers": 4, "qk_scale_factor": 1.7},
        logit_scale=0.2,
        vision_config=TOWER,
        out_hidden_size=256,
        projector_hidden_size=64,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
    ),
    "phi3": text(  # Phi-3.5-mini
        "phi3",
        num_key_value_heads=4,
        original_max_position_embeddings=SHORT_CONTEXT,
        rope_parameters=longrope(16),
    ),
    "phi4_mini": text(
        "phi3",
        tie_word_embeddings=True,
        original_max_position_embeddings=SHORT_CONTEXT,
        rope_parameters=longrope(12, partial_rotary_factor=0.75),
    ),
    "phi4": text("phi3", original_max_position_embeddings=CONTEXT),  # 14B: fused projections, plain rope
    "smollm3": text("smollm3", num_hidden_layers=4),  # the fourth layer has no rope
    "olmo3": text(
        "olmo3",
        layer_types=[SLIDING, SLIDING, FULL],
        sliding_window=WINDOW,
        rope_parameters={SLIDING: rope(), FULL: yarn()},
    ),
    "granite": text("granite", 1 / 8, **GRANITE),
    "granite4_hybrid": text(
        "granitemoehybrid",
        1 / 8,
        layer_types=["mamba", "attention", "mamba"],
        position_embedding_type="nope",
        intermediate_size=64,
        shared_intermediate_size=WIDTH,
        num_local_experts=4,
        **GRANITE,
        **MAMBA,
    ),
    "granite4_mamba": text(  # 4.0-h-micro, 1b and 350m: no experts
        "granitemoehybrid",
        1 / 8,
        layer_types=["mamba", "attention", "mamba"],
        position_embedding_type="nope",
        shared_intermediate_size=2 * WIDTH,
        num_local_experts=0,
        num_experts_per_tok=0,
        **GRANITE,
        **MAMBA,
    ),
    "granite4_dense": text(  # 4.0-micro and 350m: the hybrid class, with attention alone
        "granitemoehybrid",
        1 / 8,
        layer_types=["attention", "attention"],
        position_embedding_type="rope",
        shared_intermediate_size=2 * WIDTH,
        num_local_experts=0,
        num_experts_per_tok=0,
        **GRANITE,
        **MAMBA,
    ),
    "lfm2": text("lfm2", layer_types=["conv", FULL, "conv"]),
    "lfm3": text("lfm3", layer_types=["conv", SLIDING, FULL], head_dim=32, sliding_window=WINDOW),
    "gpt_oss": text(
        "gpt_oss",
        head_dim=64,
        intermediate_size=WIDTH,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=WINDOW,
        rope_parameters=yarn(truncate=False),
    ),
    "glm4": text("glm4", head_dim=32),
    "glm4_moe": text("glm4_moe", head_dim=64, attention_bias=True, **ROUTED_EXPERTS),  # GLM-4.5-Air
    "glm4_moe_lite": text("glm4_moe_lite", v_head_dim=48, **LATENT_ATTENTION, **ROUTED_EXPERTS),  # 4.7-Flash
    "deepseek_v3": text(
        "deepseek_v3",
        v_head_dim=32,
        first_k_dense_replace=1,
        n_group=2,
        topk_group=1,
        rope_parameters=yarn(mscale=1.0, mscale_all_dim=1.0),
        **LATENT_ATTENTION,
        **ROUTED_EXPERTS,
    ),
    "nemotron_h": text(  # Nemotron 3 Nano
        "nemotron_h",
        layers_block_type=["mamba", "moe", "attention", "mlp"],
        moe_shared_expert_intermediate_size=64,
        **NEMOTRON,
        **ROUTED_EXPERTS,
    ),
    "nemotron_h_dense": text(
        "nemotron_h", layers_block_type=["mamba", "mlp", "attention", "mamba", "mlp"], **NEMOTRON
    ),
    "falcon_h1": text("falcon_h1", mamba_d_ssm=WIDTH, mamba_rms_norm=True, **MAMBA),
}
