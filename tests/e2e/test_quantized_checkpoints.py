"""FP8 checkpoints, and those of bitsandbytes that leave some layers unquantized."""

import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from tests.support.devices import PATHS
from tests.support.models.checkpoints import save_random
from tests.support.models.families import load_as_saved
from tests.support.models.fine_tunes import CASES, FineTune, load
from tests.support.models.int4 import edit_quantization
from tests.support.models.reference import Reference
from tests.support.models.tokenizers import byte_level
from tests.support.processes import run, server_process
from tests.support.server import Server
from tokenwire import Client
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.settings import Config
from tokenwire_server.hf import footprint
from tokenwire_server.models import placement
from tokenwire_server.models.weights import bnb
from tokenwire_server.startup.deployment import deploy

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}


def save_fp8(folder):
    """Save a model in block FP8, and return it with the same values in float32."""
    save_random(folder, "llama")
    dense, tensors = load(folder), load_file(folder / "model.safetensors")
    for name, weight in dense.named_parameters():
        if name.endswith("proj.weight"):
            scales = (0.5 + torch.rand(len(weight) // 32, weight.shape[1] // 32)) / 100
            spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
            tensors[name], tensors[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            weight.copy_(tensors[name].float() * spread)
    save_file(tensors, folder / "model.safetensors")
    edit_quantization(folder, **FP8)
    return dense


def test_fp8_is_served_with_its_own_values_and_a_log_without_progress_bars(tmp_path, monkeypatch):
    dense = save_fp8(tmp_path)
    answers = FineTune(tmp_path, [Reference(tmp_path, dense).answer(case) for case in CASES])
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS")
    with server_process(tmp_path) as server, Client(server.address) as client:
        answers.check(client.generate)
        assert "the FP8 weights are dequantized" in server.log
        assert "%|" not in server.log


@pytest.mark.parametrize("trusted", [False, True])
def test_fp8_stays_fp8_on_a_new_card_only_if_code_from_the_hub_may_run(tmp_path, monkeypatch, trusted):
    def note_options(*_, quantization_config=None, **__):
        raise StartupError(f"dequantize: {bool(quantization_config and quantization_config.dequantize)}")

    save_fp8(tmp_path)
    monkeypatch.setattr(placement, "device_map", lambda device: "cuda:0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", note_options)
    with pytest.raises(StartupError, match=f"dequantize: {not trusted}"):
        deploy(Config(str(tmp_path), trust_remote_code=trusted))


def test_a_format_that_only_a_hub_kernel_runs_needs_trust(tmp_path):
    save_random(tmp_path, "llama")
    edit_quantization(tmp_path, quant_method="fbgemm_fp8")
    with pytest.raises(StartupError, match="fetches from the hub and runs; give --trust-remote-code"):
        deploy(Config(str(tmp_path)))


def test_the_engine_process_can_fetch_no_kernel(fine_tunes):
    script = f"""
from tokenwire_server.engine_main import Config, load
load(Config({str(fine_tunes["nf4"].folder)!r}, backend="generate")).backend.close()
from transformers.integrations.hub_kernels import is_kernels_available
print(is_kernels_available())
import kernels
"""
    result = run(sys.executable, "-c", script)
    assert result.stdout == "False\n", result.stderr
    assert "import of kernels halted" in result.stderr


def test_fp8_on_a_cpu_is_sized_as_it_will_be_held(tmp_path, monkeypatch):
    sizes = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = AutoConfig.for_model("qwen3", **sizes, **heads, dtype="bfloat16", quantization_config=FP8)
    config.save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    monkeypatch.setattr(footprint, "available_memory", lambda: 32 * 2**30)
    with pytest.raises(StartupError, match=r"need at least 61\.0 GiB.*give it more$"):
        deploy(Config(str(tmp_path), device="cpu"))


def save_dynamic(base, folder, bits):
    """Gemma 3 as unsloth saved it: some layers are skipped, under the names of transformers 4."""
    bnb.bitsandbytes()
    skipped = [
        "lm_head",
        "model.multi_modal_projector",
        "model.vision_tower",
        "model.language_model.layers.0.mlp",
    ]
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_skip_modules=skipped)
    type(load_as_saved(base)).from_pretrained(
        base, quantization_config=settings, device_map="cpu"
    ).save_pretrained(folder)
    byte_level().save_pretrained(folder)
    older = [
        "language_model.lm_head",
        "multi_modal_projector",
        "vision_tower",
        "language_model.model.layers.0.mlp",
    ]
    return lambda: edit_quantization(folder, llm_int8_skip_modules=older)


@pytest.mark.parametrize(("bits", "path"), [(4, "native"), (4, "torch"), (8, "generate")])
def test_skipped_layers_are_found_whatever_the_config_calls_them(families, tmp_path, bits, path):
    def answer():
        with Server(tmp_path, *PATHS[path]) as server:
            return server.client.generate("Hello", temperature=0, max_new_tokens=4, top_logprobs=2).logprobs

    rename = save_dynamic(families["gemma3"].folder, tmp_path, bits)
    expected = answer()
    rename()
    assert answer() == expected


def test_codes_without_their_scales_are_refused(families, tmp_path):
    save_dynamic(families["gemma3"].folder, tmp_path, 4)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(
        {n: t for n, t in tensors.items() if "1.mlp.up_proj.weight." not in n}, tmp_path / "model.safetensors"
    )
    with pytest.raises(StartupError, match="up_proj is saved as quantized codes, without their scales"):
        deploy(Config(str(tmp_path), device="cpu"))
