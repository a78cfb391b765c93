"""The folders that people end up with, and where each part is found."""

import json
import os
import shutil
import socket

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers.processors import TemplateProcessing

from tests.support.models.fine_tunes import CASES, PROJECTIONS, load, peft
from tests.support.models.tokenizers import byte_level, sentencepiece
from tests.support.server import Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.settings import Config
from tokenwire_server.hf import checkpoint


@pytest.fixture
def adapter(fine_tunes, tmp_path):
    return shutil.copytree(fine_tunes["lora"].folder, tmp_path / "run" / "checkpoint-500")


def record_base(adapter, base):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base}))


def assert_serves(fine_tune, *arguments):
    with Server(*arguments) as server:
        fine_tune.check(server.client.generate)


def rewrite(adapter, rename=lambda name: name, **settings):
    weights, config = adapter / "adapter_model.safetensors", adapter / "adapter_config.json"
    save_file({rename(name): tensor.clone() for name, tensor in load_file(weights).items()}, weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


@pytest.mark.parametrize(
    ("old", "new"), [(".weight", ".default.weight"), ("model.layers", "backbone.layers")]
)
def test_a_lora_under_other_names_is_still_batched(fine_tunes, adapter, old, new):
    rewrite(adapter, lambda name: name.replace(old, new))
    assert_serves(fine_tunes["lora"], adapter, "--backend", "batching")


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        (None, "match no layer of the base"),
        ([*PROJECTIONS, "embed_tokens"], "no tensors for model.embed_tokens"),
    ],
)
def test_a_lora_whose_targets_disagree_with_its_tensors_is_refused(adapter, targets, cause):
    """Without targets peft takes the family's own, which are q_proj and v_proj."""
    rewrite(adapter, target_modules=targets)
    with pytest.raises(StartupError, match=cause):
        Server(adapter)


def test_a_merged_model_saved_over_its_adapter_has_it_once(fine_tunes, adapter):
    merged = peft.PeftModel.from_pretrained(load(fine_tunes["llama"].folder), adapter).merge_and_unload()
    merged.save_pretrained(adapter)
    assert_serves(fine_tunes["lora"], adapter)


@pytest.mark.parametrize("recorded", ["/gone", "../checkpoint-500", None])
def test_a_model_that_may_or_may_not_have_its_adapter_merged_is_refused(fine_tunes, adapter, recorded):
    shutil.copytree(fine_tunes["llama"].folder, adapter, dirs_exist_ok=True)
    record_base(adapter, recorded)
    with pytest.raises(StartupError, match=r"remove adapter_config\.json; if not, .* --base-model"):
        Server(adapter)
    assert_serves(fine_tunes["lora"], adapter, "--base-model", adapter)


def test_an_adapter_in_the_folder_of_a_given_base_is_left_out(fine_tunes, adapter):
    shutil.copytree(fine_tunes["llama"].folder, adapter, dirs_exist_ok=True)
    assert_serves(fine_tunes["dora"], fine_tunes["dora"].folder, "--base-model", adapter)


def test_a_config_without_weights_does_not_make_the_folder_a_base(fine_tunes, adapter):
    shutil.copy(fine_tunes["llama"].folder / "config.json", adapter)
    assert_serves(fine_tunes["lora"], adapter)


def test_a_base_recorded_relative_to_the_adapter(fine_tunes, adapter):
    record_base(adapter, os.path.relpath(fine_tunes["llama"].folder, adapter))
    assert_serves(fine_tunes["lora"], adapter)


@pytest.mark.parametrize("recorded", ["/content/drive/base", "./base", None])
def test_a_base_that_is_gone_is_named_without_asking_the_hub(fine_tunes, adapter, monkeypatch, recorded):
    record_base(adapter, recorded)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("the hub was asked"))
    with pytest.raises(StartupError, match="--base-model") as caught:
        Server(adapter)
    assert (recorded or "records no base") in str(caught.value)
    assert_serves(fine_tunes["lora"], adapter, "--base-model", fine_tunes["llama"].folder)


@pytest.mark.parametrize("name", ["new_tokens", "llama"])
def test_a_trainer_checkpoint_finds_the_tokenizer_in_the_folder_above(fine_tunes, tmp_path, name):
    folder = shutil.copytree(fine_tunes[name].folder, tmp_path / "checkpoint-20")
    for file in (*folder.glob("tokenizer*"), folder / "chat_template.jinja"):
        file.rename(tmp_path / file.name)
    (folder / "trainer_state.json").write_text("{}")
    for file in ("optimizer.pt", "training_args.bin", "rng_state.pth"):
        (folder / file).write_bytes(b"never read")
    assert_serves(fine_tunes[name], folder)
    with pytest.raises(StartupError, match="give one of the folders in it: checkpoint-20"):
        Server(tmp_path)


@pytest.mark.parametrize("holds_base", [False, True])
@pytest.mark.parametrize("above", ["equal", "extended", "template only", "unrelated", "broken"])
def test_the_folder_above_an_adapter_counts_if_it_fits_the_base(
    fine_tunes, adapter, caplog, above, holds_base
):
    base = fine_tunes["llama"].folder
    if holds_base:
        base = shutil.copytree(base, adapter, dirs_exist_ok=True)
    if above != "template only":
        tokenizer = sentencepiece() if above == "unrelated" else byte_level()
        tokenizer.add_tokens(["<new>"] if above == "extended" else [])
        tokenizer.save_pretrained(adapter.parent)
    if above == "broken":
        (adapter.parent / "tokenizer.json").write_text("{}")
    (adapter.parent / "chat_template.jinja").write_text("tuned")
    (adapter.parent / "generation_config.json").write_text('{"eos_token_id": 77}')
    found = checkpoint.Checkpoint(
        Config(str(adapter), base_model=str(base), device="cpu")
    ).metadata.generation
    fits = above not in ("unrelated", "broken")
    assert (77 in found.end_ids, caplog.text.count("the folder above the adapter")) == (fits, not fits)
    assert (found.chat_template == "tuned") == (fits and not holds_base)
    supplies = above in ("equal", "extended") and not holds_base
    assert found.origins.tokenizer == str(adapter.parent if supplies else base)


def test_a_named_adapter_skips_an_unrelated_tokenizer_above_it(fine_tunes, adapter):
    sentencepiece().save_pretrained(adapter.parent)
    with Server(fine_tunes["llama"].folder, f"--adapter=a={adapter}") as server:
        fine_tunes["lora"].check(lambda **case: server.client.generate(**case, adapter="a"))


def test_a_full_model_without_a_tokenizer_takes_its_bases(fine_tunes, tmp_path):
    ignored = shutil.ignore_patterns("tokenizer*", "chat_template*")
    folder = shutil.copytree(fine_tunes["llama"].folder, tmp_path / "model", ignore=ignored)
    with pytest.raises(StartupError, match=r"has no tokenizer.*--base-model"):
        Server(folder)
    assert_serves(fine_tunes["llama"], folder, "--base-model", fine_tunes["qwen2"].folder)


def test_the_adapters_end_token_and_the_bases_both_end_a_reply(fine_tunes, adapter):
    for file in fine_tunes["llama"].folder.glob("tokenizer*"):
        (adapter / file.name).write_text(file.read_text())
    settings = json.loads((adapter / "tokenizer_config.json").read_text())
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "<|end|>"}))
    first = fine_tunes["lora"].answers[0].token_ids[0]
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": first}))
    with Server(adapter) as server:
        info = server.client.info()
        assert (set(info.eos_token_ids), info.has_chat_template) == ({1, 3, first}, True)
        assert server.client.generate(**CASES[0], temperature=0).token_ids == (first,)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("name", "safe", "pickled"),
    [
        ("lora", "adapter_model.safetensors", "adapter_model.bin"),
        ("llama", "model.safetensors", "pytorch_model.bin"),
    ],
)
def test_pickled_weights_load_but_run_no_code(fine_tunes, tmp_path, name, safe, pickled):
    folder = shutil.copytree(fine_tunes[name].folder, tmp_path / "model")
    torch.save(load_file(folder / safe), folder / pickled)
    (folder / safe).unlink()
    assert_serves(fine_tunes[name], folder)
    torch.save({"weight": Trap(tmp_path / "sprung")}, folder / pickled)
    with pytest.raises(StartupError, match="cannot load"):
        Server(folder)
    assert not (tmp_path / "sprung").exists()


def test_remote_code_runs_when_asked_for(fine_tunes, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(fine_tunes["llama"].folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "mine", "auto_map": classes}))
    (folder / "mine.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'mine'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    assert_serves(fine_tunes["llama"], folder, "--trust-remote-code")


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """Puts a folder in an otherwise empty hub cache, with the network off."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("the hub was asked"))

    def cache(folder, hub_id):
        repository = tmp_path / "hub" / f"models--{hub_id.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("a" * 40)
        assert snapshot_download(hub_id)

    return cache


def test_hub_ids_work_offline_from_the_cache(fine_tunes, adapter, offline_hub):
    record_base(adapter, "our-team/base")
    offline_hub(adapter, "our-team/tuned")
    with pytest.raises(StartupError, match=r"--base-model.*'our-team/base'.*not in the local cache"):
        Server("our-team/tuned")
    offline_hub(fine_tunes["llama"].folder, "our-team/base")
    assert_serves(fine_tunes["lora"], "our-team/tuned")
    with Server("our-team/base", "--adapter", "a=our-team/tuned") as server:
        fine_tunes["lora"].check(lambda **case: server.client.generate(**case, adapter="a"))


def test_quantizing_twice_is_refused(fine_tunes):
    with pytest.raises(StartupError, match="--quantize int8 cannot apply to weights that were saved as nf4"):
        Server(fine_tunes["nf4"].folder, "--quantize", "int8")


def test_weights_beside_an_adapter_on_the_hub_are_not_its_base(fine_tunes, adapter, offline_hub):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(fine_tunes["resized"].folder / name, adapter)
    offline_hub(adapter, "our-team/both")
    assert_serves(fine_tunes["lora"], "our-team/both")


def test_a_base_that_is_recorded_by_hub_id_is_checked_or_warned_of(fine_tunes, adapter, offline_hub, caplog):
    record_base(adapter, "our-team/other")
    assert_serves(fine_tunes["lora"], adapter, "--base-model", fine_tunes["llama"].folder)
    assert "'our-team/other', and cannot be verified" in caplog.text
    offline_hub(fine_tunes["mistral"].folder, "our-team/other")
    with pytest.raises(StartupError, match="trained on a mistral model"):
        Server(adapter, "--base-model", fine_tunes["llama"].folder)


def test_a_named_adapter_finds_its_parts_by_the_same_rule_and_takes_none_from_the_served(fine_tunes, adapter):
    (adapter / "trainer_state.json").write_text("{}")
    tokenizer = byte_level(chat_template="{{ messages[0].content }}{{ eos_token }}")
    tokenizer.eos_token = "<|end|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<|turn|> $A", special_tokens=[("<|turn|>", 2)]
    )
    tokenizer.save_pretrained(adapter.parent)
    flags = [f"--adapter=own={adapter}", f"--adapter=bare={fine_tunes['dora'].folder}"]
    with Server(adapter, *flags) as server:
        for name, chat, raw in [
            ("", "Hi<|end|>", "<|turn|>Hi"),
            ("own", "Hi<|end|>", "<|turn|>Hi"),
            ("bare", "<s><|turn|>user\nHi<|end|><|turn|>assistant\n", "<s>Hi"),
        ]:
            assert (
                server.client.tokenize(
                    messages=[{"role": "user", "content": "Hi"}], adapter=name
                ).rendered_prompt
                == chat
            )
            assert server.client.tokenize("Hi", adapter=name).rendered_prompt == raw


def test_trained_token_rows_survive_the_hooks_that_spread_a_model_over_devices(fine_tunes, monkeypatch):
    load = checkpoint.load_model

    def spread(*arguments):
        model = load(*arguments)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            add_hook_to_module(table, AlignDevicesHook("cpu"))
        return model

    monkeypatch.setattr(checkpoint, "load_model", spread)
    assert_serves(
        fine_tunes["token_rows"], fine_tunes["token_rows"].folder, "--runner", "torch", "--device", "cpu"
    )
