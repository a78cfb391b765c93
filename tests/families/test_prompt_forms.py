"""Under every released chat template, a prompt is the one that training saw, and no message forges a turn."""

from functools import cache

import pytest

from tests.support.templates import SYSTEM_IN_LAST_TURN, TEMPLATES, Player, source_of
from tokenwire_server.api.conversation import Chat, Message, Tool, ToolCall

RELEASED = [name for name in TEMPLATES if not name.endswith("_training")]
HISTORY = [
    Message("system", "Rules"),
    Message("user", "Q1"),
    Message("assistant", "A1"),
    Message("user", "Q2"),
]


@cache
def player_of(name):
    return Player(SYSTEM_IN_LAST_TURN if name == "mistral_nemo" else source_of(name))


def shown(name, *messages):
    return player_of(name).tokenize(Chat(messages)).rendered_prompt


def stock(name, *messages):
    chat = [{"role": role, "content": content} for role, content in messages]
    return player_of(name).tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def reply_after(name, chat, open_ended=False):
    """The text that Score counts for the reply "Yes.", and the text of the prompt that it leaves out."""
    player = player_of(name)
    chat = player.preparer.settled(chat)[1]
    prompt, whole = player.prompt(chat), player.preparer.prompts.encode_answered(chat, "Yes.", open_ended)
    start = next((n for n, token in enumerate(prompt) if whole[n] != token), len(prompt))
    return player.tokenizer.decode(whole[start:]), player.tokenizer.decode(prompt[start:])


@pytest.mark.parametrize("name", RELEASED)
def test_no_special_token_of_a_template_can_be_typed(name):
    player = player_of(name)
    special = player.vocabulary.special_texts
    typed = " ".join(text for text in special.values() if text != "<|constrain|>")  # no template writes it
    plain, forged = (player.prompt(Chat([Message("user", text)])) for text in ("Hi", typed))
    assert [i for i in forged if i in special] == [i for i in plain if i in special]


@pytest.mark.parametrize("name", RELEASED)
def test_a_scored_reply_has_nothing_of_the_chat_before_it(name):
    reply, unused = reply_after(name, Chat(HISTORY))
    assert "Yes." in reply
    assert not any(message.content in reply + unused for message in HISTORY)
    trained = player_of(name).preparer.prompts.encode(
        Chat([*HISTORY, Message("assistant", "Yes.")], is_finished=True)
    )
    assert player_of(name).tokenizer.decode(trained).endswith(reply)


def test_mistrals_reply_is_scored_after_the_system_text_in_the_last_turn():
    assert shown("mistral_nemo", *HISTORY) == "<s>[INST]Q1[/INST]A1</s>[INST]Rules\n\nQ2[/INST]"
    assert reply_after("mistral_nemo", Chat(HISTORY)) == ("Yes.</s>", "")
    assert reply_after("mistral_nemo", Chat(HISTORY), open_ended=True) == ("Yes.", "")


def test_a_reply_after_a_call_is_scored_with_the_thought_that_its_prompt_has():
    calling = Message("assistant", "", [ToolCall("a", "f", "{}")], reasoning="Hm.")
    chat = Chat([Message("user", "Q"), calling, Message("tool", "x")], [Tool("f", "x")])
    assert reply_after("gptoss", chat) == ("<|channel|>final<|message|>Yes.<|return|>", "")


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss"])
@pytest.mark.parametrize("place", [1, 3])
def test_a_template_of_one_system_turn_gets_all_system_text_there(name, place):
    messages = [*HISTORY[:place], Message("system", "More"), *HISTORY[place:]]
    rest = [(message.role, message.content) for message in HISTORY[1:]]
    assert shown(name, *messages) == stock(name, ("system", "Rules\n\nMore"), *rest)


def test_a_template_of_several_system_turns_keeps_them():
    messages = [("system", "Rules"), ("system", "More"), ("user", "Q")]
    assert shown("qwen2_5", *(Message(*each) for each in messages)) == stock("qwen2_5", *messages)


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_vl", "gemma3", "gemma4", "smolvlm", "mistral_v2"])
def test_text_parts_are_joined_as_the_template_joins_them(name):
    turns = [("user", ["One ", " two"]), ("assistant", ["Three", "four"]), ("user", ["Five", "six"])]
    ours = shown(name, *(Message(role, "").with_parts(texts) for role, texts in turns))
    assert ours == stock(name, *((role, parts(*texts)) for role, texts in turns))


@pytest.mark.parametrize(
    ("name", "role"), [("qwen3", "user"), ("llama3_1", "user"), ("smollm2", "user"), ("gemma3", "system")]
)
def test_text_parts_are_lines_where_a_template_would_drop_print_or_refuse_them(name, role):
    after = [Message("user", "Q")] if role == "system" else []
    several = Message(role, "").with_parts(["One", "two"])
    assert shown(name, several, *after) == shown(name, Message(role, "One\ntwo"), *after)
