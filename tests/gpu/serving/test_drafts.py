"""Drafts are verified inside the graphs, and the host reads no logits."""

import pytest

from tests.gpu.support import GRAPHS, flags_for, note_steps
from tests.support.drafts import dictate_drafts, fix_host_time, note_drafts
from tests.support.engines import backend_for
from tests.support.jobs import make_job
from tests.support.models.reference import Reference
from tests.support.server import wait_until
from tokenwire_server.api.reply import Chunk
from tokenwire_server.runners.torch.sampling import DeviceLogits
from tokenwire_server.startup import capacity

pytestmark = pytest.mark.usefixtures("quick_starts")

ROWS, NEW_TOKENS = 8, 10


@pytest.fixture(autouse=True)
def rows_for_drafts(monkeypatch):
    monkeypatch.setattr(capacity, "_DRAFT_STEP_TOKENS_GPU", ROWS)
    fix_host_time(monkeypatch, 0.1)


def watch(backend, patch, texts):
    """Lists that get each step's bucket, and each draft's fate."""
    assert backend.reason == GRAPHS
    dictate_drafts(patch, texts, wrong_every=6)
    patch.delattr(DeviceLogits, "fetch")
    return note_steps(backend.backend.runner), note_drafts(backend.backend)


@pytest.mark.parametrize("name", ["hybrid", "gpt2", "qlora"])
def test_right_and_wrong_drafts_give_transformers_answers(checkpoints, fine_tunes, monkeypatch, name):
    if name == "qlora":
        folder, answers = fine_tunes[name].folder, fine_tunes[name].answers[:1]
    else:
        reference = Reference(folder := checkpoints[name])
        answers = [reference.answer({"prompt": prompt}) for prompt in ("Hi", "Well")]
    context = len(answers[-1].prompt_ids) + NEW_TOKENS
    with backend_for(folder, *flags_for(len(answers), context)) as backend:
        steps, drafts = watch(backend, monkeypatch, [a.prompt_ids + a.token_ids for a in answers])
        backend.check(*((answer, None) for answer in answers), new_tokens=NEW_TOKENS)
    assert None not in steps
    assert set(drafts) == {False, True}
    assert len(steps) < NEW_TOKENS


def test_a_sampled_reply_is_the_one_without_drafts(one_layer, monkeypatch):
    """The first is drawn by the graph alone, and the second's rows are edited."""
    prompts, options = [[4, 5], [6]], [{"top_p": 0.9}, {"frequency_penalty": 2}]

    def texts(backend):
        jobs = [
            make_job(prompt, max_new_tokens=NEW_TOKENS, temperature=2, ignore_eos=True, **own)
            for prompt, own in zip(prompts, options, strict=True)
        ]
        for job, _ in jobs:
            backend.backend.submit(job)
        wait_until(lambda: all(chunks and chunks[-1].summary for _, chunks in jobs))
        return [job.request.prompt_ids + Chunk.join(chunks).token_ids for job, chunks in jobs]

    with backend_for(one_layer[0], *flags_for(2, 12)) as backend:
        with monkeypatch.context() as patch:
            patch.setattr(backend.backend.scheduler, "drafter", None)
            plain = texts(backend)
        steps, drafts = watch(backend, monkeypatch, plain)
        assert texts(backend) == plain
    assert all(bucket and not bucket.mixed for bucket in steps)
    assert set(drafts) == {False, True}
