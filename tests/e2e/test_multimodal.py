"""Multimodal checkpoints serve text without their towers, and take LoRAs in each form of names."""

import json
import re
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.families import CASES, load_as_saved, random_lora
from tests.support.fine_tunes import FineTune
from tests.support.reference import Reference
from tests.support.server import Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.reading import read_config
from tokenwire_server.models import checkpoint

LOADED = "model.language_model"


def loaded(folder, *flags):
    return checkpoint.load_checkpoint(read_config(["--model", str(folder), "--device", "cpu", *flags], {}))


def trained(base, folder, **settings):
    model = random_lora(base, **settings)
    model.save_pretrained(folder)
    return FineTune(folder, [Reference(base, model).answer(CASES[0])], CASES[:1])


def rename(folder, decoder):
    """Make it an adapter of a class that has its decoder there."""
    path = folder / "adapter_model.safetensors"
    save_file({name.replace(LOADED, decoder): tensor for name, tensor in load_file(path).items()}, path)
    path = folder / "adapter_config.json"
    path.write_text(path.read_text().replace(LOADED, decoder))


@pytest.mark.parametrize("name", ["gemma4_e", "qwen2_5_vl"])
def test_no_tower_is_held_or_counted_and_the_logits_are_the_saving_classes(families, name, monkeypatch):
    counted = []
    monkeypatch.setattr(checkpoint, "check_fits_in_memory", lambda size, _: counted.append(size))
    model, whole = loaded(families[name].folder).model, load_as_saved(families[name].folder)
    text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    assert set(model.parameters()) == text
    assert counted == [sum(parameter.nbytes for parameter in text)]
    token_ids = torch.tensor([[50, model.config.image_token_id, 60, 70]])
    torch.testing.assert_close(model(token_ids).logits, whole(token_ids).logits, atol=1e-4, rtol=0)


def test_lora_on_a_tower_is_left_out_with_one_log_line(families, caplog):
    lora = families["qwen2_5_vl_lora"]
    with Server(lora.folder, "--backend", "generate") as server:
        lora.check(server.client.generate)
    assert len(re.findall(r"leaving out \d+ tensors .* such as model\.visual\.", caplog.text)) == 1


def test_an_adapter_that_is_only_on_a_tower_is_refused(families, tmp_path):
    base = families["qwen2_5_vl"].folder
    random_lora(base, target_modules=["qkv"]).save_pretrained(tmp_path)
    for arguments in ([tmp_path], [base, f"--adapter=a={tmp_path}"]):
        with pytest.raises(StartupError, match=r"only on modules that text does not pass through.*visual"):
            Server(*arguments)


@pytest.mark.parametrize("decoder", [LOADED, "language_model.model", "model.text_model", "model"])
def test_names_and_patterns_mean_what_they_did_in_training(families, tmp_path, decoder):
    lora = trained(
        families["qwen2_5_vl"].folder,
        tmp_path,
        target_modules=rf"{LOADED}.layers.\d.self_attn.[qv]_proj|.*qkv",
        exclude_modules=[f"{LOADED}.layers.1.self_attn.v_proj"],
        rank_pattern={f"^{LOADED}.layers.0.self_attn.q_proj": 2},
        alpha_pattern={f"{LOADED}.layers.1.self_attn.q_proj": 64},
    )
    rename(tmp_path, decoder)
    with Server(tmp_path, f"--adapter=a={tmp_path}", "--runner", "torch") as server:
        lora.check(server.client.generate)
        lora.check(partial(server.client.generate, adapter="a"))


def test_saved_modules_and_token_rows_are_renamed_too(families, tmp_path):
    lora = trained(
        families["qwen2_5_vl"].folder,
        tmp_path,
        target_modules=["q_proj"],
        modules_to_save=[f"{LOADED}.norm", "merger"],
        trainable_token_indices={f"{LOADED}.embed_tokens": list(range(60, 120))},
    )
    rename(tmp_path, "language_model.model")
    with Server(tmp_path, "--runner", "torch") as server:
        lora.check(server.client.generate)


def test_a_multimodal_adapter_fits_the_text_only_copy_of_its_base(families, tmp_path):
    whole = families["qwen3_5"].folder
    base = shutil.copytree(whole, tmp_path / "base")
    load_as_saved(whole, "AutoModelForCausalLM").save_pretrained(base, save_original_format=False)
    assert json.loads((base / "config.json").read_text())["model_type"] == "qwen3_5_text"
    lora = trained(whole, tmp_path / "lora")
    with Server(lora.folder, "--base-model", base) as server:
        lora.check(server.client.generate)
