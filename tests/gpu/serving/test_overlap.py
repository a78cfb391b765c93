"""The engine queues a step before the last one's tokens are known, and no reply changes."""

import copy
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.devices import PATHS
from tests.support.drafts import dictate_drafts, fix_host_time
from tests.support.fake_model import WINDOW, FakeRunner, next_step, plain_answer
from tests.support.jobs import byte_vocabulary, make_job, make_request
from tests.support.server import Server, wait_until
from tokenwire_server.api.errors import InternalError
from tokenwire_server.api.reply import Chunk, FinishReason
from tokenwire_server.api.request import Output
from tokenwire_server.decoding.completion import Completion
from tokenwire_server.decoding.generation_job import GenerationJob
from tokenwire_server.engine.batch import blocks_for, placeholder_id
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.cache.window import WindowCache, window_quota
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.engine.speculation import step_cost
from tokenwire_server.engine.speculation.drafter import Drafter

CONTEXT = 64
LETTERS = [i for i in range(byte_vocabulary().size) if byte_vocabulary().bytes_of(i) in (b"a", b"b", b"c")]
END = 1
VOCABULARY = byte_vocabulary().ending_at([END])


class Device:
    """A runner that only queues its work. That runs in order on another thread, as on a GPU's stream."""

    def __init__(self, block_count, window_count=0, fails=lambda number, batch: False, spoiled=(), lost=()):
        """A step that `fails` is not queued, a `spoiled` one gives NaN, and a `lost` one raises later."""
        self.events, self.batches = [], []
        self._model, self._queue = FakeRunner(block_count, window_count), ThreadPoolExecutor(1)
        self._fails, self._spoiled, self._lost, self._tokens = fails, spoiled, lost, {}

    def run(self, batch):
        assert batch.positions.max() < CONTEXT
        self.batches.append(batch)
        if self._fails(len(self.batches), batch):
            raise MemoryError
        self.events.append("queue")
        self._step = self._queue.submit(self._compute, len(self.batches), batch)
        return self

    def sample(self, rows, edits):
        def draw(step):
            outputs = step.result().sample(rows, edits)()
            self._tokens = {
                placeholder_id(row): output.token_id for row, output in zip(rows, outputs, strict=True)
            }
            return outputs

        drawn = self._queue.submit(draw, self._step)
        return lambda: self.events.append("wait") or drawn.result()

    def fetch(self, start=0, end=None):
        return self._step.result().fetch(start, end)

    def _compute(self, number, batch):
        time.sleep(0.0002)
        token_ids = [
            token_id if token_id >= 0 else self._tokens.get(token_id, 0) for token_id in batch.token_ids
        ]
        if number in self._lost:
            raise RuntimeError("injected")
        if number in self._spoiled:  # it leaves wrong keys and values behind
            logits = self._model.run(replace(batch, token_ids=np.zeros_like(batch.token_ids)))
            return replace(logits, values=logits.values * np.nan)
        return self._model.run(replace(batch, token_ids=np.array(token_ids)))


class NeverTwice:
    """A grammar in which no letter follows itself, so that a mask made one token late shows."""

    def __init__(self, is_slow):
        self.is_slow, self._last = is_slow, None

    def allowed(self):
        return np.isin(np.arange(byte_vocabulary().size), [i for i in (*LETTERS, END) if i != self._last])

    def advance(self, token_id):
        self._last = token_id

    def fork(self):
        return copy.copy(self)


def engine_on(device, overlap=True, blocks=8, max_running=4, step_tokens=32, windows=0, speculate=False):
    cache = KVCache(blocks, windows=WindowCache(windows, WINDOW, step_tokens) if windows else None)
    drafter = Drafter(step_cost.GPU) if speculate else None
    return Engine(device, Scheduler(cache, max_running, step_tokens, drafter), overlap=overlap)


def finish(engine):
    while next_step(engine):
        engine.scheduler.audit()
    assert engine.scheduler.cache.usage == 0


@pytest.mark.parametrize(
    ("overlap", "order"),
    [
        (True, "queue  queue wait text send  queue wait text send  wait text send"),
        (False, "queue wait text send  queue wait text send  queue wait text send"),
    ],
)
def test_the_next_step_is_queued_before_the_last_ones_tokens_are_read(monkeypatch, overlap, order):
    device, add = Device(8), Completion.add
    monkeypatch.setattr(Completion, "add", lambda *given: device.events.append("text") or add(*given))
    engine = engine_on(device, overlap)
    request = make_request([4, 5], max_new_tokens=3, ignore_eos=True)
    engine.submit(GenerationJob(request, byte_vocabulary(), lambda _: device.events.append("send")))
    finish(engine)
    assert device.events == order.split()
    assert [batch.token_ids.min() < 0 for batch in device.batches] == [False, overlap, overlap]


@pytest.mark.parametrize(("host_share", "order"), [(0.1, "a{18,}wd{4}w+a{15,}"), (0.9, "a+")])
def test_overlap_is_given_up_only_while_drafts_pay_for_the_idle_time(monkeypatch, host_share, order):
    """Only a third of the reply can be guessed. A step is queued ahead, drafted, or waited for."""
    text, guessable = [4, *plain_answer([4], 62)], []
    dictate_drafts(monkeypatch, guessable, wrong_every=999)
    fix_host_time(monkeypatch, host_share)
    engine, kinds = engine_on(Device(8), speculate=True), ""
    job, delivered = make_job([4], max_new_tokens=62, temperature=0, ignore_eos=True)
    engine.submit(job)
    while step := next_step(engine):
        kinds += "d" if step[0].draft else "a" if step[0].sequence.awaits_token else "w"
        guessable[:] = [text[:36]] if len(delivered) >= 18 else []
    assert re.fullmatch(order, kinds[:-1])
    assert Chunk.join(delivered).token_ids == text[1:]


def test_all_of_a_steps_tokens_are_delivered_in_one_message():
    engine, messages = engine_on(Device(8)), []
    engine.executor.one_message = lambda: nullcontext(messages.append([]))
    for token_id in (4, 5, 6):
        request = make_request([token_id], max_new_tokens=2, ignore_eos=True)
        engine.submit(GenerationJob(request, byte_vocabulary(), lambda chunk: messages[-1].append(chunk)))
    finish(engine)
    assert [len(message) for message in messages if message] == [3, 3]


requests = st.fixed_dictionaries(
    {
        "prompt": st.sampled_from([14, 30, 1, 58]).map(lambda length: [4] * length),
        "grammar": st.sampled_from([None, None, "quick", "slow"]),
        "scored": st.sampled_from([False, False, True]),
        "arrives": st.integers(0, 6),
        "cancelled_after": st.none() | st.none() | st.integers(1, 5),
        "sampling": st.fixed_dictionaries(
            {
                "max_new_tokens": st.sampled_from([1, 7, 100]),
                "temperature": st.sampled_from([0, 1]),
                "stop": st.sampled_from([(), ("ab",), ("cac", "bb")]),
                "stop_token_ids": st.sampled_from([(), (), LETTERS[:1]]),
                "repetition_penalty": st.sampled_from([1, 1, 1.02]),
                "frequency_penalty": st.sampled_from([0, 0, 0.1]),
                "logit_bias": st.sampled_from([19.6, 0, None]).map(
                    lambda end: {} if end is None else dict.fromkeys(LETTERS, 20) | {END: end}
                ),
            }
        ),
    }
)

LONG = {"prompt": [4] * 14, "grammar": "quick", "scored": False, "arrives": 0, "cancelled_after": None}
LONG["sampling"] = {"logit_bias": {END: -100}}


def job_for(request):
    """A job and what it delivers. Its caller leaves as soon as it has had `cancelled_after` tokens."""
    delivered = []

    def deliver(chunk):
        delivered.append(chunk)
        if len(Chunk.join(delivered).token_ids) == request["cancelled_after"]:
            job.cancel()

    output = Output(top_logprobs=1 if request["scored"] else None, prompt_logprobs=request["scored"])
    plain = make_request(request["prompt"], output, **request["sampling"])
    guide = request["grammar"] and NeverTwice(request["grammar"] == "slow")
    job = GenerationJob(
        replace(plain, room=CONTEXT - len(plain.prompt_ids)), VOCABULARY, deliver, guide=guide
    )
    return job, delivered


def test_replies_equal_those_without_overlap_or_drafts(monkeypatch):
    seen = Counter()
    fix_host_time(monkeypatch, 0.15)

    def replies(requests, overlap, spare_blocks, fail_every, slides=False, speculate=False, **limits):
        blocks = blocks_for(CONTEXT) + spare_blocks
        windows = window_quota(WINDOW, limits["step_tokens"]) + spare_blocks if slides else 0
        device = Device(
            blocks, windows, lambda number, batch: number % fail_every == 0 and len(batch.adapters) > 1
        )
        engine = engine_on(
            device, overlap, blocks, windows=windows, speculate=speculate and overlap, **limits
        )
        jobs = [*map(job_for, requests)]
        for clock in range(7):
            for request, (job, _) in zip(requests, jobs, strict=True):
                if request["arrives"] == clock:
                    engine.submit(job)
            next_step(engine)
        finish(engine)
        seen["placeholders"] += sum(batch.token_ids.min() < 0 for batch in device.batches)
        seen["drafts"] += sum(bool(batch.draws and batch.draws.guesses) for batch in device.batches)
        seen["preemptions"] += engine.scheduler.running_set.preemptions
        return [[*map(without_times, delivered)] for _, delivered in jobs]

    def without_times(chunk):
        summary = chunk.summary
        return replace(chunk, summary=summary and (summary.finish_reason, summary.matched_stop))

    def joined(chunks):
        """A prompt's scores come in chunks that follow the steps."""
        return [e for c in chunks for e in c.prompt_logprobs], [c for c in chunks if not c.prompt_logprobs]

    @settings(max_examples=100)
    @example([LONG, LONG], {"spare_blocks": 0, "fail_every": 5, "max_running": 2, "step_tokens": 40})
    @given(
        st.lists(requests, min_size=2, max_size=5),
        st.fixed_dictionaries(
            {
                "spare_blocks": st.integers(0, 2),
                "slides": st.booleans(),
                "speculate": st.booleans(),
                "fail_every": st.sampled_from([5, 10**6]),
                "max_running": st.sampled_from([4, 2, 1]),
                "step_tokens": st.integers(8, 40),
            }
        ),
    )
    def check(requests, load):
        overlapped = replies(requests, True, **load)
        assert [*map(joined, overlapped)] == [*map(joined, replies(requests, False, **load))]
        for chunks in overlapped:
            reason, stop = chunks[-1].summary or ("cancelled", "")
            seen["stop string" if len(stop) > 1 else reason] += 1

    check()
    ends = {FinishReason[name] for name in ("EOS", "STOP", "MAX_TOKENS", "CONTEXT_FULL")}
    assert set(+seen) == {*ends, "stop string", "cancelled", "preemptions", "placeholders", "drafts"}


@pytest.mark.parametrize(
    "fault", [{"fails": lambda number, _: number == 3}, {"spoiled": [3]}], ids=["queue", "NaN"]
)
def test_the_tokens_before_a_failed_step_are_sent_before_its_error(fault):
    engine = engine_on(Device(8, **fault))
    job, delivered = make_job([4], temperature=0, ignore_eos=True)
    engine.submit(job)
    finish(engine)
    assert Chunk.join(delivered[:-1]).token_ids == plain_answer([4], 2)
    assert isinstance(delivered[-1], InternalError)


def test_a_request_that_resumed_from_a_step_in_flight_does_not_share_its_failure():
    prompt, device = [4] * 20, Device(8, spoiled=[1])
    engine = engine_on(device)
    (first, failed), (second, delivered) = (
        make_job(prompt, max_new_tokens=3, temperature=0) for _ in range(2)
    )
    engine.submit(first)
    engine.step()
    engine.submit(second)
    finish(engine)
    assert 16 in device.batches[1].positions[device.batches[1].row_starts[:-1]]
    assert [type(item) for item in failed] == [InternalError]
    assert Chunk.join(delivered).token_ids == plain_answer(prompt, 3)


def test_text_that_cannot_be_made_fails_its_own_request_alone():
    engine = engine_on(Device(8))
    jobs = [make_job([n], max_new_tokens=4, temperature=0, ignore_eos=True) for n in (4, 5)]
    jobs[0][0].accept = lambda token: 1 / 0
    for job, _ in jobs:
        engine.submit(job)
    finish(engine)
    assert [type(item) for item in jobs[0][1]] == [InternalError]
    assert Chunk.join(jobs[1][1]).token_ids == plain_answer([5], 4)


def test_a_step_that_fails_on_the_device_ends_the_engine_and_leaves_no_reply_waiting():
    engine, (job, delivered) = engine_on(Device(8, lost=[1])), make_job([4], max_new_tokens=3)
    engine.submit(job)
    engine.start()
    wait_until(lambda: not engine.alive)
    assert [type(item) for item in delivered] == [InternalError]


def test_a_server_gives_the_same_replies_under_real_grammars(checkpoints):
    requests = [
        {"regex": "[a-f]{3}-[0-9]{4}"},
        {"json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 2}},
        {"regex": "[a-c]+", "stop": ["ab", "ca"], "min_p": 0.01},
        {"repetition_penalty": 2, "frequency_penalty": 1, "prompt_logprobs": True},
    ]
    replies = {}
    with Server(checkpoints["llama"], *PATHS["torch"], "--gpu-kernels", "off") as server:
        ask = partial(server.client.generate, "Hello", seed=3, temperature=2, max_new_tokens=20)
        for overlap in (False, True):
            server.backend.overlap = overlap
            together, _ = server.together([partial(ask, **request) for request in requests])
            replies[overlap] = [(r.token_ids, r.text, r.summary.matched_stop) for r in together]
    assert replies[True] == replies[False]
    assert replies[True][2][2] in ("ab", "ca")
