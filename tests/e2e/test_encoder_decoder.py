from functools import partial

import pytest

from tests.support.models.reference import Reference
from tests.support.server import Server
from tokenwire import InvalidRequestError

FLAN = "google/flan-t5-small"
PROMPT = "Translate to German: My old friend lives in a small house near the sea."


@pytest.fixture(scope="module")
def server():
    with Server(FLAN) as server:
        yield server


def test_it_streams_as_transformers_answers(server):
    info = server.client.info()
    assert (info.backend, info.encoder_decoder, info.context_tokens) == ("batching", True, 512)
    ask = partial(server.client.generate, PROMPT, temperature=0, max_new_tokens=30, top_logprobs=0)
    reference = Reference(FLAN)
    expected = reference.answer({"prompt": PROMPT}, 30)
    expected.check(ask())
    reference.answer({"prompt": PROMPT}, 30, repetition_penalty=3.0).check(ask(repetition_penalty=3))

    with server.steps(hold_at=3) as steps:
        stream = server.client.stream(PROMPT, temperature=0)
        first = next(stream)
        assert first.text
        assert first.summary is None
        steps.released.set()
        assert first.text + "".join(chunk.text for chunk in stream) == expected.text


def test_the_prompt_has_a_context_of_its_own_and_keeps_its_end_token(server):
    reply = server.client.generate(
        "word " * 600, truncation="keep_start", max_new_tokens=2, echo_prompt=True, skip_special_tokens=False
    )
    assert (reply.summary.usage.prompt_tokens, reply.summary.usage.truncated_prompt_tokens) == (512, 89)
    assert "word</s>" in reply.text


def test_prompt_logprobs_are_refused(server):
    with pytest.raises(InvalidRequestError, match="an encoder-decoder model has none"):
        server.client.generate(PROMPT, prompt_logprobs=True)


def test_a_candidate_is_scored_as_the_decoders_labels(server):
    reference, texts = Reference(FLAN), ["Mein Freund wohnt am Meer.", "Nein"]
    for text, score in zip(texts, server.client.score(PROMPT, candidates=texts).scores, strict=True):
        loss = reference.model(**reference.tokenizer(PROMPT, text_target=text, return_tensors="pt")).loss
        assert -score.logprob / score.token_count == pytest.approx(loss.item(), rel=1e-4)
