"""When a draft model is asked, and what it saves, counted in steps."""

from tests.support.fake_model import FakeRunner, add, plain_answer, run_to_the_end
from tests.support.jobs import byte_vocabulary
from tokenwire_server.api.reply import Chunk
from tokenwire_server.engine.batch import HostLogits
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.engine.speculation import step_cost
from tokenwire_server.engine.speculation.draft_model import DraftModel
from tokenwire_server.engine.speculation.drafter import Drafter

BLOCKS = 200
PROMPT = list(range(10, 110))


class Guesser(FakeRunner):
    """The served model itself, and sure of it; or with a `sign` of -1, always wrong."""

    def __init__(self, sign=1):
        super().__init__(BLOCKS)
        self.sign, self.steps = sign, []

    def run(self, batch):
        self.steps.append(len(batch.token_ids))
        return HostLogits(super().run(batch).values * 1e4 * self.sign)


def engine_with(guesser, cost=0.1, context=10_000, blocks=BLOCKS):
    model = DraftModel(guesser, cost, byte_vocabulary().size, context)
    return Engine(FakeRunner(BLOCKS), Scheduler(KVCache(blocks), 32, 256, Drafter(step_cost.CPU, model)))


def steps_to_answer(engine, prompts, count):
    replies = [add(engine, prompt, count, ignore_eos=True) for prompt in prompts]
    steps = run_to_the_end(engine)
    assert [Chunk.join(reply).token_ids for reply in replies] == [plain_answer(p, count) for p in prompts]
    engine.scheduler.audit()
    return len(steps)


def test_right_guesses_save_steps():
    assert steps_to_answer(engine_with(Guesser()), [PROMPT], 200) < 25


def test_its_cache_is_right_again_after_a_preemption():
    engine = engine_with(Guesser(), blocks=20)
    assert steps_to_answer(engine, [PROMPT, PROMPT[::-1]], 200) < 70
    assert engine.scheduler.running_set.preemptions


def test_it_backs_off_from_wrong_guesses_and_comes_back():
    engine = engine_with(guesser := Guesser(-1))
    add(engine, PROMPT, 900, ignore_eos=True)
    for _ in range(400):
        engine.step()
    assert len(guesser.steps) < 400 / 3
    guesser.sign = 1
    assert len(run_to_the_end(engine)) < 100


def test_it_is_not_asked_under_load_nor_if_it_is_slow():
    guesser = Guesser()
    steps_to_answer(engine_with(guesser), [[10 + n, 5] for n in range(8)], 30)
    steps_to_answer(engine_with(guesser, cost=0.5), [PROMPT], 30)
    assert not guesser.steps


def test_a_long_prompt_is_read_in_parts_and_once():
    engine, prompt = engine_with(guesser := Guesser()), PROMPT * 7
    steps_to_answer(engine, [prompt], 30)
    assert guesser.steps[:2] == [256, 256]
    guesser.steps.clear()
    assert steps_to_answer(engine, [[*prompt, 7]], 30) < 10
    assert max(guesser.steps) <= 16


def test_it_stops_at_its_own_context():
    engine = engine_with(guesser := Guesser(), context=120)
    steps_to_answer(engine, [PROMPT], 60)
    assert 100 < sum(guesser.steps) <= 120


def test_its_failure_harms_no_reply(caplog):
    guesser = Guesser()
    guesser.caches = None
    assert steps_to_answer(engine_with(guesser), [PROMPT], 30) == 30
    assert caplog.text.count("drafting failed") == len(guesser.steps) == 1
