"""A multi-token head drafts on the kernels, from the hidden states that the graphs have stored."""

import numpy as np
import pytest
import torch

from tests.gpu.support import GRAPHS, flags_for, note_steps, saved
from tests.support.drafts import dictate_drafts, fix_host_time, note_drafts
from tests.support.engines import backend_for
from tests.support.models.families import random_family_model
from tests.support.models.heads import Head
from tests.support.models.reference import Reference
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.runners.torch.sampling import DeviceLogits
from tokenwire_server.startup import capacity, draft

pytestmark = pytest.mark.usefixtures("quick_starts")

NEW_TOKENS = 12


@pytest.mark.parametrize("family", ["qwen3_5_text", "glm4_moe"])
def test_it_starts_drafting_while_the_engine_runs_ahead(family, tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "_DRAFT_STEP_TOKENS_GPU", 4)
    monkeypatch.setattr(draft, "_TIMED_STEPS", 1)
    monkeypatch.setattr(draft, "_cost", lambda *steps, timed=draft._cost: timed(*steps) and 0.05)
    fix_host_time(monkeypatch, 0.1)
    dictate_drafts(monkeypatch, [], wrong_every=1)  # so that all drafts are the head's
    head = Head(model := random_family_model(family))
    answer = Reference(saved(model, tmp_path)).answer({"prompt": "Hi"})
    head.learn(text := answer.prompt_ids + answer.token_ids[:NEW_TOKENS])
    head.save(tmp_path)
    with backend_for(tmp_path, *flags_for(2, len(text))) as backend:
        engine = backend.backend
        assert (backend.reason, engine.overlap) == (GRAPHS, True)
        steps, drafts = note_steps(engine.runner), note_drafts(engine)
        with monkeypatch.context() as patch:
            patch.delattr(DeviceLogits, "fetch")
            backend.check((answer, None), new_tokens=NEW_TOKENS)
        assert None not in steps
        assert any(drafts)
        assert len(steps) <= NEW_TOKENS - 4

        engine.runner.run(Batch.of([Span(text[:3], 0, [0], 1)]))
        found = engine.scheduler.drafter._models[0]._runner.run(Batch.of([Span(text[1:4], 0, [0], 1)]))
        with torch.no_grad():
            np.testing.assert_allclose(found.fetch()[0], head.logits(text[:4])[-1], atol=1e-3)
