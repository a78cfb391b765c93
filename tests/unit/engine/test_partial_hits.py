"""Prefix hits that end inside a block, on a fake model."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.fake_model import add, plain_answer, run_to_the_end, stepped_by_hand
from tests.support.jobs import byte_vocabulary, make_request
from tokenwire_server.api.image_inputs import PlacedImage, PromptImages
from tokenwire_server.api.reply import Chunk
from tokenwire_server.decoding.generation_job import GenerationJob

FIRST = [*range(4, 44)]


def computed_and_reported(engine, prompt, **options):
    """The prompt's tokens that were computed, and those that its usage calls cached."""
    delivered = add(engine, prompt, 1, **options)
    computed = sum(map(sum, run_to_the_end(engine)))
    assert Chunk.join(delivered).token_ids == plain_answer(prompt, 1)
    return computed, delivered[-1].summary.usage.cached_prompt_tokens


@pytest.mark.parametrize("window_count", [0, 12])
@pytest.mark.parametrize("shared", [0, 1, 15, 16, 17, 31])
def test_only_the_tokens_after_the_shared_ones_are_computed(shared, window_count):
    engine = stepped_by_hand(16, 1, 64, window_count=window_count)
    assert computed_and_reported(engine, FIRST) == (40, 0)
    assert computed_and_reported(engine, FIRST[:shared] + [99] * 5) == (5, shared // 16 * 16)


def test_the_last_token_is_computed_for_its_logits():
    engine = stepped_by_hand(16, 1, 64)
    computed_and_reported(engine, FIRST)
    assert computed_and_reported(engine, FIRST[:25]) == (1, 16)


def test_another_salt_shares_nothing():
    engine = stepped_by_hand(16, 1, 64)
    computed_and_reported(engine, FIRST)
    assert computed_and_reported(engine, FIRST[:10], cache_salt="other") == (10, 0)


def test_an_evicted_block_is_not_copied():
    engine = stepped_by_hand(4, 1, 64)
    computed_and_reported(engine, FIRST[:20])
    computed_and_reported(engine, [99] * 60)
    assert computed_and_reported(engine, FIRST[:10]) == (10, 0)


def test_a_spoiled_block_fails_only_one_request():
    engine = stepped_by_hand(16, 1, 64)
    computed_and_reported(engine, FIRST)
    run = engine.runner.run
    engine.runner.run = lambda batch: replace(logits := run(batch), values=logits.values * np.nan)
    delivered = add(engine, FIRST[:10], 1)
    run_to_the_end(engine)
    assert "non-finite logits" in str(delivered[-1])
    engine.runner.run = run
    assert computed_and_reported(engine, FIRST[:10]) == (10, 0)


@pytest.mark.parametrize("digests", [(b"a", b"b"), (b"a", None), (None, b"b")])
def test_equal_tokens_may_stand_for_another_picture(digests):
    engine = stepped_by_hand(16, 1, 64)
    for digest, prompt in zip(digests, (FIRST, FIRST[:10]), strict=True):
        request = make_request(prompt, max_new_tokens=1)
        if digest:
            image = PlacedImage(digest, np.arange(2, 4, dtype=np.int32), np.zeros((2, 1, 1), np.float32))
            request = replace(request, images=PromptImages([image]))
        engine.submit(GenerationJob(request, byte_vocabulary(), lambda _: None))
        assert run_to_the_end(engine) == [[len(prompt)]]
