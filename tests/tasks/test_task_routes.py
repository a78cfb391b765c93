"""Hugging Face's tasks, and the routes of Cohere, Jina and text-embeddings-inference, on tiny models."""

import base64
import json
from functools import partial

import numpy as np
import pytest
from sentence_transformers import util
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling
from transformers import pipeline

from tests.http.clients import HELLO, call, hub_client, serve
from tests.support.models.encoders import save_encoder
from tests.tasks.test_embed import PROMPTS, build, saved
from tests.tasks.test_entities import LONG, STRATEGIES, save_tagger, word_pieces
from tests.tasks.test_zero_shot import CANDIDATES, save_inference_model
from tests.tasks.tiny_models import TEXTS, encoder_tokenizer, scores_of

TEXT, PAIR = TEXTS[1], {"text": TEXTS[0], "text_pair": TEXTS[1]}
close = partial(np.testing.assert_allclose, atol=2e-4, rtol=1e-4)


def like(expected):
    """JSON with its floats made approximate."""
    if isinstance(expected, dict):
        return {key: like(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [*map(like, expected)]
    return pytest.approx(float(expected), abs=2e-4) if isinstance(expected, float | np.floating) else expected


def post(server, path="/", **body):
    response = call(server, path, body)
    assert response.status == 200, response.text
    return response.json


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Servers with each shape of reply, and the pipelines of the two tasks."""
    folder = tmp_path_factory.mktemp("classifier")
    zero_shot = save_inference_model(folder, "bert", ["contradiction", "neutral", "entailment"])
    labelling = pipeline(
        "text-classification", model=zero_shot.model, tokenizer=zero_shot.tokenizer, device="cpu"
    )
    with serve(folder) as server, serve(folder, "--reply-shape", "pipeline") as shaped:
        yield server, shaped, labelling, zero_shot


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    model = build(folder, "bert", Pooling(32), Normalize(), prompts=PROMPTS)
    with serve(saved(model, folder / "saved")) as server:
        yield server, model, folder / "saved"


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    model = save_encoder(folder := tmp_path_factory.mktemp("reranker"), "bert", "classify", num_labels=1)
    with serve(folder) as server:
        yield server, lambda *pair: scores_of(model, encoder_tokenizer()(*pair))[0]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    reference = save_tagger(folder := tmp_path_factory.mktemp("tagger"), "bert", word_pieces())
    with serve(folder) as server:
        yield server, reference


def test_text_classification(classifier):
    server, shaped, reference, _ = classifier
    for options in ({}, {"top_k": 2}, *({"top_k": 3, "function_to_apply": f} for f in ("sigmoid", "none"))):
        found = hub_client(server).text_classification(TEXT, **options)
        assert [*map(dict, found)] == like(reference(TEXT, **options))
    assert post(server, inputs=[TEXT, PAIR], parameters={"top_k": None}) == like(
        reference([TEXT, PAIR], top_k=None)
    )
    for inputs in (TEXT, PAIR, [TEXT], [TEXT, PAIR]):
        for parameters in ({}, {"top_k": 1}, {"top_k": None}):
            assert post(shaped, inputs=inputs, parameters=parameters) == like(reference(inputs, **parameters))
    response = call(shaped, "/", {"inputs": LONG, "parameters": {"truncation": True}})
    assert response.json == like(reference(LONG, truncation=True))
    assert json.loads(response.headers["x-tokenwire"])["truncated_prompt_tokens"] > 0


def test_zero_shot_classification(classifier):
    server, shaped, _, reference = classifier
    for options in ({}, {"multi_label": True, "hypothesis_template": "It is {}."}):
        found = hub_client(server).zero_shot_classification(TEXT, CANDIDATES, **options)
        expected = reference(TEXT, CANDIDATES, **options)
        assert [[each.label for each in found], [each.score for each in found]] == like(
            [expected["labels"], expected["scores"]]
        )
    for inputs, labels in ((TEXT, CANDIDATES), (TEXTS[:2], "a, b c,")):
        assert post(shaped, inputs=inputs, parameters={"candidate_labels": labels}) == like(
            reference(inputs, labels)
        )


def test_token_classification(tagger):
    server, reference = tagger
    for options in ({}, *({"aggregation_strategy": each} for each in STRATEGIES)):
        assert post(server, inputs=TEXTS, parameters=options) == like(reference(TEXTS, **options))
    options = {"aggregation_strategy": "max", "ignore_labels": ["PER"], "stride": 4}
    found = hub_client(server).token_classification(LONG, **options)
    assert [*map(dict, found)] == like([each | {"entity": None} for each in reference(LONG, **options)])
    [entry], [result] = (
        post(server, "/classify", input=TEXT)["data"],
        server.client.classify(TEXT).classifications,
    )
    assert entry["entities"] == like([*map(vars, result.entities)])
    assert call(server, "/info").json["model_pipeline_tag"] == "token-classification"


def test_feature_extraction_and_sentence_similarity(embedder):
    server, model, folder = embedder
    client, (encoder, pooling, _) = hub_client(server), model
    close(client.feature_extraction(TEXT), model.encode(TEXT))
    close(client.feature_extraction(TEXTS, prompt_name="query"), model.encode(TEXTS, prompt_name="query"))
    close(client.feature_extraction(LONG, truncate=True), model.encode(LONG))
    close(
        client.feature_extraction(TEXT, normalize=False, dimensions=8),
        pooling(encoder(model.preprocess([TEXT])))["sentence_embedding"][0, :8].detach(),
    )
    cosines = util.cos_sim(model.encode(TEXT), model.encode(TEXTS))[0]
    close(client.sentence_similarity(TEXT, TEXTS), cosines)
    with serve(folder, "--reply-shape", "pipeline") as shaped:
        close(post(shaped, inputs=TEXTS)["embeddings"], model.encode(TEXTS))
        close(post(shaped, inputs={"source_sentence": TEXT, "sentences": TEXTS})["similarities"], cosines)


def test_only_teis_route_normalizes_unasked(embedder):
    with serve(embedder[2].parent / "base", "--task", "embed") as server:
        [raw] = np.array(server.client.embed(TEXT).vectors)
        assert abs(np.linalg.norm(raw) - 1) > 0.1
        close(post(server, inputs=TEXT), raw)
        close(post(server, "/embed", inputs=TEXT), [raw / np.linalg.norm(raw)])
        close(server.client.embed(TEXT, normalize=True).vectors, [raw / np.linalg.norm(raw)])
        other = np.array(server.client.embed("Hi").vectors[0])
        close(hub_client(server).sentence_similarity(TEXT, ["Hi"]), [util.cos_sim(raw, other).item()])


def test_coheres_and_jinas_embeddings(embedder):
    server, model, _ = embedder
    queries, documents = model.encode_query(TEXTS), model.encode_document(TEXTS)
    close(post(server, "/v1/embed", texts=TEXTS, input_type="search_query")["embeddings"], queries)
    close(
        post(server, "/v2/embed", texts=TEXTS, input_type="clustering")["embeddings"]["float"],
        model.encode(TEXTS),
    )
    reply = post(server, "/v2/embed", texts=TEXTS, input_type="search_document", embedding_types=["base64"])
    close([np.frombuffer(base64.b64decode(each), "<f4") for each in reply["embeddings"]["base64"]], documents)
    for end, kept in (("END", "The kee"), ("START", " gulls.")):
        reply = post(
            server,
            "/v1/embed",
            texts=[TEXT],
            truncate=end,
            max_tokens=len(encoder_tokenizer().tokenize(kept)),
        )
        close(reply["embeddings"], model.encode([kept]))
    jina = {
        "task": "retrieval.passage",
        "normalized": True,
        "embedding_type": "float",
        "late_chunking": False,
    }
    reply = post(server, "/v1/embeddings", input=[{"text": each} for each in TEXTS], truncate=True, **jina)
    close([each["embedding"] for each in reply["data"]], documents)


def test_reranking(reranker):
    server, score = reranker
    scores = [score("Why?", text) for text in TEXTS]
    order, sigmoids = np.argsort(scores)[::-1].tolist(), (1 / (1 + np.exp(-np.array(scores)))).tolist()
    documents = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        reply = post(server, path, query="Why?", documents=documents, top_n=3, return_documents=True)
        assert reply["results"] == like(
            [{"index": n, "relevance_score": sigmoids[n], "document": documents[n]} for n in order[:3]]
        )
    for path in ("/rerank", "/"):
        assert post(server, path, query="Why?", texts=TEXTS) == like(
            [{"index": n, "score": sigmoids[n]} for n in order]
        )
    reply = post(server, "/rerank", query="Why?", texts=TEXTS, raw_scores=True, return_text=True)
    assert reply == like([{"index": n, "score": scores[n], "text": TEXTS[n]} for n in order])


def test_a_document_is_cut_to_its_tokens_and_the_query_is_not(reranker):
    server, score = reranker
    tokens = encoder_tokenizer().tokenize(LONG)
    expected = score(TEXT, encoder_tokenizer().convert_tokens_to_string(tokens[:5]))
    reply = post(server, "/v2/rerank", query=TEXT, documents=[LONG], max_tokens_per_doc=5)
    assert reply["results"][0]["relevance_score"] == like(1 / (1 + np.exp(-expected)))
    assert reply["tokenwire"]["truncated_prompt_tokens"] == len(tokens) - 5
    [result] = server.client.classify([(TEXT, LONG)], max_text_tokens=5, activation="none").classifications
    assert (result.scores[0], result.probabilities) == (like(expected), ())
    whole = call(server, "/v2/rerank", {"query": LONG, "documents": [LONG], "max_tokens_per_doc": 5})
    assert (whole.status, "the model takes 256" in whole.message) == (400, True)


def test_predict(classifier):
    server, _, reference, _ = classifier
    one, pair = reference([TEXT, PAIR], top_k=None)
    assert post(server, "/predict", inputs=TEXT) == like(one)
    assert post(server, "/predict", inputs=TEXTS[:2]) == like(pair)
    assert post(server, "/predict", inputs=[[TEXT], TEXTS[:2]]) == like([one, pair])
    raw = reference(TEXT, top_k=None, function_to_apply="none")
    assert post(server, "/predict", inputs=TEXT, raw_scores=True) == like(raw)
    reference.tokenizer.truncation_side = "left"
    cut = reference(LONG, top_k=None, truncation=True)
    reference.tokenizer.truncation_side = "right"
    assert post(server, "/predict", inputs=LONG, truncate=True, truncation_direction="Left") == like(cut)


def test_each_tokens_span(tagger):
    server, reference = tagger
    expected = reference.tokenizer(text := TEXTS[2], return_offsets_mapping=True)
    found = server.client.tokenize(text, return_spans=True)
    assert [*zip(found.token_starts, found.token_ends, strict=True)] == expected["offset_mapping"]
    [tokens] = post(server, "/tokenize", inputs=text)
    assert [(each["id"], each["text"]) for each in tokens] == [
        (n, text[slice(*span)])
        for n, span in zip(expected["input_ids"], expected["offset_mapping"], strict=True)
    ]


@pytest.mark.parametrize(
    ("model", "path", "body", "message"),
    [
        ("classifier", "/", {"inputs": []}, "inputs: is empty"),
        ("classifier", "/", {"inputs": ["a", 5]}, "inputs[1]: must be a string"),
        ("classifier", "/", {"inputs": LONG}, "inputs: has "),
        ("classifier", "/", {"inputs": "a", "parameters": {"top_k": 0}}, "parameters.top_k: "),
        (
            "classifier",
            "/",
            {"inputs": "a", "parameters": {"stride": 1}},
            "parameters.stride: is not supported",
        ),
        (
            "classifier",
            "/",
            {"inputs": "a", "parameters": {"candidate_labels": " ,"}},
            "parameters.candidate_labels: is empty",
        ),
        ("classifier", "/", {"messages": HELLO}, "this model is a classifier"),
        ("classifier", "/predict", {"inputs": ["a", "b", "c"]}, "inputs: must be a text or a pair"),
        ("classifier", "/rerank", {"query": "a", "texts": ["b"]}, "this model has 3 labels"),
        ("classifier", "/embed", {"inputs": "a"}, "this model is a classifier"),
        ("tagger", "/", {"inputs": "a", "parameters": {"stride": -1}}, "parameters.stride: must be from 0"),
        ("tagger", "/", {"inputs": [PAIR]}, "inputs[0]: must be one text"),
        ("tagger", "/predict", {"inputs": "a"}, "this model labels each token"),
        ("embedder", "/", {"inputs": [PAIR]}, "inputs: must be a string"),
        (
            "embedder",
            "/",
            {"inputs": {"source_sentence": LONG, "sentences": ["a"]}},
            "inputs.source_sentence: has",
        ),
        (
            "embedder",
            "/",
            {"inputs": {"source_sentence": "a", "sentences": [LONG]}},
            "inputs.sentences[0]: has",
        ),
        (
            "embedder",
            "/embed",
            {"inputs": "a", "truncate": True, "truncation": "refuse"},
            "truncate: contradicts",
        ),
        (
            "embedder",
            "/v2/embed",
            {"texts": ["a"], "embedding_types": ["int8"]},
            "embedding_types[0]: must be 'float'",
        ),
        (
            "embedder",
            "/v2/embed",
            {"texts": ["a"], "output_dimension": 99},
            "output_dimension: must be from 1 to 32",
        ),
        ("embedder", "/v2/embed", {"texts": [TEXT], "max_tokens": 1, "truncate": "NONE"}, "texts[0]: has "),
        ("reranker", "/rerank", {"query": LONG, "texts": ["a"]}, "query: has "),
        ("reranker", "/rerank", {"query": "a", "texts": []}, "texts: is empty"),
        (
            "reranker",
            "/v2/rerank",
            {"query": "a", "documents": [{"id": 1}]},
            "documents[0]: must be a string",
        ),
        (
            "reranker",
            "/v2/rerank",
            {"query": "a", "documents": ["b"], "max_tokens_per_doc": 0},
            "max_tokens_per_doc: must be at least 1",
        ),
    ],
)
def test_refusals(request, model, path, body, message):
    response = call(request.getfixturevalue(model)[0], path, body)
    assert (response.status, response.message[: len(message)]) == (400, message)
