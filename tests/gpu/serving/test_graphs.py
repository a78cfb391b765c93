"""Every step of ordinary traffic replays a graph, whatever it mixes, and gives what it would without one."""

import random
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.gpu.test_engine import AT_FULL_SPEED
from tests.gpu.test_patches import FAMILIES, TOO_NEW, on_kernels
from tests.support.devices import DEVICE, PATHS
from tests.support.engines import backend_for
from tests.support.jobs import make_job
from tests.support.models.checkpoints import random_model, save_random
from tests.support.models.families import random_family_model
from tests.support.models.family_configs import rope
from tests.support.models.family_table import ROW_OF
from tests.support.models.reference import STORY, Reference
from tests.support.models.tokenizers import byte_level
from tests.support.runners import random_sequences
from tests.support.server import Server
from tests.tasks.tiny_models import random_weights, scores_of
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.graph_inputs import Bucket
from tokenwire_server.runners.torch.graphs import decode_buckets, mixed_buckets
from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.linear import experts
from tokenwire_server.runners.torch.kernels.residual import Residual
from tokenwire_server.runners.torch.patches import recurrence
from tokenwire_server.runners.torch.patches.operations import FusedAttention, FusedMlp
from tokenwire_server.runners.torch.runner import TorchRunner


def note_steps(runner):
    """A list that gets each step's bucket, or None if it ran without a graph."""
    seen, replay, forward = [], runner.graphs.replay, runner._forward
    runner.graphs.replay = lambda bucket, batch: seen.append(bucket) or replay(bucket, batch)
    runner._forward = lambda *given: seen.append(None) or forward(*given)
    return seen


def test_steps_of_64_callers_who_keep_arriving_replay_a_graph(monkeypatch):
    """At a card's own limits. The graphs are empty, since the interpreter would take an hour over them."""
    callers, step_tokens, context, draw = 64, 1024, 1024, random.Random(0)
    monkeypatch.setattr(gpu.GraphRecorder, "record", lambda self, work: lambda: None)
    model = random_model("llama", num_hidden_layers=1).to(DEVICE)
    runner = TorchRunner(model, AdapterHooks(model))
    runner.use_kernels(32)
    runner.allocate(blocks := callers * context // 16)
    buckets = [*decode_buckets(callers), *mixed_buckets(callers, step_tokens)]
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


@pytest.mark.parametrize("name", ["gemma2", "hybrid"])
def test_mixed_steps_give_the_answers_of_transformers(checkpoints, name):
    reference = Reference(checkpoints[name])
    answers = [reference.answer({"prompt": STORY[n:][:n]}) for n in (2, 50, 9, 20, 1)]
    with backend_for(
        checkpoints[name], "--runner", "torch", "--max-running", 3, "--max-context", 64
    ) as backend:
        assert backend.reason == f"{AT_FULL_SPEED}, which matches the stock model"
        steps = note_steps(backend.backend.runner)
        backend.check(*((answer, None) for answer in answers))
    assert None not in steps
    assert {bucket.mixed for bucket in steps} == {False, True}


@pytest.fixture(scope="module")
def adapted(fine_tunes):
    flags = (f"--adapter=a={fine_tunes['head'].folder}", "--max-running", 4, "--max-context", 24)
    with backend_for(fine_tunes["llama"].folder, *flags) as backend:
        yield backend.backend.runner, backend.load(fine_tunes["head"].folder, 2).weights


@pytest.mark.parametrize(
    ("spans", "tokens"),
    [
        pytest.param([(1, 1), (14, 1), (1, 1)], 16, id="no padding"),
        pytest.param([(17, 0), (2, 2), (1, 1)], 32, id="a chunk without logits, and a scored one"),
        pytest.param([(1, 0), (1, 1)], 16, id="single tokens of which one has no logits"),
        pytest.param([(3, 0)], 16, id="no logits"),
        pytest.param([(5, 5)], None, id="more logits than sequences may run"),
    ],
    ids=str,
)
def test_a_mixed_graph_gives_and_stores_what_the_kernels_do_without_it(adapted, monkeypatch, spans, tokens):
    """Each span is its tokens and its rows of logits. Every other one has an adapter."""
    (runner, adapter), texts = adapted, random_sequences([24, 24, 24])
    cache = [tensor for layer in runner._cache.layers for tensor in layer]
    batch = Batch.of(
        [
            Span(texts[n][5 : 5 + count], 5, [2 * n + 1, 2 * n], logits, adapter if n % 2 else None)
            for n, (count, logits) in enumerate(spans)
        ]
    )

    @torch.inference_mode()
    def outcome():
        torch.manual_seed(0)
        for tensor in cache:
            tensor.normal_()
        return runner.run(batch).fetch().copy(), [tensor.clone() for tensor in cache]

    runner.run(
        Batch.of([Span(texts[n][:22], 0, [n, 2 + n], 1, adapter) for n in (0, 1)])
    )  # leaves the buffers full
    assert next((bucket.tokens for bucket in runner.graphs.buckets if bucket.fits(batch)), None) == tokens
    logits, stored = outcome()
    monkeypatch.setattr(runner, "graphs", None)
    expected_logits, expected_stored = outcome()
    np.testing.assert_allclose(logits, expected_logits, atol=1e-3)
    torch.testing.assert_close(stored, expected_stored, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_kind_of_family_replays_a_mixed_step(name, monkeypatch):
    runner = on_kernels(random_family_model(name), monkeypatch)
    batch = Batch.of([Span([30], 0, [0], 1), Span([40, 50], 0, [1], 1, state_slots=(2, 3))])
    expected, bucket = runner.run(batch).fetch(), Bucket(4, 2, mixed=True)
    with ExitStack() as undo:
        for patch in runner.patches():
            patch.install(undo)
        graphs = runner.new_graphs(bucket, 16, [None])
        graphs.add([bucket], lambda: None)
        np.testing.assert_allclose(graphs.run(batch).cpu(), expected, atol=1e-3)


@pytest.mark.parametrize(
    "name", [name for name, row in ROW_OF.items() if row.path != "generate" and name not in TOO_NEW]
)
def test_every_batched_family_can_be_captured(name, monkeypatch):
    """This finds a model's own code that waits for the device, so no kernel needs to run."""
    monkeypatch.setattr(launching, "launch", lambda *_, **__: None)
    for owner in (experts, recurrence, FusedAttention, FusedMlp, Residual):
        monkeypatch.setattr(owner, "self_test", lambda *_: None)
    runner = on_kernels(random_family_model(name), monkeypatch)
    buckets = [Bucket(2, 2), Bucket(4, 2, mixed=True)]
    with ExitStack() as undo:
        for patch in runner.patches():
            patch.install(undo)
        graphs = runner.new_graphs(buckets[-1], 16, [None])
        graphs.add(buckets, lambda: None)
        assert len(graphs.run(Batch.of([Span([30], 0, [0], 1)]))) == 1


def test_a_classifier_runs_in_the_graphs(tmp_path):
    model = random_weights(AutoModelForSequenceClassification, "llama", pad_token_id=None)
    model.save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    texts = ["Good", "Not at all"]
    with Server(tmp_path, *PATHS["torch"], "--max-running", 2, "--max-context", 12) as server:
        steps = note_steps(server.backend.runner)
        results = server.client.classify(texts).classifications
    assert steps
    assert None not in steps
    for text, found in zip(texts, results, strict=True):
        assert found.scores == pytest.approx(scores_of(model, byte_level()(text)), abs=5e-4)


def test_a_hybrid_without_its_kernels_gets_no_graphs(checkpoints, monkeypatch):
    monkeypatch.setattr(recurrence, "self_test", lambda *_: 1 / 0)
    with backend_for(checkpoints["hybrid"], "--max-running", 1, "--max-context", 8) as backend:
        assert "no CUDA graphs, because the model's recurrent layers run in plain torch" in backend.reason


@pytest.mark.parametrize(
    "parameters",
    [
        rope("dynamic", factor=4.0),
        rope("longrope", short_factor=[1.5] * 8, long_factor=[4.0] * 8, original_max_position_embeddings=32),
    ],
    ids=["dynamic", "longrope"],
)
def test_a_rope_that_cannot_change_within_the_context_keeps_the_graphs(tmp_path, parameters):
    save_random(tmp_path, "llama", max_position_embeddings=64, rope_parameters=parameters)
    with backend_for(tmp_path, "--runner", "torch", "--max-running", 2, "--max-context", 8) as backend:
        assert backend.reason == f"{AT_FULL_SPEED}, which matches the stock model"
        backend.check((Reference(tmp_path).answer({"prompt": "Hello"}), None))


@pytest.mark.parametrize(
    ("max_running", "sizes"),
    [(1, [1]), (5, [1, 2, 4, 5]), (64, [1, 2, 4, 8, 16, 24, 32, 48, 64]), (4096, [224, 240, 256])],
)
def test_the_decode_buckets_reach_the_largest_batch(max_running, sizes):
    assert [bucket.tokens for bucket in decode_buckets(max_running)][-len(sizes) :] == sizes
