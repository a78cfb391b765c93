"""Released classifiers and embedders, through gRPC and HTTP, against the libraries that they come from."""

import asyncio

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

import tokenwire
from tests.http.clients import call, openai_client, serve
from tests.support.models.reference import STORY
from tests.support.processes import BIN, run

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "I loved it!",
    "Dull, and far too long.",
    " Où est ma commande ? 📦\n",
    "Berlin has 3.7 million people.",
    STORY,
]


def assert_close(ours, expected, tolerance):
    print(f"worst distance: {np.abs(np.array(ours) - expected).max():.2g}")
    np.testing.assert_allclose(ours, expected, atol=tolerance, rtol=0)


def test_a_sentiment_classifier():
    expected = pipeline("text-classification", SENTIMENT, top_k=None, device="cpu")(TEXTS)
    best = [entries[0]["label"] for entries in expected]
    probabilities = [[e["score"] for e in sorted(entries, key=lambda e: e["label"])] for entries in expected]
    with serve(SENTIMENT) as server:
        result, data = server.client.classify(TEXTS), call(server, "/classify", {"input": TEXTS}).json["data"]
    assert result.labels == ("NEGATIVE", "POSITIVE")
    assert [each.label for each in result.classifications] == [each["label"] for each in data] == best
    assert_close([each.probabilities for each in result.classifications], probabilities, 1e-5)
    assert_close([each["probs"] for each in data], probabilities, 1e-5)


def test_an_embedder():
    texts = [*TEXTS, STORY * 20]
    expected = SentenceTransformer(EMBEDDER, device="cpu").encode(texts)

    async def one_each(address):
        async with tokenwire.AsyncClient(address) as client:
            results = await asyncio.gather(*(client.embed(text, truncation="keep_start") for text in texts))
        return [result.vectors[0] for result in results]

    with serve(EMBEDDER, "--threads", 2) as server:
        assert_close(asyncio.run(one_each(server.address)), expected, 1e-5)
        with pytest.raises(tokenwire.InvalidRequestError, match=r"inputs\[5\]: .* the model takes 256"):
            server.client.embed(texts)
        for options in ({}, {"encoding_format": "float"}):  # its default is base64
            reply = openai_client(server).embeddings.create(
                model=EMBEDDER, input=texts, extra_body={"truncation": "keep_start"}, **options
            )
            assert_close([entry.embedding for entry in reply.data], expected, 1e-5)
        assert reply.tokenwire["truncated_prompt_tokens"] > 0
        assert reply.usage.prompt_tokens > 256


def test_a_reranker():
    query, model = "How many people live in Berlin?", CrossEncoder(RERANKER, device="cpu")
    pairs, ranked = [(query, text) for text in TEXTS], model.rank(query, TEXTS, top_k=3)
    with serve(RERANKER) as server:
        scores = [each.scores[0] for each in server.client.classify(pairs).classifications]
        body = {"query": query, "documents": TEXTS, "top_n": 3, "return_documents": True}
        results = call(server, "/v1/rerank", body).json["results"]
    assert_close(scores, model.predict(pairs), 1e-4)
    assert [each["index"] for each in results] == [each["corpus_id"] for each in ranked]
    assert_close([each["relevance_score"] for each in results], [each["score"] for each in ranked], 1e-4)
    assert results[0]["document"] == {"text": TEXTS[3]}


def test_check_as_a_command():
    result = run(BIN / "tokenwire-server", "--check", "--model", EMBEDDER)
    assert (result.returncode, result.stdout.split()[-1]) == (0, "PASSED"), result.stderr
    assert "worst distance of a vector" in result.stdout
