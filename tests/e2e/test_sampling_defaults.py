"""--sampling-defaults against `generate`, and what start-up and --check say about the defaults."""

import json
import logging
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.reference import Reference
from tests.support.server import Server
from tokenwire_server.api.errors import LoadError
from tokenwire_server.config.reading import read_config
from tokenwire_server.models.generation_settings import not_applied, sampling_defaults
from tokenwire_server.startup.check import run_check

AS_TRANSFORMERS = ("--sampling-defaults", "transformers")
QUICK = ("--backend", "generate")


def with_settings(source, folder, **settings):
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def logged(caplog, level):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelno == level)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.3, "top_p": 0.5, "repetition_penalty": 1.5},
        {"do_sample": True},
        {"do_sample": True, "temperature": 2.0, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.5},
    ],
    ids=str,
)
def test_the_transformers_rule_gives_the_values_that_generate_uses(checkpoints, tmp_path, settings):
    model = AutoModelForCausalLM.from_pretrained(
        with_settings(checkpoints["llama"], tmp_path / "m", **settings)
    )
    used = {}

    def record(model, input_ids, generation_config, **_):
        used.update(generation_config.to_dict())

    model.generate(torch.tensor([[5]]), max_new_tokens=1, custom_generate=record)
    ours = sampling_defaults(settings, "transformers")
    assert ours.temperature == (used["temperature"] if used["do_sample"] else 0)
    for name in ("top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "min_new_tokens"):
        assert getattr(ours, name) == (used[name] or 0), name


def test_only_the_transformers_rule_reads_typical_p():
    settings = {"do_sample": True, "typical_p": "high"}
    ours = sampling_defaults(settings, "tokenwire")
    assert (ours.temperature, ours.typical_p) == (0.7, 1)
    assert (not_applied(settings, "tokenwire"), not_applied(settings, "transformers")) == (
        {"typical_p": "high"},
        {},
    )
    with pytest.raises(LoadError, match="typical_p must be a number, got 'high'"):
        sampling_defaults(settings, "transformers")


def test_by_default_a_greedy_checkpoint_samples_and_the_log_warns(checkpoints, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tokenwire_server")
    folder = with_settings(checkpoints["llama"], tmp_path / "m", top_p=0.9)
    with Server(folder, *QUICK) as server:
        assert server.client.info().default_sampling.temperature == 0.7
    assert (
        "sampling defaults: max_new_tokens 512, temperature 0.7, top_k 50 (built in); "
        f"top_p 0.9 ({folder}/generation_config.json)"
    ) in logged(caplog, logging.INFO)
    assert "generate would stop at 20 new tokens, and this server at 512" in logged(caplog, logging.INFO)
    assert (
        "generate would use greedy decoding, where this server uses temperature 0.7; "
        "--sampling-defaults transformers makes them agree"
    ) in logged(caplog, logging.WARNING)


def test_as_transformers_it_is_greedy_unless_a_request_or_an_adapter_samples(fine_tunes, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tokenwire_server")
    folder = with_settings(fine_tunes["llama"].folder, tmp_path / "m", temperature=5.0)
    adapter = with_settings(fine_tunes["rslora"].folder, tmp_path / "a", do_sample=True)
    with Server(folder, *QUICK, *AS_TRANSFORMERS, f"--adapter=mine={adapter}") as server:

        def ask(**options):
            return server.client.generate("Hello", max_new_tokens=12, top_logprobs=0, seed=1, **options)

        Reference(folder).answer({"prompt": "Hello"}).check(ask())
        assert ask(temperature=5).token_ids != ask().token_ids
        sampled, hot, greedy = (ask(adapter="mine", temperature=value).token_ids for value in (None, 5, 0))
        assert sampled == hot != greedy
    assert "greedy decoding (no do_sample, under --sampling-defaults" in logged(caplog, logging.INFO)
    warnings = logged(caplog, logging.WARNING)
    assert f"{folder}: transformers' generate" not in warnings
    assert f"{adapter}: transformers' generate would use greedy decoding" in warnings
    assert "only the generation config that is saved with the weights" in warnings


def test_check_names_the_config_files_tables_and_still_passes(checkpoints, tmp_path, capsys):
    folder = with_settings(
        checkpoints["llama"], tmp_path / "m", do_sample=True, max_length=99, stop_strings=["a"]
    )
    (tmp_path / "c.toml").write_text('[defaults]\ntop_k = 7\nstop = ["b"]\n[fixed]\ntop_p = 0.5')
    flags = [
        "--check",
        "--model",
        str(folder),
        "--config",
        str(tmp_path / "c.toml"),
        *QUICK,
        *AS_TRANSFORMERS,
    ]
    (tmp_path / "prompts").write_text("Hi")
    assert run_check(read_config([*flags, "--check-prompts", str(tmp_path / "prompts")], {}))
    report, saved = capsys.readouterr().out, f"{folder}/generation_config.json"
    assert (
        f"max_new_tokens 512 (built in); temperature 1.0 (do_sample true in {saved}); stop ['a'] ({saved}); "
        "top_k 7, stop ['b'] ([defaults]); top_p 0.5 ([fixed])\n"
    ) in report
    assert "would use top_k 50, top_p 1.0, where this server uses top_k 7, top_p 0.5\n" in report
    assert "generate would stop at 99 tokens in all" in report
