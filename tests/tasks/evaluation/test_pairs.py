"""`tokenwire eval` on preference pairs, against TRL's DPO and reward trainers."""

import peft
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

from tests.support.evaluation import evaluate, figure, logged, save_rows, trained, training
from tests.support.models.tokenizers import EOS
from tests.tasks.evaluation.colours import CHATS, PLAIN, pairs


def data_sets(rows):
    held_out = pairs(rows, 3) + pairs(rows, 5)
    return held_out, {
        "train_dataset": Dataset.from_list(pairs(rows, 1)),
        "eval_dataset": Dataset.from_list(held_out),
    }


@torch.inference_mode()
def logprob(model, tokenizer, prompt, reply):
    start, ids = (
        len(tokenizer(prompt)["input_ids"]),
        torch.tensor([tokenizer(prompt + reply + EOS)["input_ids"]]),
    )
    return model(ids).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[0, start:, None]).sum().item()


def test_a_dpo_run(checkpoints, tmp_path):
    base, (rows, data) = checkpoints["llama"], data_sets(PLAIN)
    lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    history = trained(
        DPOTrainer(str(base), args=DPOConfig(**training(tmp_path / "run")), peft_config=lora, **data)
    )
    report = evaluate(save_rows(tmp_path, rows), "--model", tmp_path / "run", "--json").report
    assert figure(report, "reward_accuracy") == logged(history, "eval_rewards/accuracies")
    chosen = {m["name"]: -m["loss"]["value"] * m["tokens"] / len(rows) for m in report["models"][1:]}
    assert chosen == logged(history, "eval_logps/chosen")

    tokenizer, expected = AutoTokenizer.from_pretrained(base), {}
    for name, folder in {"@base": base, **{folder: folder for folder in history}}.items():
        model = AutoModelForCausalLM.from_pretrained(folder)
        both = [
            [logprob(model, tokenizer, r["prompt"], r[key]) for key in ("chosen", "rejected")] for r in rows
        ]
        expected[name] = sum(ours > theirs for ours, theirs in both) / len(rows)
    assert figure(report, "preference_accuracy") == expected
    assert len({*expected.values()}) > 1
    assert (report["rank_by"], expected[report["best"]]) == ("preference-accuracy", max(expected.values()))


@pytest.mark.parametrize("form", ["chats", "plain"])
def test_a_reward_models_run(checkpoints, tmp_path, form):
    ended = [row | {"completion": row["completion"] + EOS} for row in PLAIN]
    rows, data = data_sets(CHATS if form == "chats" else ended)
    tokenizer = AutoTokenizer.from_pretrained(checkpoints["llama"])
    settings = RewardConfig(**training(tmp_path / "run", learning_rate=0.003))
    history = trained(RewardTrainer(str(checkpoints["llama"]), settings, processing_class=tokenizer, **data))
    report = evaluate(save_rows(tmp_path, rows), "--model", tmp_path / "run", "--json").report
    assert figure(report, "preference_accuracy") == logged(history, "eval_accuracy")
    assert figure(report, "loss") == logged(history, "eval_loss")
