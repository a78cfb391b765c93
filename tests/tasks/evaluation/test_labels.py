"""`tokenwire eval` on classifiers, against transformers' Trainer and scikit-learn."""

import peft
import pytest
import torch
from datasets import Dataset
from sklearn.metrics import accuracy_score
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

from tests.support.evaluation import evaluate, figure, logged, save_rows, trained, training
from tests.support.server import Server
from tests.tasks.evaluation.colours import COLOURS, THINGS
from tests.tasks.tiny_models import encoder_tokenizer, random_weights, scores_of

NAMES = ["cold", "warm", "dark"]
INDEXES = [0, 0, 1, 0, 1, 2, 1, 2]
SETS = [[float(index == label or index == at % 4) for index in range(3)] for at, label in enumerate(INDEXES)]
TEXTS = [{"text": thing} for thing in THINGS]
PAIRS = [{"premise": thing, "hypothesis": colour} for thing, colour in zip(THINGS, COLOURS, strict=True)]


def labelled(rows, labels):
    return [row | {"label": label} for row, label in zip(rows, labels, strict=True)]


def classifier(folder, names):
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: n for n, name in enumerate(names)}}
    random_weights(AutoModelForSequenceClassification, "bert", **labels).save_pretrained(folder)
    encoder_tokenizer().save_pretrained(folder)
    return AutoModelForSequenceClassification.from_pretrained(folder)


def accuracy(result):
    scores, labels = result.predictions, result.label_ids
    chosen = scores > 0 if labels.ndim == 2 else scores.argmax(1)
    return {"accuracy": accuracy_score(labels.astype(int), chosen)}


@pytest.mark.parametrize(
    ("inputs", "labels", "names", "is_lora"),
    [
        pytest.param(PAIRS, INDEXES, NAMES, True, id="one label, by a LoRA"),
        pytest.param(TEXTS, SETS, NAMES, False, id="several labels"),
        pytest.param(TEXTS, [index * 1.5 for index in INDEXES], ["score"], False, id="regression"),
    ],
)
def test_each_checkpoint_has_the_trainers_figures(tmp_path, inputs, labels, names, is_lora):
    model, tokenizer = classifier(tmp_path / "base", names), encoder_tokenizer()
    if is_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=4))
    data = Dataset.from_list(labelled([dict(tokenizer(*row.values())) for row in inputs], labels))
    settings = TrainingArguments(**training(tmp_path / "run"))
    metrics = accuracy if len(names) > 1 else None
    history = trained(Trainer(model, settings, None, data, data, tokenizer, compute_metrics=metrics))
    result = evaluate(save_rows(tmp_path, labelled(inputs, labels)), "--model", tmp_path / "run", "--json")
    assert figure(result.report, "loss") == logged(history, "eval_loss")
    if metrics:
        assert figure(result.report, "accuracy") == logged(history, "eval_accuracy")
    assert (result.status, len(result.started)) == (0, 1 if is_lora else 2)


def test_a_label_is_a_name_or_an_index(tmp_path):
    classifier(tmp_path / "model", ["1", "2", "3"])
    (tmp_path / "mine.py").write_text("def same(reply, gold):\n    return reply == gold in '123'\n")
    with Server(tmp_path / "model") as server:

        def ask(labels, *flags, rows=TEXTS):
            return evaluate(save_rows(tmp_path, labelled(rows, labels)), "--address", server.address, *flags)

        flags = ["--json", f"--metric={tmp_path}/mine.py:same"]
        [model] = ask(INDEXES, *flags).report["models"]
        assert model["same"] == model["accuracy"]
        for spelling in (lambda n: n + 1, lambda n: f" {n + 1}", str, float):
            [spelled] = ask(map(spelling, INDEXES), *flags).report["models"]
            assert spelled == model | {"loss": pytest.approx(model["loss"], rel=1e-5)}
        for label, cause in [(-1, "nor an index from 0 to 2"), ([0, 1, 0], "chooses one label")]:
            result = ask([*INDEXES[:-1], label])
            assert (result.status, result.stdout) == (2, "")
            assert "line 8: " in result.stderr
            assert cause in result.stderr
        long = [*TEXTS[1:], {"text": "word " * 99}]
        assert ask(INDEXES, "--json", rows=long).report["examples"] == 7
        assert ask(INDEXES, "--json", "--truncation", "keep_start", rows=long).report["examples"] == 8


def test_a_cross_encoder_has_the_binary_cross_entropy(tmp_path):
    model, tokenizer = classifier(tmp_path / "model", ["LABEL_0"]), encoder_tokenizer()
    scores = torch.tensor([scores_of(model, tokenizer(*row.values()))[0] for row in PAIRS])
    labels = torch.tensor([1.0, 0, 0, 1, 1, 1, 0, 1])
    path = save_rows(tmp_path, labelled(PAIRS, labels.tolist()))
    [found] = evaluate(path, "--model", tmp_path / "model", "--json").report["models"]
    loss = torch.nn.functional.binary_cross_entropy_with_logits(scores, labels)
    assert found["loss"]["value"] == pytest.approx(loss.item(), rel=1e-4)
    assert found["accuracy"]["value"] == accuracy_score(labels, scores > 0)
