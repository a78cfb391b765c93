"""Zero-shot classification on tiny models, against transformers' pipeline."""

from functools import partial

import pytest
from transformers import AutoModelForSequenceClassification, pipeline

import tokenwire
from tests.http.clients import serve
from tests.support.models.checkpoints import CONTEXT
from tests.tasks.tiny_models import TEXTS, encoder_tokenizer, random_weights
from tokenwire_server.config.reading import read_config
from tokenwire_server.serving.prepare import zero_shot
from tokenwire_server.startup.check.command import run_check

CANDIDATES = ["travel", "a {refund}", "Küche"]
BART = {"bos_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 1, "decoder_layers": 2}
BART |= {"decoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
close = partial(pytest.approx, abs=1e-4)


def save_inference_model(folder, model_type, labels, **settings):
    names = {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
    model = random_weights(AutoModelForSequenceClassification, model_type, **names | settings)
    tokenizer = encoder_tokenizer()
    tokenizer.model_max_length = CONTEXT
    if model_type == "bart":
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = [
            "input_ids",
            "attention_mask",
        ]
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return pipeline("zero-shot-classification", model=model, tokenizer=tokenizer, device="cpu")


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    reference = save_inference_model(folder, "bart", ["contradiction", "neutral", "entailment"], **BART)
    with serve(folder) as server:
        yield server, reference, folder


def assert_as_the_pipeline(server, reference, texts, truncation=None, **options):
    reply = server.client.classify(texts, truncation=truncation, **options)
    assert reply.labels == tuple(options["candidate_labels"])
    for text, result in zip(texts, reply.classifications, strict=True):
        expected = reference(text, **options)
        assert result.label == expected["labels"][0]
        assert dict(zip(reply.labels, result.probabilities, strict=True)) == close(
            dict(zip(expected["labels"], expected["scores"], strict=True))
        )


@pytest.mark.parametrize(
    "options",
    [{}, {"multi_label": True}, {"candidate_labels": ["one"]}, {"hypothesis_template": "{{It}} is on {0}!"}],
)
def test_an_encoder_decoder(bart, options):
    assert_as_the_pipeline(*bart[:2], TEXTS[:3], **{"candidate_labels": CANDIDATES} | options)


def test_two_labels_with_entailment_first(tmp_path):
    reference = save_inference_model(tmp_path, "bert", ["ENTAILMENT", "not_entailment"])
    with serve(tmp_path) as server:
        for multi_label in (False, True):
            assert_as_the_pipeline(
                server, reference, TEXTS[:3], candidate_labels=CANDIDATES, multi_label=multi_label
            )


def test_only_the_text_is_cut(bart):
    texts, labels = ["tide " * CONTEXT], ["a", "long " * (CONTEXT // 7)]
    with pytest.raises(tokenwire.InvalidRequestError, match=r"inputs\[0\].* tokens with its hypothesis"):
        bart[0].client.classify(texts, candidate_labels=labels)
    assert_as_the_pipeline(*bart[:2], texts, "keep_start", candidate_labels=labels)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(
            ({"hypothesis_template": template}, "hypothesis_template.*must have one {}")
            for template in ("None.", "{} {}", "{", "{label}", "{0.__class__}", "{:>999999999}")
        ),
        ({"inputs": [("a", "b")]}, r"inputs\[0\].*must be one text"),
        ({"inputs": ["a"] * 200, "candidate_labels": ["b"] * 100}, "20000 pairs"),
        ({"candidate_labels": ["b" * 5000]}, r"candidate_labels\[0\].*5000 bytes"),
        ({"candidate_labels": None, "multi_label": True}, "multi_label.*needs candidate_labels"),
        ({"activation": "sigmoid"}, "activation.*cannot go with"),
        ({"stride": 0}, "stride.*labels each token"),
    ],
)
def test_refusals(bart, options, cause):
    with pytest.raises(tokenwire.InvalidRequestError, match=cause):
        bart[0].client.classify(**{"inputs": ["a"], "candidate_labels": CANDIDATES} | options)


def test_a_model_without_entailment_is_refused(tmp_path):
    save_inference_model(tmp_path, "bert", ["NEGATIVE", "POSITIVE"])
    with serve(tmp_path) as server:
        with pytest.raises(tokenwire.InvalidRequestError, match=r"entailment.*has NEGATIVE, POSITIVE"):
            server.client.classify("a", candidate_labels=CANDIDATES)
        with pytest.raises(ValueError, match="candidate_labels is empty"):
            server.client.classify("a", candidate_labels=[])


def test_check(bart, monkeypatch, capsys):
    config = read_config(["--model", str(bart[2])], {})
    assert run_check(config)
    assert "zero-shot" in capsys.readouterr().out
    monkeypatch.setattr(zero_shot, "softmax", lambda scores: scores)
    assert not run_check(config)
