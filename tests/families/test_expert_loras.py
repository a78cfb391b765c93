"""LoRA on every family's experts, routers and mixers, against peft: by name, mixed and as the model."""

from functools import cache

import pytest
from transformers import BitsAndBytesConfig

from tests.families.test_native_families import round_experts
from tests.support.checks import run_check
from tests.support.models.expert_loras import (
    MIXERS,
    SETTINGS,
    STACKS,
    adapter_flags,
    answered,
    check_together,
    save_lora,
)
from tests.support.models.families import load_as_saved
from tests.support.models.family_table import NATIVE, ROW_OF
from tests.support.models.fine_tunes import QUANTIZATIONS, dequantize, peft
from tests.support.server import Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.reading import read_config
from tokenwire_server.startup import capacity

MIXTURES = [
    *("qwen3_moe", "qwen3_5_moe", "gemma4_moe", "gpt_oss", "glm4_moe", "granite4_hybrid", "nemotron_h"),
    *("deepseek_v3", "glm4_moe_lite", "qwen4_exp"),
]
NATIVE_MIXTURES = [name for name in MIXTURES if name in NATIVE]
PATHS = [
    *((name, "--runner=native") for name in NATIVE_MIXTURES),
    *((name, "--runner=torch") for name in MIXTURES if ROW_OF[name].path != "generate"),
    *((name, "--backend=generate") for name in MIXTURES),
]


@pytest.fixture(scope="module")
def loras(families, tmp_path_factory):
    @cache
    def build(name):
        base, root = families[name].folder, tmp_path_factory.mktemp(name)
        return {kind: save_lora(base, root / kind, **settings) for kind, settings in SETTINGS.items()}

    return build


@pytest.mark.parametrize(("name", "flag"), PATHS)
def test_named_adapters_mix_with_the_base(families, loras, name, flag):
    tunes = {"": families[name], **loras(name)}
    with Server(families[name].folder, flag, *adapter_flags(tunes)) as server:
        check_together(server, tunes)


@pytest.mark.parametrize("name", MIXTURES)
def test_as_the_model_it_takes_its_bases_path_and_shares_the_base(loras, name):
    tunes = {"": loras(name)["whole"], "other": loras(name)["patterns"]}
    with Server(tunes[""].folder, *adapter_flags(tunes)) as server:
        info = server.client.info()
        assert (info.runner or info.backend) == ROW_OF[name].path, info.backend_reason
        check_together(server, tunes)


def test_a_context_that_no_cache_can_hold_is_refused(loras, monkeypatch):
    monkeypatch.setattr(capacity, "available_memory", lambda: 2**19)
    tune = loras("qwen3_moe")["whole"]
    with pytest.raises(StartupError, match="change --kv-cache-bytes or --max-context"):
        Server(tune.folder, "--max-context=1024")


def test_a_parameter_that_only_peft_can_change_is_served_as_the_model_alone(families, tmp_path):
    base = families["gpt_oss"].folder
    tune = save_lora(base, tmp_path, target_parameters=[*STACKS, "gate_up_proj_bias"], target_modules=[])
    with Server(tune.folder) as server:
        assert "LoRA on model.layers.0.mlp.experts.gate_up_proj_bias" in server.client.info().backend_reason
        tune.check(server.client.generate)
    with pytest.raises(StartupError, match="serve it as the --model"):
        Server(base, *adapter_flags({"other": tune}))
    with pytest.raises(StartupError, match="no other can share it"):
        Server(tune.folder, *adapter_flags({"other": tune}))


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "nf4") for name in NATIVE_MIXTURES), ("gpt_oss", "int8")]
)
def test_on_quantized_experts(families, loras, name, kind):
    base, folder = families[name].folder, loras(name)["whole"].folder
    model = load_as_saved(base, quantization_config=BitsAndBytesConfig(**QUANTIZATIONS[kind]))
    round_experts(model, kind)
    dequantize(model).is_loaded_in_4bit = model.is_loaded_in_8bit = False
    tunes = {"": answered(base, base, model)}
    tunes["whole"] = answered(base, folder, peft.PeftModel.from_pretrained(model, folder))
    with Server(base, "--runner=native", "--quantize", kind, *adapter_flags(tunes)) as server:
        check_together(server, tunes)


@pytest.mark.parametrize("name", NATIVE_MIXTURES)
def test_in_bfloat16_it_passes_the_start_up_comparison(loras, name):
    with Server(loras(name)["whole"].folder, "--dtype=bfloat16") as server:
        info = server.client.info()
    assert (info.runner, info.dtype) == ("native", "bfloat16"), info.backend_reason


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_check_rounds_the_experts_under_pefts_lora(loras, name, capsys):
    flags = ["--model", str(loras(name)["whole"].folder), "--quantize=nf4", "--runner=native"]
    assert run_check(read_config([*flags, *adapter_flags({"first": loras(name)["first"]})], {})), (
        capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("qwen3_5_text", [*MIXERS, "out_proj"]),
        ("lfm2", ["conv.in_proj", "conv.out_proj"]),
        ("lfm3", ["conv.in_proj", "conv.out_proj"]),
        ("granite4_mamba", ["in_proj"]),
        ("nemotron_h_dense", ["in_proj"]),
    ],
)
def test_loras_on_the_mixers_alone_mix_on_the_native_runner(families, tmp_path, name, modules):
    base, tunes = families[name].folder, {"": families[name]}
    for kind, settings in {"lora": {"r": 20}, "dora": {"use_dora": True}}.items():
        tunes[kind] = save_lora(base, tmp_path / kind, target_modules=modules, **settings)
    with Server(base, "--runner=native", *adapter_flags(tunes)) as server:
        check_together(server, tunes)
