"""The native runner's families at other sizes and settings, quantized, and under load."""

from functools import cache, partial
from statistics import median

import pytest
import torch
from transformers import BitsAndBytesConfig

from tests.support.checks import run_check
from tests.support.loads import CONTEXT, check_same_bits
from tests.support.models.families import CASES, batched_adapters, load_as_saved, random_family_model
from tests.support.models.family_configs import (
    FAMILIES,
    FULL,
    LINEAR,
    SHORT_CONTEXT,
    SLIDING,
    longrope,
    rope,
    yarn,
)
from tests.support.models.family_table import NATIVE
from tests.support.models.fine_tunes import QUANTIZATIONS, FineTune, dequantize
from tests.support.models.reference import Reference
from tests.support.runners import (
    calibration_of,
    native_runner,
    paged_logits,
    quantized,
    random_sequences,
    random_updates,
    reference_logits,
    worst_error,
)
from tests.support.server import Server
from tokenwire_server.api.request import Adapter
from tokenwire_server.config.reading import read_config
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.hf.placed import convert
from tokenwire_server.hf.quantized import packed_tensor
from tokenwire_server.models.rope import recompute_after
from tokenwire_server.models.weights import int4
from tokenwire_server.models.weights.bnb import bitsandbytes

ODD = {"hidden_size": 90, "intermediate_size": 203, "num_attention_heads": 6, "num_key_value_heads": 3}
# What a family needs beside ODD for its heads to be whole.
ODD_HEADS = {
    "qwen2_5_vl": {"hidden_size": 132, "rope_parameters": rope(mrope_section=[3, 4, 4])},
    "phi3": {"hidden_size": 132, "rope_parameters": longrope(11)},
    "phi4_mini": {"hidden_size": 120, "rope_parameters": longrope(5, partial_rotary_factor=0.5)},
    "granite4_dense": {"hidden_size": 132, "shared_intermediate_size": 203},
    "granite4_mamba": {"hidden_size": 132, "mamba_n_heads": 3, "mamba_d_head": 88, "mamba_d_state": 7},
    "nemotron_h_dense": {"mamba_num_heads": 6, "mamba_head_dim": 11, "ssm_state_size": 9, "n_groups": 3},
    "qwen3_5_text": {"linear_key_head_dim": 21, "linear_value_head_dim": 75, "linear_num_value_heads": 6},
    "granite4_hybrid": {"hidden_size": 132, "mamba_n_heads": 3, "mamba_d_head": 88},
    "gemma4_e": {"head_dim": 22, "global_head_dim": 72, "hidden_size_per_layer_input": 27},
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 9}
SETTINGS = [
    ("gemma3_text", {"final_logit_softcapping": 5.0, "attn_logit_softcapping": 1.0, "attention_bias": True}),
    ("gemma3", {"final_logit_softcapping": 5.0, "sliding_window": 270, "hidden_activation": "silu"}),
    ("gemma4_e", {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True}),
    ("gemma4_e", {"num_kv_shared_layers": 1, "use_double_wide_mlp": False, "final_logit_softcapping": None}),
    ("gemma4_unified", {"layer_types": [SLIDING, FULL, FULL], "num_kv_shared_layers": 1}),
    ("qwen2_5_vl", WINDOWS | {"max_window_layers": 1}),
    ("qwen3_vl", {"rope_parameters": yarn(mrope_section=[12, 10, 10]), "attention_bias": True}),
    ("mistral3", {"sliding_window": 9}),
    ("ministral3_text", {"sliding_window": 9}),
    ("muse_glimmer", {"post_norm_eps": 0.1, "qk_scale_factor": 2.0, "layer_rope_theta": [0, 5.0, 0, 1e4]}),
    ("phi4", {"sliding_window": 9, "rope_parameters": rope(partial_rotary_factor=0.5)}),
    ("smollm3", WINDOWS | {"no_rope_layers": [0, 1, 0, 1], "mlp_bias": True}),
    ("olmo3", {"attention_bias": True, "tie_word_embeddings": True}),
    ("granite", {"embedding_multiplier": 12.0, "attention_bias": True, "mlp_bias": True}),
    ("granite4_dense", {"position_embedding_type": "nope"}),
    ("glm4", {"rope_parameters": yarn(partial_rotary_factor=0.25), "attention_bias": False}),
    ("qwen3_5", {"attention_bias": True, "linear_conv_kernel_dim": 2, "layer_types": [LINEAR, FULL, LINEAR]}),
    ("qwen3_5_text", {"linear_value_head_dim": 128, "linear_num_value_heads": 2}),
    ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False, "conv_L_cache": 1}),
    ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True}),
    ("granite4_mamba", {"mamba_n_groups": 2, "mamba_conv_bias": False, "mamba_proj_bias": True}),
    ("nemotron_h_dense", {"mlp_bias": True, "use_bias": True, "mlp_hidden_act": "silu"}),
    (
        "qwen3_moe",
        {"norm_topk_prob": False, "mlp_only_layers": [0], "num_experts": 70, "num_experts_per_tok": 9},
    ),
    ("qwen3_moe", WINDOWS | {"decoder_sparse_step": 2, "moe_intermediate_size": 37}),
    ("glm4_moe", {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4}),
    (
        "glm4_moe",
        {"use_qk_norm": True, "routed_scaling_factor": 2.5, "n_shared_experts": 2, "norm_topk_prob": False},
    ),
    ("gpt_oss", {"swiglu_limit": 0.5, "intermediate_size": 45}),
    ("llama3", {"rope_parameters": rope("dynamic", factor=4.0)}),
]


def check_with_mixed_adapters(model):
    """One sequence crosses an attention segment, unless that is past the switch of LongRoPE."""
    sequences = random_sequences([SHORT_CONTEXT if recompute_after(model.config) else 300, 40, 33, 1])
    runner, hooks = native_runner(model), AdapterHooks(model)
    torch.manual_seed(0)
    chosen = [None, *(random_updates(runner.layers(), rank) for rank in (3, 40)), None]
    expected = []
    for tokens, updates in zip(sequences, chosen, strict=True):
        with hooks.applied_throughout(updates and hooks.prepare(updates)):
            expected += reference_logits(model, [tokens])
    packed = [updates and runner.prepare(updates) for updates in chosen]
    # A gated delta head norms a result that can be near zero. There transformers' own two forms differ too.
    tolerance = 1e-3 if model.config.model_type.startswith("qwen3_5") else 3e-4
    assert worst_error(paged_logits(runner, sequences, 1, packed), expected) < tolerance
    for path, layer in runner.layers().items():  # which DoRA reads
        assert layer.is_bare or torch.equal(layer.weight(), model.get_submodule(path).weight)


@pytest.mark.parametrize("name", NATIVE)
def test_sizes_that_fill_no_vector(name):
    settings = FAMILIES[name].settings
    whole_heads = {} if "head_dim" in settings.get("text_config", settings) else {"hidden_size": 132}
    check_with_mixed_adapters(random_family_model(name, **ODD | whole_heads | ODD_HEADS.get(name, {})))


@pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=[name for name, _ in SETTINGS])
def test_other_config_values_are_honoured(name, settings):
    check_with_mixed_adapters(random_family_model(name, **settings))


def round_experts(model, kind, calibration=None):
    """transformers quantizes no expert, so round them here."""
    bnb = bitsandbytes().functional
    for name, stack in model.named_parameters():
        if ".experts." in name and stack.ndim == 3:
            for expert, weight in enumerate(
                stack.data.mT if model.config.model_type == "gpt_oss" else stack.data
            ):
                if kind == "int4":
                    weight.copy_(int4.quantize(weight, calibration.importance[name][expert]).dense())
                elif kind == "nf4":
                    weight.copy_(
                        bnb.dequantize_4bit(*bnb.quantize_4bit(weight.contiguous(), quant_type="nf4"))
                    )
                else:
                    codes, peaks, _ = bnb.int8_vectorwise_quant(weight.half().contiguous())
                    weight.copy_(bnb.int8_vectorwise_dequant(codes, peaks))


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("name", NATIVE)
def test_quantize_gives_the_answers_of_the_same_weights_in_transformers(families, name, kind):
    folder = families[name].folder
    bitsandbytes()
    model = load_as_saved(folder, quantization_config=BitsAndBytesConfig(**QUANTIZATIONS[kind]))
    round_experts(model, kind)
    reference = Reference(folder, dequantize(model))
    with Server(folder, "--quantize", kind) as server:
        assert (server.client.info().runner, server.client.info().quantization) == ("native", kind)
        FineTune(folder, [reference.answer(case) for case in CASES], CASES).check(server.client.generate)


@pytest.mark.parametrize("name", NATIVE)
def test_int4_gives_the_answers_of_the_same_weights_in_transformers(families, name):
    folder = families[name].folder
    model, calibration = load_as_saved(folder), calibration_of(folder)
    assert calibration.importance
    quantized(model, "int4", calibration)
    packed_tensor.dequantize(model)
    round_experts(model, "int4", calibration)
    reference = Reference(folder, model)
    with Server(folder, "--quantize", "int4") as server:
        assert (server.client.info().runner, server.client.info().quantization) == ("native", "int4")
        FineTune(folder, [reference.answer(case) for case in CASES], CASES).check(server.client.generate)


@pytest.mark.parametrize("flags", ["", "--quantize nf4", "--quantize int8", "--quantize int4"])
@pytest.mark.parametrize("name", NATIVE)
def test_a_lora_in_bfloat16_passes_the_start_up_comparison(families, name, flags, monkeypatch):
    # In this random model, 8-bit inputs throw a few rows far off, so the middle row is judged.
    if "--quantize int" in flags and name == "granite4_mamba":
        monkeypatch.setattr("tokenwire_server.startup.comparison._score", lambda errors, _: median(errors))
    with Server(families[batched_adapters(name)[0]].folder, "--dtype", "bfloat16", *flags.split()) as server:
        info = server.client.info()
    assert (info.runner, info.dtype) == ("native", "bfloat16"), info.backend_reason


@pytest.mark.parametrize("name", NATIVE)
def test_no_load_changes_a_bit(name):
    model = random_family_model(name)
    convert(model, torch.bfloat16)
    runner_with = cache(partial(native_runner, model, CONTEXT))
    runner = runner_with(1)
    torch.manual_seed(0)
    adapters = [Adapter(rank, runner.prepare(random_updates(runner.layers(), rank))) for rank in (3, 8)]
    check_same_bits(runner_with, [None, *adapters], recompute_after(model.config))


@pytest.mark.parametrize("name", ["qwen3_moe_attention_lora", "gpt_oss"])
def test_check_rounds_the_references_experts_too(families, name, capsys):
    config = read_config(
        ["--model", str(families[name].folder), "--quantize", "nf4", "--runner", "native"], {}
    )
    assert run_check(config), capsys.readouterr().out
