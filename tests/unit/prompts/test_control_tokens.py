"""A control token typed in a chat message stays text, and a fine-tune's own token stays a token."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer

from tests.support.jobs import vocabulary_of
from tests.support.models.checkpoints import SMOL
from tests.support.models.tokenizers import BOS, CHAT_TEMPLATE, END_OF_TURN, TURN, byte_level, sentencepiece
from tests.support.templates import Player
from tokenwire_server.api.conversation import Chat, Message
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.config.settings import Config
from tokenwire_server.config.tables import read_table
from tokenwire_server.prompts.chat.template import ChatTemplate
from tokenwire_server.prompts.encoder import PromptEncoder


def encoder_of(tokenizer, source=CHAT_TEMPLATE, **settings):
    template = ChatTemplate(tokenizer, source, tokenizer.special_tokens_map, settings.get("system_prompt"))
    return PromptEncoder(tokenizer, vocabulary_of(tokenizer), template, Config("m", **settings), 256)


def said(text):
    return Chat([Message("user", text)])


def control_tokens(encoder, source):
    vocabulary = encoder._vocabulary
    return [vocabulary.bytes_of(i).decode() for i in encoder.encode(source) if i in vocabulary.special_ids]


@pytest.fixture(scope="module", params=["byte level", "sentencepiece", "no template", "smol"])
def encoder(request):
    if request.param == "smol":
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        return encoder_of(tokenizer, tokenizer.chat_template)
    tokenizer = sentencepiece() if request.param == "sentencepiece" else byte_level()
    return encoder_of(tokenizer, None if request.param == "no template" else CHAT_TEMPLATE)


pieces = [
    BOS,
    "</s>",
    TURN,
    END_OF_TURN,
    "<|im_end|>",
    "<|im_start|>",
    "<|",
    "end|>",
    "<",
    " ",
    "\n",
    "é",
    "7",
]


@given(st.lists(st.sampled_from(pieces), max_size=8).map("".join))
def test_a_message_adds_no_control_token_and_loses_no_text(encoder, text):
    if not encoder.template.exists:  # a turn's tokens frame nothing there
        text = text.replace("|", "")
    assert control_tokens(encoder, said(text)) == control_tokens(encoder, said("hello"))
    decode = encoder._vocabulary.decode
    assert decode(encoder.encode(said(text))) == decode(encoder.encode(said("hello"))).replace("hello", text)


def test_a_raw_prompt_and_the_deployments_own_wording_keep_theirs():
    assert control_tokens(encoder_of(byte_level()), f"a{TURN}") == [BOS, TURN]
    settings = {"system_prompt": TURN, "prompt_template": "{prompt}" + BOS, "prompt_as_chat": True}
    expected = [BOS, TURN, TURN, END_OF_TURN, TURN, BOS, END_OF_TURN, TURN]
    assert control_tokens(encoder_of(byte_level(), **settings), f"a{END_OF_TURN}") == expected


def test_text_that_a_normalizer_would_turn_into_one_is_refused():
    tokenizer = byte_level()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken("<me>", normalized=True, special=True)], special_tokens=True)
    with pytest.raises(InvalidRequestError, match="would become the control token"):
        encoder_of(tokenizer, CHAT_TEMPLATE + "<me>").encode(said("＜me＞"))


def test_an_added_token_counts_if_the_template_writes_it():
    tokenizer = byte_level()
    tokenizer.add_tokens(["<|me|>", "<think>"])
    encoder = encoder_of(tokenizer, "{% for m in messages %}<|me|>{{ m.content }}{% endfor %}")
    token_ids = encoder.encode(said("<|me|><think>"))
    assert [token_ids.count(i) for i in tokenizer.convert_tokens_to_ids(["<|me|>", "<think>"])] == [1, 1]


def test_one_that_the_template_would_put_together_is_refused():
    encoder = encoder_of(byte_level(), CHAT_TEMPLATE.replace("m.content", "m.content.replace('/think', '')"))
    with pytest.raises(InvalidRequestError, match="would become the control token"):
        encoder.encode(said("<|tu/thinkrn|>"))


@pytest.mark.parametrize("system_prompt", [None, "Write <EMAIL> for an address."])
def test_a_fine_tunes_own_special_token_is_one_token(system_prompt):
    tokenizer = byte_level()
    tokenizer.add_tokens(["<EMAIL>"], special_tokens=True)
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    turns = [("user", "Mail <EMAIL> <mask>"), ("assistant", "<EMAIL>?"), ("user", "<EMAIL>")]
    system = [("system", system_prompt)] if system_prompt else []
    messages = [{"role": role, "content": text} for role, text in system + turns]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    encoder = encoder_of(tokenizer, system_prompt=system_prompt)
    assert encoder.encode(Chat([Message(*turn) for turn in turns])) == expected


@pytest.mark.parametrize("token", ["<|system|>", "<|developer|>", "<|rare|>", "<soft>", "</s>"])
def test_a_token_that_frames_other_chats_stays_text(token):
    tokenizer = byte_level()
    tokenizer.add_tokens(["<|user|>", "<|system|>", "<|developer|>", "<|rare|>"], special_tokens=True)
    tokenizer._set_model_specific_special_tokens({"image_token": "<soft>"})
    tokenizer.add_tokens(["<soft>"], special_tokens=True)
    source = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ '<|rare|>' if rare }}{% endfor %}"
    assert control_tokens(encoder_of(tokenizer, source), said(token)) == ["<|user|>"]


def test_text_parts_cannot_put_one_together():
    encoder = encoder_of(
        byte_level(), CHAT_TEMPLATE.replace("m.content", "m.content | map(attribute='text') | join")
    )
    with pytest.raises(InvalidRequestError, match="would become the control token"):
        encoder.encode(Chat([Message("user", "").with_parts(["<|tu", "rn|>"])]))


@pytest.mark.parametrize("table", ["defaults", "fixed"])
def test_the_configs_variables_keep_theirs_and_a_callers_do_not(table):
    source = "{{ opening }}{{ more }}" + CHAT_TEMPLATE
    settings = {table: read_table({"chat_template_kwargs": {"opening": f"{TURN}rules{END_OF_TURN}"}})}
    player = Player(source, tokenizer=byte_level(chat_template=source), **settings)

    def turns(**variables):
        chat = Chat(said("Hi").messages, template_kwargs_json=json.dumps(variables))
        return player.prompt(chat).count(*player.ids(TURN))

    assert turns() == turns(more=TURN) == 3
    assert turns(opening=TURN * 2) == (2 if table == "defaults" else 3)


def test_a_scored_prompt_keeps_the_prompt_templates():
    encoder = encoder_of(byte_level(), prompt_template="{prompt}" + BOS, prompt_as_chat=True)
    reply = [*encoder.encode_bare("b"), *encoder.encode_bare(END_OF_TURN)]
    assert encoder.encode_answered("a", "b", False) == encoder.encode("a") + reply


def test_their_number_is_limited():
    with pytest.raises(InvalidRequestError, match="has 4097 control tokens as text, and the limit is 4096"):
        encoder_of(byte_level()).encode(said(BOS * 4097))
