"""Multimodal checkpoints serve text without their towers, and take LoRAs in each form of names."""

import json
import re
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, Gemma3nConfig, Gemma3nForConditionalGeneration

from tests.support.models.families import CASES, load_as_saved, random_family_model, random_lora
from tests.support.models.family_configs import FAMILIES
from tests.support.models.fine_tunes import FineTune, peft
from tests.support.models.reference import Reference
from tests.support.models.tokenizers import byte_level
from tests.support.runners import loaded_by_transformers
from tests.support.server import Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.hf import saved

LOADED = "model.language_model"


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
    monkeypatch.setattr(saved, "check_fits_in_memory", lambda size, _: counted.append(size))
    model, whole = loaded_by_transformers(families[name].folder), load_as_saved(families[name].folder)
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


def test_an_adapter_that_is_only_on_a_tower_is_refused_where_no_image_is_taken(families, tmp_path):
    base = families["qwen2_5_vl"].folder
    random_lora(base, target_modules=["qkv"]).save_pretrained(tmp_path)
    for arguments in ([tmp_path], [base, f"--adapter=a={tmp_path}"]):
        with pytest.raises(StartupError, match=r"only on modules that text does not pass through.*visual"):
            Server(*arguments, "--images=off")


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


@pytest.mark.parametrize(("name", "saved"), [("gemma3", "multi_modal_projector"), ("qwen2_5_vl", "merger")])
def test_an_adapter_that_saves_only_tower_modules_shares_its_base(families, tmp_path, name, saved):
    lora = trained(families[name].folder, tmp_path, target_modules=["q_proj"], modules_to_save=[saved])
    with Server(tmp_path, f"--adapter=a={tmp_path}", "--runner", "torch") as server:
        lora.check(server.client.generate)
        lora.check(partial(server.client.generate, adapter="a"))


def test_an_adapter_that_also_saves_a_text_module_does_not(families, tmp_path):
    base = families["qwen2_5_vl"].folder
    random_lora(base, target_modules=["q_proj"], modules_to_save=["merger", "norm"]).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="uses modules_to_save, so it cannot share its base"):
        Server(base, f"--adapter=a={tmp_path}", "--runner", "torch")


def test_a_multimodal_adapter_fits_the_text_only_copy_of_its_base(families, tmp_path):
    whole = families["qwen3_5"].folder
    base = shutil.copytree(whole, tmp_path / "base")
    load_as_saved(whole, "AutoModelForCausalLM").save_pretrained(base, save_original_format=False)
    assert json.loads((base / "config.json").read_text())["model_type"] == "qwen3_5_text"
    lora = trained(whole, tmp_path / "lora")
    with Server(lora.folder, "--base-model", base) as server:
        lora.check(server.client.generate)


def test_gemma_3n_needs_no_timm_and_keeps_the_embedders_that_text_passes_through(tmp_path, monkeypatch):
    text = FAMILIES["gemma3n_text"].settings
    first = text["vocab_size"] - 4
    audio = {"hidden_size": 64, "conf_num_hidden_layers": 1, "vocab_size": 2, "vocab_offset": first + 2}
    vision = {"hidden_size": 64, "vocab_size": 2, "vocab_offset": first}
    config = Gemma3nConfig(text_config=text, vision_config=vision, audio_config=audio)
    with monkeypatch.context() as patch:  # timm would build the vision tower
        build, tower = AutoModel.from_config, config.vision_config
        patch.setattr(
            AutoModel,
            "from_config",
            lambda config: torch.nn.Linear(2, 2) if config is tower else build(config),
        )
        whole = Gemma3nForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    model, token_ids = loaded_by_transformers(tmp_path), torch.tensor([[50, first, first + 3, 70]])
    assert not [name for name, _ in model.named_parameters() if "tower" in name]
    torch.testing.assert_close(model(token_ids).logits, whole(token_ids).logits, atol=1e-4, rtol=0)


def test_lora_on_the_key_projection_of_a_layer_that_shares_its_kv_is_left_out(families, tmp_path, caplog):
    # Early Gemma 4 classes had those projections, and never called them.
    lora = trained(families["gemma4_e"].folder, tmp_path, target_modules=r".*language_model.*k_proj")
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    last = len(FAMILIES["gemma4_e"].settings["text_config"]["layer_types"]) - 1
    spare = {name.replace(".0.", f".{last}."): t.clone() for name, t in tensors.items() if ".0." in name}
    assert not spare.keys() & tensors.keys()
    save_file(tensors | spare, tmp_path / "adapter_model.safetensors")
    with Server(tmp_path, "--backend", "generate") as server:
        lora.check(server.client.generate)
    assert "leaving out 2 tensors" in caplog.text


@pytest.mark.parametrize(("name", "rows"), [("gemma4_e", 260), ("gemma3n_text", 256)])
def test_added_tokens_get_the_mean_row_of_the_per_layer_table(tmp_path, name, rows):
    random_family_model(name, vocab_size_per_layer_input=rows).save_pretrained(tmp_path / "base")
    byte_level().save_pretrained(tmp_path / "base")
    model = load_as_saved(tmp_path / "base")
    saved = model.get_decoder().embed_tokens_per_layer.weight.detach().clone()
    size = len(model.get_input_embeddings().weight) + 4
    model.resize_token_embeddings(size, mean_resizing=False)
    settings = peft.LoraConfig(target_modules=r".*(language_model|^model)\.layers.*q_proj")
    peft.get_peft_model(model, settings).save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    table = loaded_by_transformers(tmp_path / "lora").get_decoder().embed_tokens_per_layer.weight
    torch.testing.assert_close(table, torch.cat([saved, saved.mean(dim=0).expand(size - rows, -1)]))
