"""Drafts save steps and change nothing else."""

import pytest

from tests.support.devices import PATHS
from tests.support.models.checkpoints import SMOL
from tests.support.models.scripted import CONTEXT, prompt_for
from tests.support.server import Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.settings import Config
from tokenwire_server.startup import draft
from tokenwire_server.startup.deployment import deploy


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


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.5}, {"regex": "[a-z ]{50}"}])
def test_a_draft_model_gives_the_same_reply_in_fewer_steps(checkpoints, monkeypatch, options):
    flags = (checkpoints["llama"], *PATHS["native"])
    monkeypatch.setattr(draft, "_cost", lambda *_: 0.05)
    with Server(*flags, "--draft-model", flags[0]) as drafting, Server(*flags) as plain:
        (drafted, few), (expected, many) = (
            reply_and_steps(server, max_new_tokens=60, **options) for server in (drafting, plain)
        )
    assert drafted == expected
    assert few < many or "regex" in options  # a draft model does not know the grammar


@pytest.mark.parametrize(
    ("served", "guessing", "message"),
    [
        ("llama", "gpt2", "--draft-model: GPT2LMHeadModel is not"),
        ("gpt2", "llama", "--draft-model needs the native runner: .*GPT2LMHeadModel is not"),
        ("llama", SMOL, "--draft-model: its vocabulary is not the served model's"),
        ("llama", "./no-such-folder", "--draft-model: .*no-such-folder"),
    ],
)
def test_a_draft_model_that_cannot_work_is_refused(checkpoints, served, guessing, message):
    guessing = guessing if "/" in guessing else str(checkpoints[guessing])
    with pytest.raises(StartupError, match=message):
        deploy(Config(model=str(checkpoints[served]), draft_model=guessing, device="cpu"))
