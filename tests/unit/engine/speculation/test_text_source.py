"""What drafts from text save, counted in steps, and whose replies they come from."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.support.fake_model import run_to_the_end
from tests.support.jobs import byte_vocabulary, make_request
from tests.support.models.tokenizers import SPECIALS
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import Constraint, Envelope
from tokenwire_server.decoding.constraints.grammar import grammar_of
from tokenwire_server.decoding.constraints.guide import GrammarCompiler
from tokenwire_server.decoding.generation_job import GenerationJob
from tokenwire_server.engine.batch import HostLogits
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.engine.speculation import step_cost
from tokenwire_server.engine.speculation.drafter import Drafter
from tokenwire_server.engine.speculation.text.predictor import Predictor

END = 1
VOCABULARY = byte_vocabulary().ending_at([END])
SENTENCE = "Pack my box with 5 dozen liquor-jugs!"


def ids(text):
    return [len(SPECIALS) + byte for byte in text.encode()]


class Writer:
    """An engine on a model that writes whatever it is told to."""

    def __init__(self):
        self.engine = Engine(self, Scheduler(KVCache(400), 32, 256, Drafter(step_cost.CPU)))
        self.rows = 0

    def run(self, batch):
        logits = np.zeros((len(batch.logit_rows), VOCABULARY.size), np.float32)
        for row, position in zip(logits, batch.positions[batch.logit_rows], strict=True):
            row[self._tokens[min(position + 1, len(self._tokens) - 1)]] = 1
        self.rows += len(logits)
        return HostLogits(logits, batch.draws)

    def steps(self, reply, prompt="?", constraint=None, adapter=None, callers=1, **envelope):
        self._tokens, self.rows, replies = [*ids(prompt + reply), END], 0, []
        for _ in range(callers):
            request = make_request(ids(prompt), temperature=0, max_new_tokens=1000)
            request = replace(request, envelope=Envelope("test", **envelope), adapter=adapter)
            guide = constraint and GrammarCompiler(VOCABULARY, False).compile(
                grammar_of(constraint), VOCABULARY, request.sampling
            )
            replies.append(delivered := [])
            self.engine.submit(GenerationJob(request, VOCABULARY, delivered.append, guide=guide))
        count = len(run_to_the_end(self.engine))
        assert {Chunk.join(delivered).text for delivered in replies} == {reply}
        self.engine.scheduler.audit()
        return count


def noise(seed, length):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=length))


@pytest.fixture(autouse=True)
def _one_secret(monkeypatch):
    """The secret decides which contexts collide in a table, and so the counts."""
    monkeypatch.setattr("secrets.token_bytes", bytes)


def test_a_copy_takes_few_steps():
    assert Writer().steps(noise(0, 200), prompt=noise(0, 200) + ":") < 25


def test_text_that_cannot_be_guessed_wastes_few_rows():
    writer = Writer()
    writer.steps(noise(1, 600), prompt=noise(2, 200))
    assert writer.rows < 1.1 * 600


def test_earlier_replies_teach_a_format_whose_values_differ():
    writer = Writer()
    for seed in range(12):
        values = [noise(3 * seed + index, 3) for index in range(3)]
        reply = json.dumps(dict(zip(["CUSTOMER", "FIRM", "DELIVERY"], values, strict=True)))
        steps = writer.steps(reply)
    assert steps <= 9 + 6 < len(reply) / 3


def test_a_repeated_label_takes_one_step_and_no_row_for_its_end():
    writer = Writer()
    assert [writer.steps("billing") for _ in range(8)][-1] == 1
    assert writer.rows == len("billing") + 1


def test_a_grammars_forced_text_needs_no_earlier_reply():
    choices = Constraint("choices", [SENTENCE, "No."])
    assert Writer().steps(SENTENCE, constraint=choices) <= 4 < len(SENTENCE) <= Writer().steps(SENTENCE)


class Adapter:
    weights = None

    def __init__(self, version):
        self.version = version


@pytest.mark.parametrize(
    "other",
    [{"principal": "b"}, {"principal": "a", "cache_salt": "x"}, {"principal": "a", "adapter": Adapter(1)}],
)
def test_one_scopes_replies_never_speed_up_anothers(other):
    writer, fresh = Writer(), Writer()
    assert [writer.steps(SENTENCE, principal="a") for _ in range(8)][-1] <= 4
    for _ in range(3):
        assert (writer.steps(SENTENCE, **other), writer.rows) == (fresh.steps(SENTENCE, **other), fresh.rows)


def test_a_large_step_follows_few_sequences_until_drafts_pay(monkeypatch):
    writer, learn, learned = Writer(), Predictor.learn, []
    monkeypatch.setattr(Predictor, "learn", lambda *given: learned.append(learn(*given)))
    writer.steps(noise(1, 100), callers=16)
    assert len(learned) < 16 * 100 / 4
    assert [writer.steps(SENTENCE, callers=16) for _ in range(8)][-1] < len(SENTENCE) / 4


def test_a_failure_to_draft_harms_no_reply(monkeypatch, caplog):
    monkeypatch.setattr(Predictor, "of", None)
    assert Writer().steps("a" * 30) == 31
    assert caplog.text.count("drafting failed") == 1
