"""Which draft tokens pay."""

from tokenwire_server.engine.speculation.draft import Draft
from tokenwire_server.engine.speculation.step_cost import StepCost


class Decoding:
    def __init__(self, tokens_to_compute=1):
        self.tokens_to_compute = tokens_to_compute


def kept(chances, sequences=1, is_recurrent=False, rows=1):
    drafts, _ = StepCost(6).trimmed(
        {Decoding(rows): Draft([0] * len(chances), chances)}, sequences, is_recurrent
    )
    return sum(len(draft.tokens) for draft in drafts.values())


def test_a_fuller_step_takes_only_surer_tokens():
    assert [kept([0.9, 0.7, 0.5, 0.1], sequences) for sequences in (1, 8, 32, 64)] == [3, 2, 1, 0]


def test_sure_tokens_raise_the_bar_for_those_after_them():
    assert (kept([0.3]), kept([0.99] * 6 + [0.3])) == (1, 6)


def test_a_hybrid_pays_for_the_rows_that_a_wrong_guess_repeats():
    assert [kept([0.9, 0.8, 0.5], is_recurrent=True, rows=rows) for rows in (1, 8, 100)] == [2, 2, 0]
