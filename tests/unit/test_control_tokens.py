"""A control token typed in a chat message stays text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer

from tests.support.checkpoints import SMOL
from tests.support.jobs import vocabulary_of
from tests.support.tokenizers import BOS, CHAT_TEMPLATE, END_OF_TURN, TURN, byte_level, sentencepiece
from tokenwire_server.api.conversation import Chat, Message
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.config.settings import Config
from tokenwire_server.prompts.chat import ChatTemplate
from tokenwire_server.prompts.encoder import PromptEncoder


def encoder_of(tokenizer, source=CHAT_TEMPLATE, **settings):
    template = ChatTemplate(tokenizer, source, {}, settings.get("system_prompt"))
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
    tokenizer.add_special_tokens({"pad_token": AddedToken("<pad>", normalized=True, special=True)})
    with pytest.raises(InvalidRequestError, match="would become the control token"):
        encoder_of(tokenizer).encode(said("＜pad＞"))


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


def test_their_number_is_limited():
    with pytest.raises(InvalidRequestError, match="has 4097 control tokens as text, and the limit is 4096"):
        encoder_of(byte_level()).encode(said(BOS * 4097))
