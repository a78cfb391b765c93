"""The soak at a small size. Its callers are seeded, and nothing in it is timed."""

from tests.soak.run import soak
from tests.support.server import PATIENCE

WANTED = {
    ("stream", "OK"): 60,
    ("unary", "OK"): 30,
    ("stall", "OK"): 5,
    ("stream", "RESOURCE_EXHAUSTED"): 50,
    ("cancel", "CANCELLED"): 5,
    ("deadline", "DEADLINE_EXCEEDED"): 5,
    ("invalid", "INVALID_ARGUMENT"): 10,
}


def has_seen_everything(found):
    return found.swaps >= 10 and all(found.outcomes[outcome] >= count for outcome, count in WANTED.items())


def test_every_call_ends_rightly_and_nothing_leaks(checkpoints):
    size = 3 * 2**16  # one context with AVX-512, which pads these narrow heads
    found = soak(checkpoints["llama"], 1, 4, size, seconds=PATIENCE, enough=has_seen_everything)
    assert found.faults == []
    assert has_seen_everything(found)
    assert found.metrics["tokenwire_cached_prompt_tokens_total"] > 0
