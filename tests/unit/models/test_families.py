"""The table of families: what it refuses, and its hardest entries. tests/families has the whole matrix."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models.families import random_family_model
from tests.support.models.family_configs import FAMILIES
from tests.support.models.family_table import NATIVE, ROW_OF, ROWS, TITLES
from tests.support.runners import (
    native_runner,
    paged_logits,
    plain_data,
    random_sequences,
    reference_logits,
    worst_error,
)
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.models import families


def test_the_docs_list_every_family_and_every_entry_has_a_test():
    assert (ROWS.keys(), ROW_OF.keys()) == (TITLES.keys(), FAMILIES.keys())
    for title, names in TITLES.items():
        assert ROWS[title].model_types == {FAMILIES[name].model_type for name in names}
    configs = [FAMILIES[name].config() for name in NATIVE]
    assert {config.get_text_config().model_type for config in configs} == families.FAMILIES.keys()
    assert {config.model_type for config in configs if config.sub_configs} == families.MULTIMODAL.keys()


@pytest.mark.parametrize(
    "name",
    [
        "gemma4_e",
        "gemma4",
        "muse_glimmer",
        "ministral3",
        "olmo3",
        "glm4",
        "granite",
        "qwen3_5_moe",
        "gpt_oss",
        "lfm3",
        "nemotron_h",
    ],
)
def test_logits_equal_transformers(name):
    model, sequences = random_family_model(name), random_sequences([280, 33, 1])
    assert (
        worst_error(paged_logits(native_runner(model), sequences, 1), reference_logits(model, sequences))
        < 3e-4
    )


@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe"])
def test_nan_passes_through_a_router_and_stays_in_its_own_sequence(name):
    model = random_family_model(name, num_experts_per_tok=2, n_group=2)
    model.model.embed_tokens.weight[7] = torch.nan
    logits = native_runner(model).run(Batch.of([Span([7], 0, [0], 1), Span([8], 0, [1], 1)])).fetch()
    assert np.isnan(logits[0]).all()
    np.testing.assert_allclose(logits[1:], reference_logits(model, [[8]])[0], atol=1e-4)


def test_layers_that_share_keys_and_values_take_no_cache():
    shared, own = (random_family_model("gemma4_e", num_kv_shared_layers=count) for count in (2, 0))
    assert 2 * native_runner(shared).cache_spec.block_bytes == native_runner(own).cache_spec.block_bytes


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "with use_bidirectional_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "not causal"),
        ("nemotron_h", {"moe_latent_size": 32}, "with moe_latent_size"),
        (
            "gemma4_e",
            {"vocab_size_per_layer_input": 200},
            r"embed_tokens_per_layer has the shape \[200, 64\]",
        ),
        ("gemma4", {"pad_token_id": None}, "stands for None"),
        ("qwen3_moe", {"num_experts_per_tok": 5}, "cannot choose 5 of 4 experts"),
        ("granite4_mamba", {"time_step_limit": (0.0, 1.0)}, "with time_step_limit"),
        ("gpt_oss", {"swiglu_limit": 0.0}, "swiglu_limit of 0"),
        ("phi4", {"hidden_act": "gelu"}, "no gelu activation"),
        ("mistral", {"sliding_window": 0}, "no window of 0"),
        ("llama3", {"num_key_value_heads": 3}, "4 heads of size 32 over 3 KV heads"),
        ("deepseek_v3", {}, "DeepseekV3ForCausalLM is not in its table"),
    ],
)
def test_what_a_spec_cannot_express_is_refused_by_name(name, settings, cause):
    model = random_family_model(name, **settings)
    with pytest.raises(UnsupportedError, match=cause):
        plain_data(model)


def test_a_limit_that_only_the_mamba_module_has_is_refused():
    model = random_family_model("nemotron_h_dense")
    model.model.layers[3].mixer.time_step_limit = (0.001, float("inf"))  # as transformers 5.17 sets it
    with pytest.raises(UnsupportedError, match=r"time_step_limit \(0.001, inf\)"):
        plain_data(model)


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
def test_a_shared_expert_of_width_0_is_refused():
    model = AutoModelForCausalLM.from_config(FAMILIES["glm4_moe"].config(n_shared_experts=0))
    with pytest.raises(UnsupportedError, match=r"width 0, as at model\.layers\.1\.mlp\.shared_experts"):
        plain_data(model)


def test_a_tensor_that_the_spec_would_ignore_is_refused():
    model = random_family_model("llama3")
    model.model.layers[1].self_attn.sinks = torch.nn.Parameter(torch.zeros(4))
    with pytest.raises(UnsupportedError, match=r"no use for the tensor model\.layers\.1\.self_attn\.sinks"):
        plain_data(model)


def test_remote_code_with_one_of_transformers_names_is_refused():
    model = random_family_model("llama3")
    model.__class__ = type("LlamaForCausalLM", (type(model),), {"__module__": "transformers_modules.mine"})
    with pytest.raises(UnsupportedError, match="not one of transformers' own classes"):
        plain_data(model)
