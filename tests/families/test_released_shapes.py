"""Hybrids and mixtures with head sizes, expert counts and settings like their releases', on few layers."""

import pytest
import torch

from tests.support.models.families import random_family_model
from tests.support.models.family_configs import FULL, LINEAR, rope
from tests.support.runners import native_runner, paged_logits, random_sequences, reference_logits, worst_error

QWEN3_5 = {
    "layer_types": [LINEAR, LINEAR, FULL],
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": rope(theta=1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10]),
}
SHAPES = {
    "qwen3_5": QWEN3_5 | {"linear_num_value_heads": 6, "num_attention_heads": 6, "num_key_value_heads": 1},
    "qwen3_5_moe": QWEN3_5 | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 24},
    "granite4_hybrid": {
        "embedding_multiplier": 12,
        "attention_multiplier": 1 / 128,
        "mamba_n_heads": 4,
        "mamba_d_state": 128,
        "num_local_experts": 72,
        "num_experts_per_tok": 10,
        "intermediate_size": 24,
    },
    "nemotron_h": {
        "mamba_num_heads": 16,
        "mamba_head_dim": 80,
        "n_groups": 8,
        "ssm_state_size": 128,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 29,
        "routed_scaling_factor": 2.5,
    },
    "gpt_oss": {
        "hidden_size": 180,
        "intermediate_size": 180,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "sliding_window": 128,
    },
    "glm4_moe": {
        "head_dim": 128,
        "num_attention_heads": 12,
        "num_key_value_heads": 1,
        "n_routed_experts": 160,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 22,
    },
    "gemma4_moe": {
        "head_dim": 256,
        "global_head_dim": 512,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 44,
    },
}


def error_of(model):
    sequences = random_sequences([290, 33, 1])
    return worst_error(paged_logits(native_runner(model), sequences, 1), reference_logits(model, sequences))


@pytest.mark.parametrize("name", SHAPES)
def test_logits_equal_transformers(name):
    assert error_of(random_family_model(name, **SHAPES[name])) < 3e-4


def test_heads_that_forget_at_once_equal_transformers():
    model = random_family_model("granite4_mamba")
    model.model.layers[0].mamba.A_log.copy_(torch.linspace(1, 128, 8).log())
    assert error_of(model) < 3e-4
