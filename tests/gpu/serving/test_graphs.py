"""Every step of ordinary traffic replays a graph, whatever it mixes, and gives what it would without one."""

import random

import pytest
from transformers import AutoModelForSequenceClassification

from tests.gpu.support import GRAPHS, flags_for, note_steps, saved
from tests.support.devices import DEVICE, PATHS
from tests.support.engines import backend_for
from tests.support.jobs import make_job
from tests.support.models.checkpoints import random_model, save_random
from tests.support.models.family_configs import rope
from tests.support.models.reference import Reference
from tests.support.models.tokenizers import byte_level
from tests.support.runners import torch_runner
from tests.support.server import Server
from tests.tasks.tiny_models import random_weights, scores_of
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.graphs import decode_buckets, mixed_buckets

pytestmark = pytest.mark.usefixtures("quick_starts")


def test_steps_of_64_callers_who_keep_arriving_replay_a_graph(monkeypatch):
    """At a card's own limits. The graphs are empty, since the interpreter would take an hour over them."""
    callers, step_tokens, context, draw = 64, 1024, 1024, random.Random(0)
    monkeypatch.setattr(gpu.GraphRecorder, "record", lambda self, work: lambda: None)
    model = random_model("llama", num_hidden_layers=1).to(DEVICE)
    runner = torch_runner(model, use_kernels=True, context=4)
    runner.allocate(blocks := callers * context // 16)
    buckets = [*decode_buckets(callers), *mixed_buckets(callers, step_tokens, above=callers)]
    runner.graphs = runner.new_graphs(buckets[-1], context, [None])
    runner.graphs.add(buckets, lambda: None)
    engine = Engine(runner, Scheduler(KVCache(blocks), callers, step_tokens), overlap=True)
    steps, jobs, tokens = note_steps(runner), [], 0
    for _ in range(400):
        jobs = [job for job in jobs if not job.over]
        while len(jobs) < callers:
            prompt = draw.choices(range(4, 250), k=draw.randint(32, 512))
            jobs.append(make_job(prompt, max_new_tokens=draw.randint(64, 192), temperature=0)[0])
            engine.submit(jobs[-1])
        tokens += sum(work.length for work in engine.step())
    assert len(steps) == 400
    assert None not in steps
    assert sum(bucket.mixed for bucket in steps) > 120
    assert sum(bucket.tokens for bucket in steps) < 1.1 * tokens


def test_a_classifier_runs_in_the_graphs(tmp_path):
    model = random_weights(AutoModelForSequenceClassification, "llama", pad_token_id=None)
    saved(model, tmp_path)
    texts = ["Good", "Not at all"]
    with Server(tmp_path, *PATHS["torch"], "--max-running", 2, "--max-context", 12) as server:
        steps = note_steps(server.backend.runner)
        results = server.client.classify(texts).classifications
    assert steps
    assert None not in steps
    for text, found in zip(texts, results, strict=True):
        assert found.scores == pytest.approx(scores_of(model, byte_level()(text)), abs=5e-4)


@pytest.mark.parametrize(
    "parameters",
    [
        rope("dynamic", factor=4.0),
        rope("longrope", short_factor=[1.5] * 2, long_factor=[4.0] * 2, original_max_position_embeddings=32),
    ],
    ids=["dynamic", "longrope"],
)
def test_a_rope_that_cannot_change_within_the_context_keeps_the_graphs(tmp_path, parameters):
    """On transformers' class, whose own rope would wait for the device to learn the length."""
    save_random(
        tmp_path, "gpt_neox", num_hidden_layers=1, max_position_embeddings=64, rope_parameters=parameters
    )
    with backend_for(tmp_path, *flags_for(2, 6)) as backend:
        assert backend.reason == GRAPHS
        backend.check((Reference(tmp_path).answer({"prompt": "Hi"}), None))


@pytest.mark.parametrize(
    ("max_running", "sizes"),
    [(1, [1]), (5, [1, 2, 4, 5]), (64, [1, 2, 4, 8, 16, 24, 32, 48, 64]), (4096, [224, 240, 256])],
)
def test_the_decode_buckets_reach_the_largest_batch(max_running, sizes):
    assert [bucket.tokens for bucket in decode_buckets(max_running)][-len(sizes) :] == sizes
