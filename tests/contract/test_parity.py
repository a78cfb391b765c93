"""In float32, greedy tokens and logprobs equal transformers', alone and in a batch."""

from functools import cache, partial

import pytest

from tests.support.devices import PATHS, REAL_GPU
from tests.support.models.checkpoints import SMOL
from tests.support.models.reference import INPUTS, NEW_TOKENS, Reference
from tests.support.server import Server

FROM_THE_HUB = [] if REAL_GPU else [SMOL]  # a GPU host may have no network


@cache
def answers(source):
    reference = Reference(source)
    return [reference.answer(entry) for entry in INPUTS]


@pytest.mark.parametrize(
    "name", ["llama", "hybrid", "gemma2", "qwen2", "qwen3", "mistral", "gpt2", "resized", *FROM_THE_HUB]
)
def test_answers_equal_transformers(checkpoints, path, name):
    source = name if name == SMOL else checkpoints[name]
    # The native runner has no GPT-2, and left to choose, the server takes the next best.
    flags, runner = ([], "torch") if (name, path) == ("gpt2", "native") else (PATHS[path], path)
    expected = answers(source)
    assert len({tuple(answer.token_ids) for answer in expected}) == len(INPUTS)

    with Server(source, "--dtype", "float32", *flags) as server:
        info = server.client.info()
        assert (info.runner or info.backend, info.dtype) == (runner, "float32")
        ask = partial(server.client.generate, temperature=0, max_new_tokens=NEW_TOKENS, top_logprobs=0)
        for entry, answer in zip(INPUTS, expected, strict=True):
            answer.check(ask(**entry))
        replies, steps = server.together([partial(ask, **entry, cache_salt="again") for entry in INPUTS])
        for reply, answer in zip(replies, expected, strict=True):
            answer.check(reply)
        assert path == "generate" or steps < 2 * NEW_TOKENS, "the requests did not share steps"
