"""With tools and a constraint, a reply is either calls or a text that fits the constraint."""

import json

import pytest

from tests.support.tool_loop import QUESTION, calling, calls_of
from tests.unit.decoding.call_forms import FORMS, offering, player_of
from tokenwire_server.api.request import Constraint

# A key that starts as a call's "name" does, and any other keys, are the hard case for a lexer.
SCHEMA = {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]}
JSON, WORD = Constraint("json_schema", [json.dumps(SCHEMA)]), Constraint("choices", ["yes"])
CHAT = offering({"properties": {"v": {"type": "integer", "description": "x"}}})


def call_in(player, name, arguments):
    """The call as the template writes it, from its opening on."""
    form = player.preparer.prompts.template.call_form
    text = player.tokenizer.apply_chat_template([QUESTION, calling((name, arguments))], tokenize=False)
    start = text.rindex(form.openings[0].strip(), 0, text.rindex(name))
    return text[start:]


def reply_to(player, chat, text, constraint):
    return player.reply(chat, text, constraint, {"max_reasoning_tokens": 0, "max_new_tokens": 300})


@pytest.mark.parametrize("name", FORMS)
def test_the_model_may_call_and_its_text_fits_the_constraint(name):
    player = player_of(name)
    reply = reply_to(player, CHAT, call_in(player, "f_more", {"v": 7}), JSON)
    assert (reply.text, calls_of(reply)) == ("", [("f_more", {"v": 7})])

    opening = player.thinking.answer_opening
    reply = reply_to(player, CHAT, opening + '{"note": "dry"}', JSON)
    assert (reply.text, reply.tool_calls, reply.summary.finish_reason.name) == ('{"note": "dry"}', [], "EOS")
    assert reply_to(player, CHAT, opening + "yell", WORD).text == "yes"


def test_a_call_inside_the_text_stays_text():
    text = '{"note": "<tool_call><function=f_more></function></tool_call>"}'
    player = player_of("qwen3_coder")
    assert calls_of(player.reply(CHAT, text)) == [("f_more", {})]
    reply = player.reply(CHAT, text, JSON)
    assert (reply.text, reply.tool_calls) == (text, [])


def test_the_choice_is_made_after_a_thought():
    player = player_of("qwen3")
    reply = player.reply(CHAT, f"<think>Hm.</think>\n\n{call_in(player, 'f_more', {})}", JSON)
    assert (reply.reasoning, reply.text, calls_of(reply)) == ("Hm.", "", [("f_more", {})])
    reply = player.reply(CHAT, "<think>Hm.</think>\n\nyes", WORD)
    assert (reply.reasoning, reply.text) == ("Hm.", "yes")


def test_a_forced_call_is_made_whatever_the_constraint():
    reply = reply_to(player_of("qwen3"), offering({}, tool_choice="f_more"), "yes", WORD)
    assert (reply.text, calls_of(reply)) == ("", [("f_more", {})])
