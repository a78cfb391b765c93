"""Token classification on tiny models, against transformers' pipeline and peft."""

import string
from functools import partial

import peft
import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForTokenClassification, BertTokenizer, pipeline

import tokenwire
from tests.http.clients import serve
from tests.support.models.checkpoints import CONTEXT
from tests.support.server import at_once
from tests.tasks.tiny_models import encoder_tokenizer, random_weights
from tokenwire_server.config.reading import read_config
from tokenwire_server.decoding import entities
from tokenwire_server.startup.check.command import run_check

pytestmark = pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")

LABELS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "E-LOC", "DATE"]))
STRATEGIES = ["none", "simple", "first", "average", "max"]
TEXTS = ["Ada met the Keeper of Oslo.", "📦 Où est  José?\nIn the U.S., he's [SEP] here", " x", ""]
LONG = "The keeper of the light met Ada in Oslo, and fed the gulls. " * 12
close = partial(pytest.approx, abs=5e-4)


def word_pieces():
    """It lowers case, strips accents and has an unknown token, so a token need not look like its text."""
    tokens = ["[UNK]", "[CLS]", "[PAD]", "[SEP]", "[MASK]", "the", "keep", "##er", "os", "##lo", *".,?'"]
    tokens += [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    return BertTokenizer({token: index for index, token in enumerate(tokens)}, model_max_length=CONTEXT)


def save_tagger(folder, model_type, tokenizer, **settings):
    model = random_weights(AutoModelForTokenClassification, model_type, id2label=LABELS, **settings)
    model.save_pretrained(folder)
    tokenizer.model_max_length = CONTEXT
    tokenizer.save_pretrained(folder)
    return pipeline("token-classification", model=model, tokenizer=tokenizer, device="cpu")


def assert_same(result, text, expected):
    assert [(each.label, each.start, each.end, each.word) for each in result.entities] == [
        (each.get("entity_group") or each["entity"], each["start"], each["end"], each["word"])
        for each in expected
    ]
    assert [each.score for each in result.entities] == close([each["score"] for each in expected])
    for ours, theirs in zip(result.entities, expected, strict=True):
        assert ours.text == text[ours.start : ours.end]
        assert ours.token_index == theirs.get("index", ours.token_index)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    reference = save_tagger(folder, "bert", word_pieces())
    with serve(folder) as server:
        yield server, reference, folder


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_word_pieces(bert, strategy):
    server, reference, _ = bert
    for ignored in (None, [], ["LOC", "I-PER"]):
        results = server.client.classify(TEXTS, aggregation=strategy, ignore_labels=ignored).classifications
        assert results[0].entities
        for text, result in zip(TEXTS, results, strict=True):
            assert_same(result, text, reference(text, aggregation_strategy=strategy, ignore_labels=ignored))


@pytest.mark.parametrize(
    ("model_type", "settings", "backend"),
    [
        ("roberta", {"max_position_embeddings": CONTEXT + 3}, "encoder"),
        ("qwen2", {"num_key_value_heads": 1}, "padded"),
    ],
)
def test_byte_level_tokens(tmp_path, model_type, settings, backend):
    reference = save_tagger(tmp_path, model_type, encoder_tokenizer(), **settings)
    reference.tokenizer = type(reference.tokenizer).from_pretrained(tmp_path)
    with serve(tmp_path) as server:
        assert server.client.info().backend == backend
        for strategy in STRATEGIES:
            results = server.client.classify(TEXTS[:3], aggregation=strategy).classifications
            for text, result in zip(TEXTS, results, strict=False):
                assert_same(result, text, reference(text, aggregation_strategy=strategy))


def test_the_defaults(bert):
    server, reference, folder = bert
    info = server.client.info()
    assert (info.task, info.classifies_tokens, info.backend) == ("classify", True, "encoder")
    reply = server.client.classify(TEXTS[0])
    [result] = reply.classifications
    assert (reply.labels, result.label, result.scores) == (tuple(LABELS.values()), "", ())
    assert_same(result, TEXTS[0], reference(TEXTS[0], aggregation_strategy="simple"))
    with serve(folder, "--task", "classify", "--backend", "generate") as padded:
        [same] = padded.client.classify(TEXTS[0]).classifications
    assert [each.text for each in same.entities] == [each.text for each in result.entities]


def test_a_long_text(bert):
    server, reference, _ = bert
    with pytest.raises(tokenwire.InvalidRequestError, match=r"inputs\[1\].*set stride or truncation"):
        server.client.classify(["a", LONG])
    for stride in (0, 7, 60):
        results = server.client.classify([LONG, "Ada"], stride=stride, aggregation="first").classifications
        for text, result in zip([LONG, "Ada"], results, strict=True):
            assert_same(result, text, reference(text, stride=stride, aggregation_strategy="first"))
            assert result.truncated_tokens == 0
    for mode, side in (("keep_end", "left"), ("keep_start", "right")):
        reference.tokenizer.truncation_side = side
        [result] = server.client.classify([LONG], truncation=mode).classifications
        assert_same(result, LONG, reference(LONG, aggregation_strategy="simple"))
        assert result.truncated_tokens == len(reference.tokenizer.encode(LONG)) - CONTEXT


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ([("a", "b")], {}, r"inputs\[0\].*must be one text"),
        ([[5, 6]], {}, r"inputs\[0\].*must be one text"),
        (["a"], {"stride": CONTEXT - 2}, f"stride.*from 0 to {CONTEXT - 3}"),
        (["a"], {"candidate_labels": ["b"]}, "candidate_labels.*labels each token"),
        (["a"], {"activation": "sigmoid"}, "activation.*labels each token"),
        ([LONG * 30] * 2, {"stride": CONTEXT - 3}, "tokens or more in all"),
    ],
)
def test_refusals(bert, inputs, options, cause):
    with pytest.raises(tokenwire.InvalidRequestError, match=cause):
        bert[0].client.classify(inputs, **options)


def test_a_lora_with_a_new_head_and_a_named_one(tmp_path, capsys):
    random_weights(AutoModelForMaskedLM, "bert").save_pretrained(base := tmp_path / "base")
    word_pieces().save_pretrained(base)
    references = {}
    for seed, (name, kind) in enumerate([("", "PER"), ("other", "DRUG")]):
        torch.manual_seed(seed)
        labels = {0: "O", 1: f"B-{kind}", 2: f"I-{kind}"}
        model = AutoModelForTokenClassification.from_pretrained(base, id2label=labels)
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="TOKEN_CLS", target_modules=["query", "dense"])
        )
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter.data.normal_(std=0.15)
        for part in (model, model.config):
            part.save_pretrained(tmp_path / (name or "served"))
        references[name] = pipeline(
            "ner", model=model.merge_and_unload().eval(), tokenizer=word_pieces(), device="cpu"
        )
    flags = ["--adapter", f"other={tmp_path / 'other'}"]
    with serve(tmp_path / "served", *flags) as server:
        replies = at_once(*(partial(server.client.classify, TEXTS, adapter=name) for name in references))
    for reference, reply in zip(references.values(), replies, strict=True):
        assert reply.classifications[1].entities
        for text, result in zip(TEXTS, reply.classifications, strict=True):
            assert_same(result, text, reference(text, aggregation_strategy="simple"))
    assert run_check(read_config(["--model", str(tmp_path / "served"), *flags], {}))
    assert capsys.readouterr().out.count("as the pipeline's in 4 of 4 texts") == 2


def test_check_fails_on_wrong_entities(bert, monkeypatch, capsys):
    monkeypatch.setattr(entities, "softmax", lambda scores: -scores)
    assert not run_check(read_config(["--model", str(bert[2])], {}))
    assert "as the pipeline's in 0 of 4 texts" in capsys.readouterr().out
