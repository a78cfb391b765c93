"""The torch runner in plain torch, on our decoder or on transformers' class, against eager attention."""

import numpy as np
import pytest
import torch

from tests.support.models.checkpoints import GEMMA2, random_model
from tests.support.models.families import random_family_model
from tests.support.runners import paged_logits, random_sequences, reference_logits, torch_runner, worst_error
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.hf.backends import onednn_linears
from tokenwire_server.hf.backends.batched import BatchedModel
from tokenwire_server.models.families import family_of
from tokenwire_server.runners.torch import attention, recurrence
from tokenwire_server.runners.torch.runner import TorchRunner

EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
MODELS = {
    "llama": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "phi3": {},
    "gemma2": GEMMA2,
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mistral": {"sliding_window": 21},
    # It tells its window to the mask alone.
    "qwen2_moe": {**EXPERTS, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2},
    # It has attention sinks.
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9},
}
SEQUENCES = random_sequences([300, 70, 33, 16, 1])


def make_runner(model, block_count):
    runner = torch_runner(model) if family_of(model.config) else TorchRunner(BatchedModel(model))
    runner.allocate(block_count, 2 * block_count)
    with torch.inference_mode():
        for layer in (*runner._cache.layers.values(), runner._cache.states.values()):
            for tensor in layer:
                tensor.fill_(torch.nan)
    return runner


@pytest.mark.parametrize("model_type", MODELS)
def test_logits_equal_transformers(model_type):
    model = random_model(model_type, max_position_embeddings=512, **MODELS[model_type])
    expected = reference_logits(model, SEQUENCES)
    assert worst_error(paged_logits(make_runner(model, 29), SEQUENCES, 1), expected) < 2e-4


def test_attention_is_one_call_a_layer_however_many_sequences_decode(monkeypatch):
    runner = make_runner(random_model("llama"), 40)
    batch_sizes = []
    original = attention.scaled_dot_product_attention
    monkeypatch.setattr(
        attention,
        "scaled_dot_product_attention",
        lambda q, *a, **k: batch_sizes.append(len(q)) or original(q, *a, **k),
    )
    runner.run(Batch.of([Span([5], block % 16, [block], 1) for block in range(40)]))
    assert batch_sizes == [40, 40]


@pytest.mark.parametrize("name", ["qwen3_5", "lfm3", "granite4_hybrid", "nemotron_h"])
def test_a_hybrids_logits_equal_transformers(name):
    model = random_family_model(name)
    expected = reference_logits(model, SEQUENCES)
    runner = make_runner(model, 29)
    assert worst_error(paged_logits(runner, SEQUENCES, 1), expected) < 1e-3
    # Two chunks of the scan, with the second sequence's padding in the later one.
    spans = [
        Span(SEQUENCES[0][:100], 0, range(7), 1),
        Span(SEQUENCES[1], 0, range(7, 12), 1, None, 0, (2, 3)),
    ]
    np.testing.assert_allclose(
        runner.run(Batch.of(spans)).fetch(), [expected[0][99], expected[1][-1]], atol=3e-3
    )


def test_a_recurrence_is_one_call_a_layer_however_many_sequences_decode(monkeypatch):
    runner = make_runner(model := random_family_model("qwen3_5_text"), 40)
    sizes, scan = [], recurrence.scan
    monkeypatch.setattr(recurrence, "scan", lambda *args: sizes.append(len(args[2])) or scan(*args))
    runner.run(Batch.of([Span([5], n % 16, [n], 1, None, 0, (2 * n, 2 * n + 1)) for n in range(40)]))
    assert sizes == [40] * model.config.layer_types.count("linear_attention")


def test_a_group_that_would_take_too_much_memory_is_split(monkeypatch):
    monkeypatch.setattr(attention, "_GROUP_TOKENS", 300)
    model = random_model("llama", max_position_embeddings=512)
    expected = reference_logits(model, SEQUENCES)
    assert worst_error(paged_logits(make_runner(model, 29), SEQUENCES, 2), expected) < 2e-4


def test_a_class_with_sinks_and_a_softcap_runs_on_our_attention():
    for model_type in ("gpt_oss", "gemma2"):
        model = random_model(model_type, max_position_embeddings=512, **MODELS[model_type])
        expected, runner = reference_logits(model, SEQUENCES), TorchRunner(BatchedModel(model))
        runner.allocate(29)
        assert worst_error(paged_logits(runner, SEQUENCES, 1), expected) < 2e-4


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "qwen2_moe"])
def test_a_class_gives_the_same_logits_on_onednn(model_type, monkeypatch):
    monkeypatch.setattr(onednn_linears.onednn, "is_mkl_slow", lambda: True)
    model = random_model(model_type, max_position_embeddings=512, **MODELS[model_type])
    expected = reference_logits(model, SEQUENCES)
    weights = {name: weight.clone() for name, weight in model.named_parameters()}
    onednn_linears.use_onednn(model)
    assert all(torch.equal(weight, weights[name]) for name, weight in model.named_parameters())
    monkeypatch.setattr(torch.nn.Linear, "forward", None)
    assert worst_error(paged_logits(make_runner(model, 29), SEQUENCES, 1), expected) < 2e-4
