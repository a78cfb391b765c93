"""Drafts save steps and change nothing else."""

import pytest

from tests.support.devices import PATHS
from tests.support.scripted import CONTEXT, prompt_for
from tests.support.server import Server


@pytest.fixture(scope="module")
def servers(checkpoints):
    flags = (checkpoints["scripted"], *PATHS["native"])
    with Server(*flags) as drafting, Server(*flags, "--speculation", "off") as plain:
        yield drafting, plain


def reply_and_steps(server, **options):
    with server.steps() as steps:
        reply = server.client.generate(prompt_for("endless"), top_logprobs=1, seed=3, **options)
    summary = reply.summary
    return (reply.text, reply.token_ids, reply.logprobs, summary.finish_reason, summary.usage), steps.count


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 37},
        {"max_new_tokens": 2 * CONTEXT},
        {"stop": ["ticktock" * 17]},
        {"frequency_penalty": 2},
        {"temperature": 2, "repetition_penalty": 1.1},
    ],
    ids=["token limit", "full context", "stop inside a draft", "a penalty breaks the loop", "sampled"],
)
def test_a_reply_that_repeats_itself_is_the_same_in_fewer_steps(servers, options):
    (drafted, few), (plain, many) = (reply_and_steps(s, **{"temperature": 0} | options) for s in servers)
    assert drafted == plain
    assert many == len(plain[1])
    assert few < many / 2
