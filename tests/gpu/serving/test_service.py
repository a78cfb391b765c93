"""Requests that are sampled on the device get what the host's sampler gives them."""

from functools import partial

import pytest

from tests.support.devices import PATHS
from tests.support.server import Server

REQUESTS = [
    {"temperature": 0, "top_logprobs": 3},
    {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 2, "frequency_penalty": 1, "top_logprobs": 0},
    {"temperature": 1, "top_k": 0, "min_new_tokens": 5, "logit_bias": {1: 50}},
    {"temperature": 2, "regex": "[a-f]{3}-[0-9]{4}"},
    {"temperature": 1, "prompt_logprobs": True},
]


def test_a_mixed_batch_equals_the_generate_backend(checkpoints):
    replies = {}
    for path, flags in PATHS.items():
        with Server(checkpoints["llama"], *flags, "--gpu-kernels", "off") as server:
            ask = partial(server.client.generate, "Hello", temperature=0.7, seed=3, max_new_tokens=12)
            replies[path], _ = server.together([partial(ask, **request) for request in REQUESTS])

    def entries(reply):
        return [
            e for entry in (*reply.prompt_logprobs[1:], *reply.logprobs) for e in (entry, *entry.top_logprobs)
        ]

    for ours, expected in zip(replies["torch"], replies["generate"], strict=True):
        assert (ours.token_ids, ours.text) == (expected.token_ids, expected.text)
        assert [e.token_id for e in entries(ours)] == [e.token_id for e in entries(expected)]
        logprobs = [entry.logprob for entry in entries(expected)]
        assert [entry.logprob for entry in entries(ours)] == pytest.approx(logprobs, abs=3e-4)
