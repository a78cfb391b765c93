"""An FP8 checkpoint and its adapters answer on every path as the dequantized model does in transformers."""

from functools import cache, partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checks import run_check
from tests.support.devices import PATHS
from tests.support.loads import CONTEXT, check_same_bits
from tests.support.models.families import CASES, random_lora
from tests.support.models.fine_tunes import ATTENTION, FineTune
from tests.support.models.fp8 import STATIC, blocks, load_plain, save_fp8
from tests.support.models.reference import Reference
from tests.support.runners import loaded_by_transformers, native_runner, random_updates
from tests.support.server import Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.api.request import Adapter
from tokenwire_server.config.reading import read_config
from tokenwire_server.models import gpu, placement

LORAS = {
    "all-linear": {},
    "dora": {"target_modules": ATTENTION, "use_dora": True},
    "saved head": {"target_modules": ATTENTION, "modules_to_save": ["lm_head"]},  # it takes the bridge
}


def fine_tune(folder, base, model):
    return FineTune(folder, [Reference(base, model).answer(CASES[0])], CASES[:1])


@pytest.fixture(scope="module")
def tunes(tmp_path_factory):
    base, plain = save_fp8(tmp_path_factory.mktemp("fp8"), "qwen3_moe", blocks(16, 64))
    tunes = {"base": fine_tune(base, base, load_plain(plain))}
    for name, settings in LORAS.items():
        model, folder = random_lora(plain, **settings), tmp_path_factory.mktemp("lora")
        model.peft_config["default"].base_model_name_or_path = str(base)
        model.save_pretrained(folder)
        tunes[name] = fine_tune(folder, base, model)
        assert tunes[name].answers != tunes["base"].answers
    return tunes


@pytest.mark.parametrize(
    ("name", "path"), [*((name, "native") for name in LORAS), ("all-linear", "torch"), ("dora", "generate")]
)
def test_an_adapter_on_it_answers_as_in_peft(tunes, name, path, caplog):
    with Server(tunes[name].folder, *PATHS[path]) as server:
        tunes[name].check(server.client.generate)
        assert server.client.info().quantization == "fp8"
    assert ("dequantized" in caplog.text) == (path == "generate")


def test_a_named_dora_sits_on_it(tunes):
    with Server(tunes["base"].folder, "--adapter", f"tuned={tunes['dora'].folder}") as server:
        tunes["dora"].check(partial(server.client.generate, adapter="tuned"))
        tunes["base"].check(server.client.generate)


@pytest.mark.parametrize("flags", ["--quantize fp8", "--quantize int8", "--quantize nf4"])
def test_check_passes(tunes, flags, capsys):
    config = read_config(["--model", str(tunes["dora"].folder), *PATHS["native"], *flags.split()], {})
    assert run_check(config), capsys.readouterr().out


def test_check_passes_in_bfloat16(tmp_path, capsys):
    """Without experts: in 16 bits, a random router's near-ties go either way."""
    folder, _ = save_fp8(tmp_path, "qwen3", blocks(128, 128))
    config = read_config(["--model", str(folder), *PATHS["native"], "--dtype", "bfloat16"], {})
    assert run_check(config), capsys.readouterr().out


def test_no_load_changes_a_bit(tunes):
    model = loaded_by_transformers(tunes["base"].folder, dtype="bfloat16")
    runner = (runner_with := cache(partial(native_runner, model, CONTEXT)))(1)
    torch.manual_seed(0)
    check_same_bits(runner_with, [None, Adapter(1, runner.prepare(random_updates(runner.layers(), 3)))])


@pytest.mark.parametrize(
    ("family", "settings"), [("ministral3", STATIC), ("deepseek_v3", STATIC), ("qwen3", blocks(16, 16))]
)
def test_only_what_we_do_not_read_is_dequantized(family, settings, tmp_path, caplog):
    folder, plain = save_fp8(tmp_path, family, settings)
    with Server(folder) as server:
        fine_tune(folder, folder, load_plain(plain)).check(server.client.generate)
    assert ("dequantized" in caplog.text) == (family != "ministral3")


def test_a_card_with_fp8_fetches_no_kernel_even_if_it_may(tmp_path, monkeypatch):
    def note_options(*_, quantization_config, **__):
        raise StartupError(f"dequantize: {quantization_config.dequantize}")

    folder, _ = save_fp8(tmp_path, "qwen3", blocks(16, 16))
    monkeypatch.setattr(placement, "device_map", lambda device: "cuda:0")
    monkeypatch.setattr(gpu, "has_fp8", lambda device: True)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", note_options)
    with pytest.raises(StartupError, match="dequantize: True"):
        Server(folder, "--trust-remote-code")


def test_quantize_fp8_is_refused_where_it_has_no_kernel(checkpoints, monkeypatch):
    with pytest.raises(StartupError, match="--quantize fp8 needs a GPU with FP8 tensor cores"):
        Server(checkpoints["llama"], "--quantize", "fp8", "--device", "cpu")
    monkeypatch.setattr(gpu, "has_fp8", lambda device: True)
    with pytest.raises(StartupError, match="--quantize fp8 has no kernels for gpt2"):
        Server(checkpoints["gpt2"], "--quantize", "fp8")
