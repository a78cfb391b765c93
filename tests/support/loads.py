"""The property that no load changes a bit of a reply: random requests, under random engine limits."""

from collections import Counter
from dataclasses import replace
from functools import cache

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.jobs import byte_vocabulary, make_request
from tests.support.runners import random_sequences
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import Constraint, Envelope, Output
from tokenwire_server.decoding.constraints.grammar import grammar_of
from tokenwire_server.decoding.constraints.guide import GrammarCompiler
from tokenwire_server.decoding.generation_job import GenerationJob
from tokenwire_server.engine.batch import blocks_for
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.cache.window import WindowCache, window_quota
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.engine.speculation import step_cost
from tokenwire_server.engine.speculation.draft_model import DraftModel
from tokenwire_server.engine.speculation.drafter import Drafter

CONTEXT = 320  # more than one segment of attention
STEMS = [[], *random_sequences([40, 250])]
# Replies of two tokens repeat themselves, so drafts are made; sampled, many of those are wrong.
FEW_TOKENS = {10: 50.0, 11: 47.0}
FORM = grammar_of(Constraint("regex", ["(name=[a-c]{2}; size=[0-9]; )+"]))

requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            list.__add__, st.sampled_from(STEMS), st.lists(st.integers(4, 6), min_size=1, max_size=5)
        ),
        "arrives": st.integers(0, 10),
        "tenant": st.sampled_from("ab"),
        "adapter": st.integers(0, 2),
        "has_grammar": st.sampled_from([False, False, True]),
        "sampling": st.fixed_dictionaries(
            {
                "max_new_tokens": st.sampled_from([1, 20, 60]),
                "temperature": st.sampled_from([0, 0.8, 2]),
                "repetition_penalty": st.sampled_from([1, 1.02]),
                "logit_bias": st.sampled_from([{}, FEW_TOKENS]),
            }
        ),
    }
)
loads = st.fixed_dictionaries(
    {
        "threads": st.sampled_from([1, 2, 3]),
        "spare_blocks": st.integers(0, 3),
        "max_running": st.integers(2, 6),
        "step_tokens": st.integers(7, 90),
        "speculate": st.booleans(),
        "fail_every": st.sampled_from([0, 5]),
    }
)
PLAIN = {
    "threads": 1,
    "spare_blocks": 0,
    "max_running": 1,
    "step_tokens": CONTEXT,
    "speculate": False,
    "fail_every": 0,
}


def check_same_bits(
    runner_with, adapters=(None,), rope_switch=None, examples=25, draft_runner=None, head_of=None
):
    """`runner_with(threads)` gives a runner, and `head_of(runner)` its head. Requests pick `adapters`."""
    seen = Counter()

    def answers(requests, seen, threads, spare_blocks, fail_every, speculate, **limits):
        runner, blocks = runner_with(threads), blocks_for(CONTEXT) + spare_blocks
        states = 2 * limits["max_running"] + spare_blocks if runner.cache_spec.state_bytes else 0
        window, windows = runner.cache_spec.window, None
        if window and limits["max_running"] > 1:  # alone, sliding layers keep every block
            count = window_quota(window, limits["step_tokens"]) + 3 * spare_blocks
            windows = WindowCache(count, window, limits["step_tokens"])
        runner.allocate(blocks, states, windows.pool.size if windows else 0)
        models = []
        if speculate and (drafting := head_of(runner) if head_of else draft_runner):
            drafting.allocate(blocks)
            models.append(DraftModel(_Counted(drafting, seen), 0.05, 250, CONTEXT - 20, bool(head_of)))
        limits["drafter"] = Drafter(step_cost.CPU, *models) if speculate else None

        def copy_block(source, target):
            seen["partial hits"] += 1
            runner.copy_block(source, target)

        scheduler = Scheduler(KVCache(blocks, rope_switch, states, windows, copy_block), **limits)
        engine = Engine(
            _Flaky(runner, fail_every, seen), scheduler
        )  # stepped by hand, so that a seed decides everything
        jobs = [_job(request, adapters) for request in requests]
        clock = 0
        while (step := engine.step()) or clock <= max(request["arrives"] for request in requests):
            for work in filter(lambda work: work.draft, step):
                whole = work.sequence.computed == work.start + work.length
                seen["right drafts" if whole else "wrong drafts"] += 1
                if not models:
                    seen[_origin(work)] += 1
            for request, (job, _) in zip(requests, jobs, strict=True):
                if request["arrives"] == clock:
                    engine.submit(job)
            scheduler.audit()
            clock += 1
        replies = [Chunk.join(delivered) for _, delivered in jobs]
        seen["preemptions"] += scheduler.running_set.preemptions
        seen["prefix hits"] += sum(reply.summary.usage.cached_prompt_tokens > 0 for reply in replies)
        return [(reply.token_ids, reply.logprobs, reply.summary.finish_reason) for reply in replies]

    @settings(max_examples=examples)
    @given(st.lists(requests, min_size=3, max_size=6), loads)
    def check(requests, load):
        alone = [answers([request], Counter(), **PLAIN)[0] for request in requests]
        # A request that comes again is drafted from its first reply.
        requests, alone = [*requests, requests[0] | {"arrives": 15}], [*alone, alone[0]]
        assert answers(requests, seen, **load) == alone

    check()
    drafts = {"right drafts", "wrong drafts"}
    drafts |= {"draft model's steps"} if draft_runner or head_of else {"own text", "other replies", "grammar"}
    hits = {"prefix hits"} if runner_with(1).cache_spec.state_bytes else {"prefix hits", "partial hits"}
    assert set(+seen) == {"preemptions", "failed steps", *hits, *drafts}


def _origin(work):
    """Where a draft from text must have come from."""
    if work.sequence.generation.guide:
        return "grammar"
    known = work.sequence.tokens[: work.start + work.length - len(work.draft)]
    return "own text" if set(work.draft) <= set(known) else "other replies"


@cache
def _guide():
    """Compiled once, since that starts a process."""
    vocabulary = byte_vocabulary().ending_at([1])
    return GrammarCompiler(vocabulary, starts_text=False).compile(FORM, vocabulary, make_request().sampling)


class _Counted:
    def __init__(self, runner, seen):
        self._runner, self._seen = runner, seen

    def run(self, batch):
        self._seen["draft model's steps"] += 1
        return self._runner.run(batch)


class _Flaky:
    """A runner that fails some steps of several requests, after it has written all that they write."""

    def __init__(self, runner, fail_every, seen):
        self._runner, self._fail_every, self._seen, self._steps = runner, fail_every, seen, 0

    def run(self, batch):
        logits = self._runner.run(batch)
        self._steps += 1
        if self._fail_every and self._steps % self._fail_every == 0 and len(batch.adapters) > 1:
            self._seen["failed steps"] += 1
            raise MemoryError
        return logits


def _job(request, adapters):
    delivered = []
    plain = make_request(request["prompt"], Output(top_logprobs=2), **request["sampling"])
    adapted = replace(
        plain,
        envelope=Envelope("test", tenant=request["tenant"]),
        adapter=adapters[request["adapter"] % len(adapters)],
    )
    guide = _guide().fork() if request["has_grammar"] else None
    return GenerationJob(adapted, byte_vocabulary(), delivered.append, guide=guide), delivered
