"""What a reply says where its request and the [fixed] table conflict."""

import pytest

from tests.support.templates import Player, source_of
from tokenwire_server.config.tables import read_table


@pytest.mark.parametrize(
    ("sampling", "tokens", "overridden"),
    [
        ({"max_new_tokens": 5}, 5, ["sampling.min_new_tokens"]),
        ({"max_new_tokens": 5, "min_new_tokens": 1}, 5, ["sampling.min_new_tokens"]),
        ({"max_new_tokens": 20}, 20, []),
    ],
)
def test_a_fixed_minimum_that_is_lowered_is_reported(sampling, tokens, overridden):
    player = Player(source_of("qwen3"), fixed=read_table({"min_new_tokens": 20}))
    summary = player.reply("Hi", "", sampling=sampling).summary
    assert (summary.usage.completion_tokens, summary.overridden) == (tokens, overridden)
