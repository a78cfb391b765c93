"""An engine on a fake model, whose every logit depends on its whole paged context."""

import zlib

import numpy as np

from tests.support.jobs import byte_vocabulary, make_job
from tokenwire_server.engine.batch import BLOCK_TOKENS, HostLogits
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.cache.window import WindowCache
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.engine.speculation import step_cost
from tokenwire_server.engine.speculation.drafter import Drafter

WINDOW = 20
BREAKS_THE_MODEL = 3


def logits_after(context, window):
    seed = zlib.crc32(np.concatenate([context, window]).astype(np.int32))
    return np.random.default_rng(seed).random(byte_vocabulary().size, np.float32)


def plain_answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens, tokens[-WINDOW:]).argmax()))
    return tokens[len(prompt) :]


class FakeRunner:
    """One layer sees the whole context and one slides. Their caches hold token ids."""

    def __init__(self, block_count, window_count=0):
        self.caches = [np.full((n, BLOCK_TOKENS), -1) for n in (block_count, window_count or block_count)]

    def copy_block(self, source, target):
        for cache, start, to in zip(self.caches, source, target, strict=True):
            cache[to] = cache[start]

    def run(self, batch):
        if BREAKS_THE_MODEL in batch.token_ids[batch.positions == 0]:
            raise RuntimeError("injected")
        seen = []
        for cache, tables in zip(self.caches, (batch.block_tables, batch.window_tables), strict=True):
            by_row = np.repeat(tables, np.diff(batch.row_starts), axis=0)
            for table, position, token_id in zip(by_row, batch.positions, batch.token_ids, strict=True):
                cache[table[position // BLOCK_TOKENS], position % BLOCK_TOKENS] = token_id
            seen.append([cache[by_row[row]].ravel()[: batch.positions[row] + 1] for row in batch.logit_rows])
        rows = [logits_after(whole, sliding[-WINDOW:]) for whole, sliding in zip(*seen, strict=True)]
        return HostLogits(np.array(rows, np.float32).reshape(-1, byte_vocabulary().size), batch.draws)


def stepped_by_hand(block_count, max_running, step_tokens, speculate=False, window_count=0):
    windows = WindowCache(window_count, WINDOW, step_tokens) if window_count else None
    drafter = Drafter(step_cost.CPU) if speculate else None
    runner = FakeRunner(block_count, window_count)
    cache = KVCache(block_count, windows=windows, copy_block=runner.copy_block)
    return Engine(runner, Scheduler(cache, max_running, step_tokens, drafter))


def next_step(engine):
    """The work of the next step that has any, or none once no job is left."""
    while not (step := engine.step()) and not engine.is_idle:
        engine.wait()
    return step


def run_to_the_end(engine):
    steps = []
    while step := next_step(engine):
        steps.append([work.length for work in step])
    return steps


def add(engine, prompt, count, **options):
    job, delivered = make_job(prompt, max_new_tokens=count, temperature=0, **options)
    engine.submit(job)
    return delivered
