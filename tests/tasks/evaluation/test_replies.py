"""`tokenwire eval` on prompts with gold replies, against the losses that TRL's trainer itself reported."""

import re

import peft
import pytest
from datasets import Dataset, Image, List
from scipy import stats
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from tests.support.evaluation import evaluate, figure, save_rows, trained, training
from tests.support.models import images, tool_models
from tests.support.models.checkpoints import SMOL, random_model
from tests.support.models.reference import Reference
from tests.support.models.runs import save_run
from tests.support.models.scripted import prompt_for
from tests.support.models.tokenizers import EOS
from tests.support.server import Server
from tests.tasks.evaluation.colours import CHATS, PLAIN
from tokenwire._cli.commands.evaluation.answers import as_text


def train(base, rows, folder):
    """The trainer's loss on the rows, by the name that the server gives each checkpoint."""
    data, settings = Dataset.from_list(rows), SFTConfig(**training(folder, eval_on_start=True))
    lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(str(base), settings, train_dataset=data, eval_dataset=data, peft_config=lora)
    start, third, last = (entry["eval_loss"] for entry in trained(trainer).values())
    trainer.save_model()
    return {"@base": start, "run": last, "run/checkpoint-3": third, "run/checkpoint-6": last}


def ask(server, rows, folder, *flags):
    return evaluate(save_rows(folder, rows), "--address", server.address, *flags)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A tiny model under a released tokenizer, whose tokens merge and whose template ends a turn with two."""
    folder, tokenizer = tmp_path_factory.mktemp("base"), AutoTokenizer.from_pretrained(SMOL)
    ends = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id}
    random_model("llama", vocab_size=len(tokenizer), hidden_size=32, **ends).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("form", ["chats", "plain"])
def test_each_checkpoint_has_the_trainers_loss(base, tmp_path, monkeypatch, form):
    # A prompt that ends in a space merges with its completion.
    rows = CHATS if form == "chats" else [*PLAIN, {"prompt": "The snow is ", "completion": "white"}]
    expected = train(base, rows, tmp_path / "run")
    with Server(base, "--adapter", tmp_path / "run") as server:
        report = ask(server, rows, tmp_path, "--json").report
        if form == "chats":
            as_messages = [{"messages": row["prompt"] + row["completion"]} for row in rows]
            assert ask(server, as_messages, tmp_path, "--json").report == report
    assert figure(report, "loss") == pytest.approx(expected, rel=1e-4)
    assert (report["best"], report["comparison"]["next"]) == ("run", "run/checkpoint-3")

    monkeypatch.chdir(tmp_path)
    flags = [save_rows(tmp_path, rows), "--json", "--loss-only", "--model"]
    if form == "chats":
        result = evaluate(*flags, "run")
        assert (result.status, result.started) == (0, ["run/checkpoint-3"])  # the base is loaded once
        assert figure(result.report, "loss") == pytest.approx(expected, rel=1e-4)
        assert (result.report["best"], result.report["comparison"]["next"]) == (
            "run/checkpoint-6",
            "run/checkpoint-3",
        )
    else:
        losses = figure(evaluate(*flags, "run/checkpoint-6").report, "loss")
        assert losses == pytest.approx({"@base": expected["@base"], "@model": expected["run"]}, rel=1e-4)


def test_matches_the_table_and_a_row_that_is_too_long(checkpoints, fine_tunes, tmp_path):
    with Server(checkpoints["scripted"]) as server:
        rows = [
            {"prompt": prompt_for("json"), "completion": gold}
            for gold in ('{"a":1}', f' {{"a":1}}\n{EOS}', "{}", '{"a"')
        ]
        [model] = ask(server, rows, tmp_path, "--json").report["models"]
    assert model["exact_match"] == pytest.approx({"value": 0.5, "low": 0.150, "high": 0.850}, abs=1e-3)

    rows = [*PLAIN, {"prompt": "x" * 300, "completion": "y"}, {"prompt": "\x1b[2J", "completion": "z" * 99}]
    flags = [f"--adapter={name}={fine_tunes[name].folder}" for name in ("lora", "dora")]
    with Server(checkpoints["llama"], *flags) as server:
        result = ask(server, rows, tmp_path, "--adapter", "l*", "--show", "9")
        assert "the server has dora, lora" in ask(server, rows, tmp_path, "--adapter", "x").stderr
    assert result.status == 1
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
        result = ask(server, [{"messages": [*question, gold], "tools": tools}], tmp_path, "--json")
    prompt = tokenizer.apply_chat_template(question, tools=tools, add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template([*question, gold], tools=tools)["input_ids"]
    assert [*prompt[:-1], *score.token_ids] == whole  # this template ends only a prompt with a script's cue
    assert result.report["models"][0]["tokens"] == score.token_count
    made = {"content": "", "tool_calls": [{"id": "1", "name": "f", "arguments_json": '{"a":1}'}]}
    assert as_text(made) == as_text(gold) == 'f({"a": 1})'


METRICS = """
from lengths import size
print("loaded")

def longer_by(reply, gold):
    return size(reply) - size(gold)

def has_wanted(reply, gold, row):
    return row.pop("wanted") in reply
"""


def test_a_users_metrics_on_transformers_replies(checkpoints, tmp_path):
    folders = save_run(checkpoints["llama"], tmp_path / "run")
    (tmp_path / "mine.py").write_text(METRICS)
    (tmp_path / "lengths.py").write_text("def size(text):\n    return len(text.encode())\n")
    replies = {
        str(folder): [Reference(folder).answer({"prompt": row["prompt"]}, 12).text.strip() for row in PLAIN]
        for folder in folders
    }
    rows = [row | {"wanted": reply[:4]} for row, reply in zip(PLAIN, replies[str(folders[0])], strict=True)]
    flags = [f"--metric={tmp_path}/mine.py:{name}" for name in ("longer_by", "has_wanted")]
    flags += ["--max-new-tokens", 12, "--rank-by", "has_wanted", "--report", tmp_path / "report.html"]
    result = evaluate(save_rows(tmp_path, rows), "--model", tmp_path / "run", *flags, "--json")
    assert result.stderr.count("loaded") == 1
    lengths = {}
    for model in result.report["models"]:
        pairs = list(zip(replies[model["name"]], rows, strict=True))
        lengths[model["name"]] = [len(text.encode()) - len(row["completion"].strip()) for text, row in pairs]
        low, high = stats.ttest_1samp(lengths[model["name"]], 0).confidence_interval()
        assert [*model["longer_by"].values()] == pytest.approx([(low + high) / 2, low, high], abs=0.01)
        hits = stats.binomtest(sum(row["wanted"] in text for text, row in pairs), len(rows))
        assert [*model["has_wanted"].values()] == pytest.approx(
            [hits.statistic, *hits.proportion_ci(method="wilson")]
        )
    assert result.report["best"] == str(folders[0])
    _, *bounds = result.report["comparison"]["longer_by"].values()
    assert bounds == pytest.approx(stats.ttest_rel(*lengths.values()).confidence_interval(), abs=0.01)
    assert "has the highest has_wanted on 8 examples" in (tmp_path / "report.html").read_text()


def test_images_have_the_loss_that_transformers_gives_them(tmp_path):
    folder = images.save_image_model("smolvlm", tmp_path / "model")
    pictures = [images.picture(seed) for seed in range(3)]
    reference = images.ImageReference.of("smolvlm", folder)
    logprobs = [n for each in pictures for n in reference.reply_logprobs([images.user(each, "What?")], "Red")]
    rows = [{"prompt": "What?", "completion": "Red", "images": [f"{seed}.png"]} for seed in range(3)]
    for seed, picture in enumerate(pictures):
        (tmp_path / f"{seed}.png").write_bytes(picture)
    with Server(folder) as server:
        report = ask(server, rows, tmp_path, "--json").report
        data = Dataset.from_list(
            [row | {"images": [{"bytes": p}]} for row, p in zip(rows, pictures, strict=True)]
        )
        data.cast_column("images", List(Image())).to_parquet(tmp_path / "data.parquet")
        assert evaluate(tmp_path / "data.parquet", "--address", server.address, "--json").report == report
    assert figure(report, "loss") == pytest.approx({"@base": -sum(logprobs) / len(logprobs)}, rel=1e-4)
