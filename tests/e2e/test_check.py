"""--check passes on a sound setup and fails on a damaged one."""

import gc
import shutil
import weakref

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checks import run_check
from tests.support.models.checkpoints import with_settings
from tests.support.processes import BIN, run
from tokenwire_server.config.reading import read_config
from tokenwire_server.hf.lora import plain
from tokenwire_server.models.families.llama_like import Mistral
from tokenwire_server.models.files import metadata
from tokenwire_server.prompts.encoder import PromptEncoder
from tokenwire_server.runners.cpu import build
from tokenwire_server.startup import adapter_loader, selection
from tokenwire_server.startup.check import command
from tokenwire_server.startup.comparison import Comparison
from tokenwire_server.startup.selection import StartedBackend


def scaled_copy(adapter, tmp_path, factor):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    path = folder / "adapter_model.safetensors"
    save_file({name: t * (factor if "lora_B" in name else 1) for name, t in load_file(path).items()}, path)
    return folder


@pytest.fixture
def checked(capsys):
    def check_folder(folder, *flags, run=run_check):
        passed = run(read_config(["--check", "--model", str(folder), *map(str, flags)], {}))
        return passed, capsys.readouterr().out

    return check_folder


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qlora", ""),
        ("new_tokens", "--runner torch"),
        ("prompt_tuning", ""),
        ("dora", "--dtype bfloat16"),
        ("dora", "--quantize int8"),
        ("int8", ""),
    ],
)
def test_a_sound_setup_passes(checked, fine_tunes, name, flags):
    passed, report = checked(fine_tunes[name].folder, *flags.split())
    assert passed, report
    assert ("the adapter: moves logprobs" in report) == (name != "int8")


def test_named_adapters_and_the_users_prompts_are_checked(checked, fine_tunes, tmp_path, monkeypatch):
    (tmp_path / "prompts").write_bytes("\ufeffمرحبا\r\n\r\nHello\r\n".encode())
    flags = [f"--adapter=mine={fine_tunes['rslora'].folder}", "--check-prompts", tmp_path / "prompts"]
    passed, report = checked(fine_tunes["llama"].folder, *flags)
    assert passed, report
    assert report.count("tokens: 32 of 32 agree") == 2

    low_rank = plain.low_rank
    monkeypatch.setattr(
        plain, "low_rank", lambda base, a, b, scaling, *rest: low_rank(base, a, b, 1.02 * scaling, *rest)
    )
    passed, report = checked(fine_tunes["llama"].folder, *flags)
    base_part, adapter_part = report.split("adapter mine")
    assert (passed, "FAIL " in base_part, "FAIL  mean logprob distance" in adapter_part) == (
        False,
        False,
        True,
    )


def test_a_fault_that_the_start_up_comparison_misses_fails(checked, checkpoints, monkeypatch):
    monkeypatch.setattr(Mistral, "window", lambda *_: None)
    monkeypatch.setattr(Comparison, "check", lambda *_: None)
    passed, report = checked(checkpoints["mistral"], "--runner", "native")
    assert not passed
    assert "FAIL  tokens" in report


def test_a_dropped_adapter_fails_even_within_16_bit_tolerances(checked, fine_tunes, tmp_path, monkeypatch):
    # An adapter this light is lost in the rounding of avx512_bf16's inputs.
    monkeypatch.setattr(build, "runnable_instruction_sets", lambda: ["portable"])
    folder = scaled_copy(fine_tunes["lora"].folder, tmp_path, 0.03)
    assert checked(folder, "--dtype", "bfloat16")[0]
    monkeypatch.setattr(
        selection, "StartedBackend", lambda *parts: StartedBackend(*parts[:-1], served_adapter=None)
    )
    _, report = checked(folder, "--dtype", "bfloat16")
    assert "ok    mean logprob distance" in report
    assert "FAIL  the adapter" in report


def test_the_servers_model_is_gone_before_the_reference_loads(checked, fine_tunes, monkeypatch):
    hosts = []
    init, load = adapter_loader.AdapterLoader.__init__, command.load_with_peft
    monkeypatch.setattr(
        adapter_loader.AdapterLoader,
        "__init__",
        lambda self, started, config: (
            hosts.append(weakref.ref(started.host._model)) or init(self, started, config)
        ),
    )
    monkeypatch.setattr(command, "load_with_peft", lambda *given: hosts.append(hosts[0]()) or load(*given))
    gc.collect()
    assert checked(fine_tunes["lora"].folder, "--runner", "torch")[0]
    assert hosts[1] is None


def test_the_command_exits_non_zero_for_an_adapter_that_was_saved_empty(fine_tunes, tmp_path):
    folder = scaled_copy(fine_tunes["lora"].folder, tmp_path, 0)
    (tmp_path / "c.toml").write_text("[defaults]\nmax_new_tokens = 6")
    result = run(BIN / "tokenwire-server", "--check", "--model", folder, "--config", tmp_path / "c.toml")
    assert result.returncode == 1
    assert "FAIL  the adapter: changes nothing" in result.stdout
    assert "ok    tokens: 64 of 64 agree" in result.stdout


def test_a_prompt_that_differs_from_apply_chat_templates_fails(checked, checkpoints, monkeypatch):
    flags = ("--backend", "generate", "--system-prompt", "You sell bread.")
    assert "ok    chat prompts: 3 of 3 equal" in checked(checkpoints["llama"], *flags)[1]
    encode = PromptEncoder.encode
    monkeypatch.setattr(PromptEncoder, "encode", lambda self, source: [0, *encode(self, source)])
    passed, report = checked(checkpoints["llama"], *flags)
    assert (passed, report.count("FAIL ")) == (False, 1)
    assert "FAIL  chat prompts: with one turn, from token 1 the server has ['<s>', '<|turn|>'" in report


def test_chats_that_are_not_compared_are_listed(checked, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["llama"], tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages if m.role != 'system' %}{{ m.content }}\n{% endfor %}"
    )
    passed, report = checked(folder, "--backend", "generate")
    assert passed, report
    assert (
        "2 of 3 equal apply_chat_template's, token for token; it refuses or drops text with a system"
        in report
    )


@pytest.mark.parametrize(
    "setting",
    [{"num_beams": 3}, {"no_repeat_ngram_size": 1}, {"max_length": 30}, {"forced_eos_token_id": 1}],
    ids=str,
)
def test_a_generation_setting_that_the_server_loses_fails(
    checked, checkpoints, tmp_path, monkeypatch, setting
):
    kept = {"do_sample": True, "max_length": 60, "stop_strings": ["never"]}
    folder = with_settings(checkpoints["llama"], tmp_path / "model", **kept | setting)
    (tmp_path / "prompts").write_text("Hello")
    (tmp_path / "c.toml").write_text("[fixed]\nrepetition_penalty = 1.05\ntemperature = 0")
    flags = [
        "--backend",
        "generate",
        "--check-prompts",
        tmp_path / "prompts",
        "--config",
        tmp_path / "c.toml",
    ]
    passed, report = checked(folder, *flags, run=command.run_check)
    assert passed, report
    assert "ok    whole replies: 1 of 1 equal generate's" in report
    read = metadata.read_settings
    monkeypatch.setattr(metadata, "read_settings", lambda _: read(kept))
    passed, report = checked(folder, *flags, run=command.run_check)
    assert (passed, report.count("FAIL ")) == (False, 1)
    assert "FAIL  whole replies: to prompt 1, after" in report
