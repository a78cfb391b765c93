"""Each family on its patches against transformers, and each patch's fallback, by injecting its fault."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import transformers
from packaging.version import Version
from transformers import AutoModelForCausalLM, modeling_utils

from tests.gpu.test_engine import AT_FULL_SPEED, count_replays
from tests.gpu.test_fallbacks import DIFFERS, KERNELS, PLAIN, raising
from tests.support.devices import DEVICE
from tests.support.engines import backend_for
from tests.support.models.families import random_family_model
from tests.support.models.reference import Reference
from tests.support.models.tokenizers import byte_level
from tests.support.runners import paged_logits, random_sequences, random_updates, stock_logits, worst_error
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.config.reading import read_config
from tokenwire_server.hf.checkpoint import load_checkpoint
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.runners.torch.kernels import activation, attention, recurrence, rope, self_test
from tokenwire_server.runners.torch.kernels.linear import experts
from tokenwire_server.runners.torch.kernels.residual import Residual
from tokenwire_server.runners.torch.patches import layers, projections
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.startup.gpu import memory

FUSED, EXPERTS, RECURRENCE = "fused layers", "expert kernel", "recurrence kernels"
ALL = {"FusedLayer", "FusedAttention", "FusedMlp"}
# One family for each way in which they differ: the patches that it takes, and what of it is fused.
FAMILIES = {
    "qwen2": ([FUSED], ALL),
    "qwen2_5_vl": ([FUSED], ALL),
    "gemma3": ([FUSED], ALL),
    "gemma4_e": ([FUSED], {"FusedMlp"}),
    "gemma4_moe": ([EXPERTS, FUSED], {"FusedMlp"}),
    "phi4_mini": ([FUSED], ALL),
    "smollm3": ([FUSED], ALL),
    "olmo3": ([FUSED], ALL - {"FusedAttention"}),
    "ministral3_text": ([FUSED], ALL - {"FusedAttention"}),
    "granite": ([FUSED], ALL),
    "glm4": ([FUSED], ALL),
    "glm4_moe": ([EXPERTS, FUSED], ALL),
    "gpt_oss": ([EXPERTS, FUSED], ALL - {"FusedMlp"}),
    "deepseek_v3": ([EXPERTS], set()),
    "qwen3_5_text": ([RECURRENCE, FUSED], ALL - {"FusedAttention"}),
    "granite4_hybrid": ([EXPERTS, RECURRENCE, FUSED], ALL - {"FusedLayer"}),
    "lfm2": ([RECURRENCE, FUSED], ALL),
    "nemotron_h": ([EXPERTS, RECURRENCE, FUSED], ALL - {"FusedMlp"}),
}
# transformers 5.17 has no LFM3, passes LFM2's convolution none of our arguments, limits Nemotron-H's time
# steps, and uploads a constant in each of Gemma 3n's passes.
TOO_NEW = (
    {"lfm2", "lfm3", "nemotron_h", "nemotron_h_dense", "gemma3n_text"}
    if Version(transformers.__version__) < Version("5.27")
    else set()
)
FAMILIES = {name: row for name, row in FAMILIES.items() if name not in TOO_NEW}
SEQUENCES = [[20 + token for token in tokens] for tokens in random_sequences([4, 1], 200)]  # all are text


def fused_parts(model):
    return {type(module.forward).__name__ for module in model.modules()} & ALL


def on_kernels(model, monkeypatch):
    monkeypatch.setattr(self_test, "self_test", lambda *_: None)  # other tests are for attention
    runner = TorchRunner(model.to(DEVICE), AdapterHooks(model))
    runner.allocate(2, 4)
    runner.use_kernels(8)
    return runner


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_on_its_patches_equals_transformers(name, monkeypatch):
    model = random_family_model(name)
    expected = stock_logits(model, SEQUENCES)
    runner = on_kernels(model, monkeypatch)
    with ExitStack() as undo:
        for patch in (patches := runner.patches()):
            patch.install(undo)
        assert ([patch.name for patch in patches], fused_parts(model)) == FAMILIES[name]
        assert worst_error(paged_logits(runner, SEQUENCES, 0), expected) < 2e-4
    assert not fused_parts(model)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma4_moe", {"layer_types": ["full_attention"], "global_head_dim": 512}),
        ("gpt_oss", {"layer_types": ["sliding_attention"]}),
        ("deepseek_v3", {"first_k_dense_replace": 0}),
        ("granite4_hybrid", {"layer_types": ["linear_attention", "full_attention"]}),
    ],
    ids=["wide heads", "sinks", "values of another size", "mamba 2"],
)
def test_a_current_model_with_experts_decodes_in_a_graph(name, settings, tmp_path, monkeypatch):
    model = random_family_model(name, num_hidden_layers=len(settings.get("layer_types", [0])), **settings)
    model.save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    answer = Reference(tmp_path, model).answer({"prompt": "Hi"})
    monkeypatch.setattr(memory, "run_largest_steps", lambda *_: None)
    with backend_for(tmp_path, "--runner", "torch", "--max-running", 2, "--max-context", 6) as backend:
        assert backend.reason == f"{AT_FULL_SPEED}, which matches the stock model"
        replays = count_replays(backend.backend.runner)
        backend.check((answer, None), new_tokens=3)
    assert replays == [(1, False)] * 2


def test_joined_layers_take_their_adapters_and_hold_no_weight_twice(monkeypatch):
    model = random_family_model("qwen2", num_hidden_layers=1)
    runner = on_kernels(model, monkeypatch)
    adapters = [runner.prepare(random_updates(runner.layers(), rank)) for rank in (3, 4)]
    with ExitStack() as undo:
        runner.patches()[0].install(undo)
        fused = paged_logits(runner, SEQUENCES, 0, adapters)
        mlp = model.model.layers[0].mlp
        weights = (
            mlp.gate_proj.weight,
            mlp.up_proj.weight,
            mlp.forward.projections.product.keywords["weight"],
        )
        assert len({weight.untyped_storage().data_ptr() for weight in weights}) == 1
    runner.use_plain_torch()
    assert worst_error(fused, paged_logits(runner, SEQUENCES, 0, adapters)) < 2e-4


def a_little_wrong(owner, name):
    def spoil(patch):
        right = getattr(owner, name)

        def wrong(*given):
            result = right(*given)
            return (1.01 * result[0], result[1]) if isinstance(result, tuple) else 1.01 * result

        patch.setattr(owner, name, wrong)

    spoil.__name__ = f"wrong_{name}"
    return spoil


@pytest.mark.parametrize(
    ("inject", "family", "kernel"),
    [
        (a_little_wrong(Residual, "__call__"), "qwen3", "residual"),
        (a_little_wrong(activation, "gated"), "qwen3", "activation"),
        (a_little_wrong(rope, "rotate_and_write"), "qwen3", "rope"),
        (a_little_wrong(recurrence, "convolve"), "qwen3_5_text", "convolution"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_self_test_finds_an_error_that_16_bit_logits_would_hide(inject, family, kernel, monkeypatch):
    runner = on_kernels(random_family_model(family), monkeypatch)
    inject(monkeypatch)
    with ExitStack() as undo, pytest.raises(UnsupportedError, match=f"the {kernel} kernels differ"):
        runner.patches()[0].install(undo)


@pytest.fixture(scope="module")
def with_all_three(tmp_path_factory):
    """A hybrid with experts, and its answer."""
    folder = tmp_path_factory.mktemp("hybrid")
    settings = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    (model := random_family_model("qwen3_5_moe", **settings)).save_pretrained(folder)
    byte_level().save_pretrained(folder)
    return folder, Reference(folder, model).answer({"prompt": "Hi"})


def fusion_that_only_the_model_shows_wrong(patch):
    read = layers.read_norm
    patch.setattr(layers, "read_norm", lambda model, norm: norm and read(model, replace(norm, offset=0)))


def no_room_to_join(patch):
    patch.setattr(projections, "_gather", raising("CUDA out of memory"))


def attention_that_only_the_model_shows_wrong(patch):
    decode = attention.decode
    patch.setattr(attention, "decode", lambda query, *rest: decode(-query, *rest))


@pytest.mark.parametrize(
    ("inject", "path", "fallback"),
    [
        (a_little_wrong(experts, "grouped_linear"), KERNELS, f"{EXPERTS}, because the expert kernels differ"),
        (a_little_wrong(recurrence, "scan"), KERNELS, f"{RECURRENCE}, because the recurrence kernels differ"),
        (fusion_that_only_the_model_shows_wrong, KERNELS, f"{FUSED}, {DIFFERS}"),
        (no_room_to_join, KERNELS, f"{FUSED}, because it raised RuntimeError('CUDA out of memory')"),
        (attention_that_only_the_model_shows_wrong, PLAIN, f"Triton kernels, {DIFFERS}"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_costs_its_own_patch_and_no_other(
    with_all_three, monkeypatch, caplog, inject, path, fallback
):
    inject(monkeypatch)
    monkeypatch.setattr(self_test, "self_test", lambda *_: None)
    monkeypatch.setattr(memory, "run_largest_steps", lambda *_: None)
    flags = ("--max-running", 1, "--max-context", 6, "--cuda-graphs", "off")
    with backend_for(with_all_three[0], *flags) as backend:
        assert backend.reason.startswith(path), backend.reason
        assert f"; no {fallback}" in backend.reason
        assert backend.reason.count("; no ") == 1
        assert fallback in caplog.text
        assert bool(fused_parts(backend.backend.runner._model)) == fallback.startswith((EXPERTS, RECURRENCE))
        backend.check((with_all_three[1], None), new_tokens=3)


def test_transformers_reserves_no_one_block_for_all_weights(checkpoints, monkeypatch):
    monkeypatch.setattr(modeling_utils, "caching_allocator_warmup", warm_up := raising("one block"))
    with pytest.raises(RuntimeError, match="one block"):
        AutoModelForCausalLM.from_pretrained(checkpoints["llama"], device_map=DEVICE)
    load_checkpoint(read_config(["--model", str(checkpoints["llama"]), "--device", DEVICE], {}))
    assert modeling_utils.caching_allocator_warmup is warm_up
