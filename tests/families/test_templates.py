"""Every released chat template that shows tools: its calls are read and enforced, or clearly refused."""

import json
from dataclasses import replace
from functools import cache

import pytest

from tests.support.served_loop import check_served_loop
from tests.support.templates import STAND_INS, TEMPLATES, Player, source_of, tokenizer_with
from tests.support.tool_loop import ANSWER, ARGUMENTS, QUESTION, RESULT, TOOLS, Loop, calling, calls_of
from tokenwire_server.api.conversation import Chat, Message, Tool, ToolMode
from tokenwire_server.api.errors import InvalidRequestError

# These show tools, and have no place for a call.
REFUSED = {"lfm2", "lfm2_training", "lfm2_v3", "lfm2_v3_training"}
FAMILIES = """
    qwen2_5 qwen3 qwen3_thinking_2507 qwen3_5_think qwen3_6 qwen3_8 qwen3_coder llama3_1 llama3_2 gemma4_v10
    gptoss glm4moe glm4_7 mistral_medium_3_5 lfm2_2_5_v3 nemotron_3_nano
"""
SERVED_TOOLS = [Tool(tool["name"], tool["description"], json.dumps(tool["parameters"])) for tool in TOOLS]


@cache
def shows_tools(name):
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    tokenizer = tokenizer_with(source_of(name))
    try:
        return "The forecast." in tokenizer.apply_chat_template([QUESTION], tools=tools, tokenize=False)
    except Exception:
        return False


def test_few_of_those_that_show_tools_are_refused():
    showing = set(filter(shows_tools, TEMPLATES))
    assert showing > REFUSED
    assert len(REFUSED) < 0.15 * len(showing)


@pytest.mark.parametrize("name", [*TEMPLATES, *STAND_INS])
def test_a_tool_loop_with_thinking(name):
    player = Player(source_of(name))
    chat = Chat([Message(**QUESTION)], SERVED_TOOLS, thinking=player.thinking.supported or None)
    if name in REFUSED or not shows_tools(name):
        with pytest.raises(
            InvalidRequestError, match=r"can only be forced|would leave out the tools|refused them"
        ):
            player.reply(chat, ANSWER)
        return
    loop = Loop(player.tokenizer, **player.thinking.switch.get(True, {}))
    assert player.prompt(chat) == loop.first.prompt
    strict = [replace(tool, strict=True) for tool in SERVED_TOOLS]
    for options in ({"tools": strict}, {"tool_choice": ToolMode.REQUIRED}, {"tool_choice": "weather"}, {}):
        reply = player.reply(replace(chat, **options), loop.first.text, separate_reasoning=True)
        assert player.tokenizer.decode(reply.token_ids) == loop.first.text, options
        assert (reply.reasoning, reply.text, calls_of(reply)) == (
            loop.first.thought,
            "",
            [("weather", ARGUMENTS)],
        )

    [call] = reply.tool_calls
    history = [Message("assistant", reply.text, [call], reasoning=reply.reasoning), Message("tool", RESULT)]
    chat, second = replace(chat, messages=[*chat.messages, *history]), loop.second(call.id)
    assert player.prompt(chat) == second.prompt
    for tools in (SERVED_TOOLS, strict):
        reply = player.reply(replace(chat, tools=tools), second.text, separate_reasoning=True)
        assert (reply.reasoning, reply.text.rstrip(), reply.tool_calls) == (second.thought, ANSWER, [])

    if player.preparer.prompts.template.call_form.separator is not None:
        calls = [("clock", {}), ("weather", {"city": "", "zip": "0"}), ("clock", {})]
        several = loop.turn([QUESTION], calling(*calls), "Three.").text
        for options in ({}, {"tools": strict}, {"tool_choice": ToolMode.REQUIRED}):
            asked = replace(chat, messages=chat.messages[:1], **options)
            reply = player.reply(asked, several, separate_reasoning=True)
            assert (reply.text, calls_of(reply)) == ("", calls), options


@pytest.mark.parametrize("name", [*FAMILIES.split(), *STAND_INS])
def test_a_tool_loop_through_a_server(tmp_path, name):
    check_served_loop(tmp_path, name, [])
