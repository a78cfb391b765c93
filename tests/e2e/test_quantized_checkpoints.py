"""Formats that need kernels from the hub, and bitsandbytes checkpoints that skip some layers."""

import sys

import pytest
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

from tests.support.devices import PATHS
from tests.support.models.checkpoints import save_random
from tests.support.models.families import load_as_saved
from tests.support.models.int4 import edit_quantization
from tests.support.models.tokenizers import byte_level
from tests.support.processes import run
from tests.support.server import Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.settings import Config
from tokenwire_server.models.weights import bnb
from tokenwire_server.startup.deployment import deploy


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
