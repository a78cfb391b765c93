"""From a TRL run's output folder to its best checkpoint, with the losses that the trainer itself reported."""

import json
import re

import peft
import pytest
from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from tests.support.models import tool_models
from tests.support.models.checkpoints import SMOL, random_model
from tests.support.models.scripted import prompt_for
from tests.support.models.tokenizers import EOS
from tests.support.processes import BIN, run
from tests.support.server import Server
from tokenwire._cli.commands.evaluation.measuring import as_text

THINGS = ["sky", "grass", "old door", "sea at noon", "fox", "night train", "lemon", "wet slate roof"]
COLOURS = ["blue", "green", "red", "a deep blue", "red", "black", "yellow", "grey, or nearly black"]
PLAIN = [
    {"prompt": f"The {thing} is", "completion": f" {c}"} for thing, c in zip(THINGS, COLOURS, strict=True)
]
CHATS = [
    {
        "prompt": [{"role": "user", "content": f"What colour is the {thing}?"}],
        "completion": [{"role": "assistant", "content": colour}],
    }
    for thing, colour in zip(THINGS, COLOURS, strict=True)
]


def train(base, rows, folder):
    """The trainer's loss on the rows, by the name that the server gives each checkpoint."""
    settings = SFTConfig(
        output_dir=str(folder),
        max_steps=6,
        save_steps=3,
        eval_steps=3,
        eval_strategy="steps",
        eval_on_start=True,
        learning_rate=0.03,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=len(rows),  # with more batches, it reports the mean of their means
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        disable_tqdm=True,
    )
    data, lora = (
        Dataset.from_list(rows),
        peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer = SFTTrainer(str(base), settings, train_dataset=data, eval_dataset=data, peft_config=lora)
    trainer.train()
    trainer.save_model()
    losses = {
        entry["step"]: entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry
    }
    return {
        "@base": losses[0],
        "run": losses[6],
        "run/checkpoint-3": losses[3],
        "run/checkpoint-6": losses[6],
    }


def evaluate(server, rows, folder, *flags):
    (folder / "held-out.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return run(BIN / "tokenwire", "eval", folder / "held-out.jsonl", "--address", server.address, *flags)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A tiny model under a released tokenizer, whose tokens merge and whose template ends a turn with two."""
    folder, tokenizer = tmp_path_factory.mktemp("base"), AutoTokenizer.from_pretrained(SMOL)
    ends = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id}
    random_model("llama", vocab_size=len(tokenizer), hidden_size=32, **ends).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("form", ["chats", "plain"])
def test_each_checkpoint_has_the_trainers_loss(base, tmp_path, form):
    # A prompt that ends in a space merges with its completion.
    rows = CHATS if form == "chats" else [*PLAIN, {"prompt": "The snow is ", "completion": "white"}]
    expected = train(base, rows, tmp_path / "run")
    with Server(base, "--adapter", tmp_path / "run") as server:
        report = json.loads(evaluate(server, rows, tmp_path, "--json").stdout)
        if form == "chats":
            as_messages = [{"messages": row["prompt"] + row["completion"]} for row in rows]
            assert json.loads(evaluate(server, as_messages, tmp_path, "--json").stdout) == report
    losses = {model["name"]: model["loss"]["value"] for model in report["models"]}
    print("worst relative distance:", max(abs(losses[name] / loss - 1) for name, loss in expected.items()))
    assert losses == pytest.approx(expected, rel=1e-4)
    assert (report["best"], report["comparison"]["next"]) == ("run", "run/checkpoint-3")
    with Server(tmp_path / "run" / "checkpoint-6", "--serve-base") as server:
        report = json.loads(evaluate(server, rows, tmp_path, "--json", "--loss-only").stdout)
    losses = {model["name"]: model["loss"]["value"] for model in report["models"]}
    assert losses == pytest.approx({"@base": expected["@base"], "@model": expected["run"]}, rel=1e-4)


def test_matches_the_table_and_a_row_that_is_too_long(checkpoints, fine_tunes, tmp_path):
    with Server(checkpoints["scripted"]) as server:
        rows = [
            {"prompt": prompt_for("json"), "completion": gold}
            for gold in ('{"a":1}', f' {{"a":1}}\n{EOS}', "{}", '{"a"')
        ]
        [model] = json.loads(evaluate(server, rows, tmp_path, "--json").stdout)["models"]
    assert model["exact_match"] == pytest.approx({"value": 0.5, "low": 0.150, "high": 0.850}, abs=1e-3)

    rows = [*PLAIN, {"prompt": "x" * 300, "completion": "y"}, {"prompt": "\x1b[2J", "completion": "z" * 99}]
    flags = [f"--adapter={name}={fine_tunes[name].folder}" for name in ("lora", "dora")]
    with Server(checkpoints["llama"], *flags) as server:
        result = evaluate(server, rows, tmp_path, "--adapter", "l*", "--show", "9")
        assert "the server has dora, lora" in evaluate(server, rows, tmp_path, "--adapter", "x").stderr
    assert result.returncode == 1
    assert re.search(r"line 9: (@base|lora): prompt: has 301 tokens", result.stderr)
    assert [line.split()[0] for line in result.stdout.splitlines()[:3]] == ["model", "@base", "lora"]
    assert "on 9 examples" in result.stdout
    assert '"\\u001b[2J"' in result.stdout


def test_a_gold_tool_call_is_scored_as_its_template_writes_it(tmp_path):
    folder = tool_models.save_qwen(tmp_path / "model")
    tokenizer, question = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "Hi"}]
    function = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": function}]
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    gold = {"role": "assistant", "content": "", "tool_calls": [call]}
    with Server(folder) as server:
        [score] = server.client.score(messages=question, tools=tools, candidates=[gold]).scores
        result = evaluate(server, [{"messages": [*question, gold], "tools": tools}], tmp_path, "--json")
    prompt = tokenizer.apply_chat_template(question, tools=tools, add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template([*question, gold], tools=tools)["input_ids"]
    assert [*prompt[:-1], *score.token_ids] == whole  # this template ends only a prompt with a script's cue
    assert json.loads(result.stdout)["models"][0]["tokens"] == score.token_count
    made = {"content": "", "tool_calls": [{"id": "1", "name": "f", "arguments_json": '{"a":1}'}]}
    assert as_text(made) == as_text(gold) == 'f({"a": 1})'
