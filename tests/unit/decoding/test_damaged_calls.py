"""A call with a tag dropped, doubled or cut is read as the model meant it, or is no call."""

import json
import random
import re
from functools import cache

import pytest
from trl import chat_template_utils

from tests.support.templates import Player, source_of
from tests.support.tool_loop import QUESTION, Loop, calling, calls_of
from tokenwire_server.api.conversation import Chat, Message, Tool
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import Output

# One template for each form that the released templates have.
FORMS = """
    deepseekv3_v5_training deepseekv4_1_flash gemma4_v10 glm4_7 glm4moe gptoss inkling
    laguna lfm2_2_5 lfm2_2_5_v4 lfm2_2_5_vl_v2 llama3_1 mistral_medium_3_5 mistral_nemo mistral_small_3_2
    muse_glimmer nemotron_3_nano olmo3_instruct qwen3 qwen3_coder qwen3_coder_v2
"""
# The templates whose calls are also read by TRL's response_template alone.
SAVED = {"qwen3": "qwen3_template", "qwen3_coder": "qwen3_5_template", "glm4moe": "glm4moe_template"}
TEXTS = ["x", "", "75001", "a, b", "two\nlines", "<b>", "k:1", "é = [1]"]
VALUES = {
    "text": ("string", TEXTS),
    "more": ("string", TEXTS),
    "count": ("integer", [0, 75]),
    "flag": ("boolean", [True, False]),
    "items": ("array", [["p", "q"], [1, 2]]),
    "where": ("object", [{"k": "v", "l": "w"}]),
}
PROPERTIES = {key: {"type": kind, "description": "x"} for key, (kind, _) in VALUES.items()}
CHAT = Chat(
    [Message(**QUESTION)], [Tool(name, "x", json.dumps({"properties": PROPERTIES})) for name in ("f", "f2")]
)
TAG = re.compile(r'<\|"\|>|<(?!b>)[^<>]+>|\[[A-Z_]+\]|```')


@cache
def player_of(name, is_saved):
    if not is_saved:
        return Player(source_of(name))
    return Player(source_of("smollm2"), getattr(chat_template_utils, SAVED[name]))


def read(player, prompt, text):
    parser = player.preparer.reply_format.plan(CHAT, prompt, Output(), None, None).parser
    chunks = [parser.feed(text[at : at + 24]) for at in range(0, len(text), 24)]
    return calls_of(Chunk.join([*chunks, parser.feed("", "")]))


def some_calls(rng, most):
    def arguments():
        return {key: rng.choice(VALUES[key][1]) for key in rng.sample(list(VALUES), rng.randint(0, 3))}

    return [(rng.choice(["f", "f2"]), arguments()) for _ in range(rng.randint(1, most))]


def damaged(text, rng, has_quotes):
    for tag in TAG.finditer(text):
        before, after, cut = text[: tag.start()], text[tag.end() :], tag[0][: rng.randrange(1, len(tag[0]))]
        yield from (before + after, before + tag[0] * 2 + after, before + cut + after)
        yield from (before, before + cut)  # the reply ends there
    for quote in re.finditer("['\"]", text) if has_quotes else ():
        yield text[: quote.start()] + text[quote.end() :]


@pytest.mark.parametrize(
    ("name", "is_saved"), [*((name, False) for name in FORMS.split()), *((name, True) for name in SAVED)]
)
def test_no_damaged_call_has_arguments_that_the_model_did_not_write(name, is_saved):
    writer, reader, rng = player_of(name, False), player_of(name, is_saved), random.Random(name)
    loop = Loop(writer.tokenizer, **writer.thinking.switch.get(True, {}))
    form = writer.preparer.prompts.template.call_form
    for _ in range(8):
        calls = some_calls(rng, 1 if form.separator is None else 3)
        turn = loop.turn([QUESTION], calling(*calls), "Hm.")
        text, prompt = writer.tokenizer.decode(writer.ids(turn.text)[:-1]), [] if is_saved else turn.prompt
        assert read(reader, prompt, text) == calls, text
        # A quote is a tag only where the form puts one around strings.
        for broken in damaged(text, rng, has_quotes=bool(not form.pairs or len(form.pairs.quote) == 1)):
            assert all(call in calls for call in read(reader, prompt, broken)), broken


def test_a_response_template_whose_closing_looks_ahead_reads_each_call():
    player = Player(source_of("smollm2"), chat_template_utils.lfm2_2_5_template)
    text = "<|tool_call_start|>[f(text='x', count=2), f2()]<|tool_call_end|>"
    assert read(player, [], text) == [("f", {"text": "x", "count": 2}), ("f2", {})]
