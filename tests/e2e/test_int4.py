"""--quantize int4, and GPTQ, AWQ and compressed-tensors checkpoints, against the same values in float32."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checks import run_check
from tests.support.devices import PATHS
from tests.support.models.checkpoints import save_random
from tests.support.models.fine_tunes import CASES, FineTune, load, peft
from tests.support.models.int4 import edit_quantization, save_4_bit, save_w4a16
from tests.support.models.reference import Reference
from tests.support.runners import calibration_of, loaded_by_transformers
from tests.support.server import Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.settings import Config
from tokenwire_server.hf.quantized.packed_tensor import Int4Weight
from tokenwire_server.models.files import formats
from tokenwire_server.models.weights.quantize import quantize
from tokenwire_server.startup.deployment import deploy


def answers_of(model, folder):
    return FineTune(folder, [Reference(folder, model).answer(case) for case in CASES])


def check_with_a_lora(folder, dense, *flags, kind="int4", runner="native", **settings):
    """The base, a LoRA on it by name, and that LoRA as the model."""
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings)
    tuned = peft.get_peft_model(copy.deepcopy(dense), config).eval()
    tuned.save_pretrained(folder / "lora")
    base, lora = answers_of(dense, folder), answers_of(tuned, folder)
    with Server(folder, f"--adapter=a={folder / 'lora'}", *flags) as server:
        assert (server.client.info().quantization, server.client.info().runner) == (kind, runner)
        base.check(server.client.generate)
        lora.check(partial(server.client.generate, adapter="a"))
    with Server(folder / "lora", *flags) as server:
        lora.check(server.client.generate)


def rounded_model(folder):
    save_random(folder, "qwen2", tie_word_embeddings=True)
    dense, calibration = load(folder), calibration_of(folder)
    assert calibration.eight_bit
    for path, layer in dense.named_modules():
        if path.endswith("proj"):
            kind = "int8" if path in calibration.eight_bit else "int4"
            layer.weight.copy_(quantize(layer.weight, kind, calibration.importance[path]).dense())
    return dense


@pytest.mark.parametrize("path", PATHS)
def test_quantize_int4_on_every_path(tmp_path, path, caplog):
    flags, runner = ("--quantize", "int4", *PATHS[path]), "" if path == "generate" else path
    check_with_a_lora(tmp_path, rounded_model(tmp_path), *flags, runner=runner, use_dora=True)
    assert ("the quantized weights are dequantized" in caplog.text) == (path != "native")


@pytest.mark.parametrize(
    ("layout", "group", "act_order"),
    [
        ("gptq", 32, False),
        ("gptq", 16, True),
        ("gptq_v2", -1, False),
        ("gptq", 48, False),
        ("awq", 64, False),
    ],
)
def test_gptq_and_awq_stay_4_bit_and_take_a_lora(tmp_path, layout, group, act_order, monkeypatch):
    dense = save_4_bit(tmp_path, layout, group, act_order)
    monkeypatch.setattr(formats, "find_spec", lambda package: None)
    check_with_a_lora(tmp_path, dense, *PATHS["native"])
    model = loaded_by_transformers(tmp_path)
    assert isinstance(model.model.layers[1].mlp.down_proj.weight, Int4Weight)


def test_layers_that_order_one_input_differently_are_not_run_natively(tmp_path):
    save_4_bit(tmp_path, "gptq", act_order=True)
    tensors = load_file(tmp_path / "model.safetensors")
    groups = tensors["model.layers.1.self_attn.v_proj.g_idx"]
    pair = [int(groups.argmin()), int(groups.argmax())]
    groups[pair] = groups[pair[::-1]]
    save_file(tensors, tmp_path / "model.safetensors")
    with Server(tmp_path, "--device", "cpu", "--dtype", "bfloat16") as server:
        info = server.client.info()
    assert info.runner == "torch"
    assert "q_proj and a layer beside it have different act-orders" in info.backend_reason


def test_gptq_on_a_family_that_only_torch_runs(tmp_path):
    dense = save_4_bit(tmp_path, "gptq", act_order=True, model_type="gpt2")
    with Server(tmp_path, *PATHS["torch"]) as server:
        answers_of(dense, tmp_path).check(server.client.generate)


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({}, "int4"),
        ({"symmetric": False}, "int4"),
        ({"group": None}, "int4"),
        ({"bits": 8}, "compressed-tensors"),
    ],
)
def test_compressed_tensors(tmp_path, settings, kind, monkeypatch):
    dense = save_w4a16(tmp_path, pytest.importorskip("compressed_tensors"), **settings)
    if kind == "int4":
        monkeypatch.setattr(formats, "find_spec", lambda package: None)
    runner = "native" if kind == "int4" else "torch"
    check_with_a_lora(tmp_path, dense, *PATHS[runner], kind=kind, runner=runner)


def test_an_adapter_that_changes_its_base(tmp_path):
    tuned = peft.get_peft_model(
        save_4_bit(tmp_path, "awq"), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="olora")
    )
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            parameter.data.add_(0.1)
    tuned.save_pretrained(tmp_path / "lora")
    with Server(tmp_path / "lora", *PATHS["native"]) as server:
        answers_of(tuned.eval(), tmp_path).check(server.client.generate)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("runner", ["native", "torch"])
def test_check_passes_on_a_checkpoint_in_16_bits(tmp_path, dtype, runner, capsys):
    save_4_bit(tmp_path, "awq", dtype=dtype)
    assert run_check(Config(model=str(tmp_path), runner=runner)), capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_size": 64}, "do not fit its shape and a group size of 64"),
        ({"bits": 8}, "needs `pip install optimum gptqmodel`"),
        ({"checkpoint_format": "marlin"}, "needs `pip install optimum gptqmodel`"),
        ({"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "needs `pip install optimum gptqmodel`"),
        ({"rotation": "hadamard"}, "needs `pip install optimum gptqmodel`"),
    ],
)
def test_a_layout_that_we_would_misread_is_refused(tmp_path, settings, message, monkeypatch):
    save_4_bit(tmp_path, "gptq")
    edit_quantization(tmp_path, **settings)
    monkeypatch.setattr(formats, "find_spec", lambda package: None)
    with pytest.raises(StartupError, match=message):
        deploy(Config(model=str(tmp_path)))


def test_a_missing_tensor_is_named(tmp_path):
    save_4_bit(tmp_path, "awq")
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.qzeros"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"model\.layers\.1\.mlp\.up_proj.* lacks its qzeros"):
        deploy(Config(model=str(tmp_path)))


def test_act_order_without_its_order_is_refused(tmp_path):
    save_4_bit(tmp_path, "gptq", act_order=True)
    edit_quantization(tmp_path, desc_act=True)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({n: t for n, t in tensors.items() if "g_idx" not in n}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match="lacks its g_idx"):
        deploy(Config(model=str(tmp_path)))


def test_w4a16_with_a_note_of_sparsity_is_read_if_it_is_stored_dense(tmp_path, monkeypatch):
    dense = save_w4a16(tmp_path, pytest.importorskip("compressed_tensors"))
    monkeypatch.setattr(formats, "find_spec", lambda package: None)
    edit_quantization(tmp_path, sparsity_config={"format": "dense", "global_sparsity": 0.14})
    with Server(tmp_path, *PATHS["native"]) as server:
        answers_of(dense, tmp_path).check(server.client.generate)
    edit_quantization(tmp_path, sparsity_config={"format": "sparse-24-bitmask"})
    with pytest.raises(StartupError, match="pip install compressed-tensors"):
        deploy(Config(model=str(tmp_path)))


def test_a_width_that_int4_cannot_hold_is_named(tmp_path):
    save_random(tmp_path, "llama", intermediate_size=100)
    with pytest.raises(StartupError, match="multiples of 8, and one is 100"):
        deploy(Config(model=str(tmp_path), quantize="int4"))
