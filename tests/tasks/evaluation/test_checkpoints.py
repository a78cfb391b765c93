"""`tokenwire eval --model` on a Trainer's folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file
from trl import SFTConfig, SFTTrainer

from tests.support.evaluation import evaluate, figure, logged, save_rows, trained, training
from tests.support.models.runs import save_run
from tests.support.processes import BIN, run
from tests.support.reloading import under_load
from tests.tasks.evaluation.colours import PLAIN


def test_one_command_names_the_best_full_checkpoint_and_another_swaps_it_in(checkpoints, tmp_path):
    data, settings = Dataset.from_list(PLAIN), SFTConfig(**training(tmp_path / "run", learning_rate=0.005))
    history = trained(SFTTrainer(str(checkpoints["llama"]), settings, train_dataset=data, eval_dataset=data))
    best, other = sorted(history, key=lambda folder: history[folder]["eval_loss"])

    result = run(BIN / "tokenwire", "eval", save_rows(tmp_path, PLAIN), "--model", tmp_path / "run", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert figure(report, "loss") == logged(history, "eval_loss")
    assert (report["best"], report["comparison"]["next"]) == (best, other)

    with under_load(Path(other), Path(best)) as (_, _, swap):
        served = swap(report["best"])["fingerprint"]
    assert served == next(model["fingerprint"] for model in report["models"] if model["name"] == best)


def test_a_checkpoint_that_is_cut_short_or_diverged_costs_only_itself(checkpoints, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, diverged, last, cut = save_run(checkpoints["llama"], Path("run"), (5, 10, 20, 100))
    shutil.copytree(last, "run", dirs_exist_ok=True)
    (cut / "model.safetensors").write_bytes(b"")
    tensors = load_file(diverged / "model.safetensors")
    tensors["model.norm.weight"] = torch.full_like(tensors["model.norm.weight"], torch.nan)
    save_file(tensors, diverged / "model.safetensors", {"format": "pt"})
    flags = [save_rows(tmp_path, PLAIN), "--model", "./run/", "--loss-only", "--json"]

    result = evaluate(*flags, "--base", checkpoints["llama"])
    assert (result.status, result.report["examples"]) == (1, len(PLAIN))
    assert [*figure(result.report, "loss")] == ["@base", "run/checkpoint-5", str(last), "run"]
    assert [each["model"] for each in result.report["failed"]] == [str(diverged), str(cut)]
    assert f"{cut} is left out" in result.stderr
    assert result.report["models"][-1] == result.report["models"][-2] | {"name": "run"}

    assert evaluate(*flags, "--adapter", "checkpoint-2*").started == [str(last)]
    result = evaluate(*flags, "--adapter", "checkpoint-3")
    assert (result.status, result.started) == (2, [])
    assert "the checkpoints are run/checkpoint-5, " in result.stderr


def test_adapters_that_change_their_base_get_a_server_each(fine_tunes, tmp_path):
    kinds = ["lora", "pissa", "dora"]
    folders = [
        str(shutil.copytree(fine_tunes[k].folder, tmp_path / f"checkpoint-{n}")) for n, k in enumerate(kinds)
    ]
    flags = [save_rows(tmp_path, PLAIN), "--loss-only", "--json", "--model"]
    result = evaluate(*flags, tmp_path)
    assert (result.status, result.started) == (0, folders)
    alone = {folder: figure(evaluate(*flags, folder).report, "loss")["@model"] for folder in folders[1:]}
    assert {folder: figure(result.report, "loss")[folder] for folder in alone} == pytest.approx(alone)
