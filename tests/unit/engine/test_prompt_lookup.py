"""Which tokens are guessed, and when guessing stops."""

import random

from tokenwire_server.engine.speculation.prompt_lookup import (
    MAX_DRAFT_TOKENS,
    PromptLookup,
    least_useful_chance,
)

ALONE = least_useful_chance(1)


def test_a_draft_continues_the_longest_match_and_not_the_latest():
    lookup = PromptLookup([1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 9, 1, 2, 3, 4])
    assert lookup.draft(2, 0) == [50, 51]


def test_a_loop_is_drafted_past_the_end_of_the_text():
    assert PromptLookup([7, 8, 9] * 2).draft(7, 0) == [7, 8, 9, 7, 8, 9, 7]


def test_any_token_id_can_be_drafted():
    ids = [0, 0xD800, 0xDC00, 262_143]
    assert PromptLookup(ids * 2).draft(4, 0) == ids


def test_a_text_without_repeats_gets_no_draft():
    assert [PromptLookup(range(length)).draft(5, 0) for length in (1, 2, 50)] == [[], [], []]


def test_drafts_grow_while_a_copy_goes_on():
    lookup = PromptLookup(range(100))
    lengths = []
    for token_id in range(40):
        lookup.append(token_id)
        lengths.append(len(lookup.draft(99, ALONE)))
    assert lengths == sorted(lengths)
    assert lengths[-1] == MAX_DRAFT_TOKENS


def test_drafts_stop_where_matches_mislead():
    draw = random.Random(0)
    lookup = PromptLookup(draw.choices(range(20), k=2000))  # every pair has been seen, and predicts nothing
    drafted = 0
    for token_id in draw.choices(range(20), k=500):
        drafted += len(lookup.draft(99, ALONE))
        lookup.append(token_id)
    assert drafted < 100


def test_a_full_step_takes_only_surer_guesses():
    lookup = PromptLookup([*range(20), *range(10)])
    assert [len(lookup.draft(99, least_useful_chance(rows))) for rows in (1, 8, 32)] == [4, 1, 0]
