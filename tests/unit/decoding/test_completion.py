"""The incremental text decoder against decoding all the tokens at once."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, BertTokenizer, ByT5Tokenizer

from tests.support.jobs import make_request, vocabulary_of
from tests.support.models.checkpoints import SMOL
from tests.support.models.tokenizers import byte_level, sentencepiece
from tokenwire_server.api.reply import TokenLogprob
from tokenwire_server.api.request import Output
from tokenwire_server.decoding.completion import Completion, Trimmer
from tokenwire_server.decoding.stops import StopScanner

TOKENIZERS = {
    "bytes": byte_level,
    "smol": lambda: AutoTokenizer.from_pretrained(SMOL),
    "sentencepiece": lambda: sentencepiece(["▁big", "▁▁"]),
    "t5": lambda: AutoTokenizer.from_pretrained("google/flan-t5-small"),
    "byt5": ByT5Tokenizer,
    "wordpiece": lambda: BertTokenizer(
        {token: n for n, token in enumerate(["[UNK]", "a", "b", "##b", "##a"])}
    ),
}


@cache
def load(name):
    tokenizer = TOKENIZERS[name]()
    return tokenizer, vocabulary_of(tokenizer)


def pieces_of(vocabulary, token_ids, skip=True, continues_prompt=False):
    request = make_request(max_new_tokens=max(1, len(token_ids)), output=Output(skip_special_tokens=skip))
    completion = Completion(request, vocabulary, continues_prompt)
    return [completion.add(token_id) for token_id in token_ids]


@pytest.mark.parametrize("name", ["bytes", "smol"])
@settings(max_examples=200)
@given(data=st.data(), skip=st.booleans())
def test_any_tokens_join_to_the_tokenizers_text(name, data, skip):
    _, vocabulary = load(name)
    # The low ids are special tokens and single bytes, which make broken characters.
    token_ids = data.draw(st.lists(st.integers(0, 259) | st.integers(0, vocabulary.size - 1), max_size=20))
    assert "".join(pieces_of(vocabulary, token_ids, skip)) == vocabulary.decode(token_ids, skip)


@pytest.mark.parametrize("name", TOKENIZERS)
@given(text=st.text(max_size=20) | st.text("ab \n你🦙é\ufffd", max_size=20))
def test_any_text_comes_back_in_whole_characters(name, text):
    tokenizer, vocabulary = load(name)
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    assert "".join(pieces_of(vocabulary, token_ids)) == vocabulary.decode(token_ids, skip_special_tokens=True)


@given(st.text(min_size=1, max_size=12))
def test_a_character_goes_out_with_its_last_byte(text):
    tokenizer, vocabulary = load("bytes")
    token_ids = [tokenizer.convert_tokens_to_ids("Ā") + byte for byte in text.encode()]
    expected = [piece for letter in text for piece in [""] * (len(letter.encode()) - 1) + [letter]]
    assert pieces_of(vocabulary, token_ids) == expected


def test_the_first_space_stays_after_a_prompt_and_goes_at_the_start_of_a_text():
    tokenizer, vocabulary = load("t5")
    token_ids = tokenizer.encode("big world", add_special_tokens=False)
    assert "".join(pieces_of(vocabulary, token_ids, continues_prompt=True)) == " big world"
    assert "".join(pieces_of(vocabulary, token_ids, continues_prompt=False)) == "big world"


def test_an_added_token_keeps_its_letters():
    tokenizer = byte_level()
    tokenizer.add_tokens(["<é>", "مرحبا"])
    assert pieces_of(vocabulary_of(tokenizer), [260, 261]) == ["<é>", "مرحبا"]


@settings(max_examples=400)
@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_stops_hold_back_exactly_what_could_still_match(pieces, stops):
    whole = "".join(pieces)
    first_stop = min((whole.index(stop) for stop in stops if stop in whole), default=None)
    scanner = StopScanner(stops)
    text = shown = ""
    for piece in pieces:
        text += piece
        shown += scanner.feed(piece)
        tails = [text[n:] for n in range(len(text) + 1)]
        held = next(t for t in tails if not t or any(s.startswith(t) or t.startswith(s) for s in stops))
        assert shown + held == text
        assert (scanner.matched is not None) == any(map(held.startswith, stops))
        if scanner.matched:
            break
    assert shown + scanner.flush() == whole[:first_stop]
    assert whole.startswith(scanner.matched, first_stop) if scanner.matched else first_stop is None


def test_offsets_in_a_reply_that_starts_a_text_leave_out_its_first_space():
    tokenizer = TOKENIZERS["t5"]()
    completion = Completion(make_request(), vocabulary_of(tokenizer), continues_prompt=False)
    entries = [TokenLogprob(token_id, 0, b"") for token_id in tokenizer.encode("the big world")]
    assert [completion.with_offset(entry).text_offset for entry in entries] == [0, 3, 7, 13]


@given(st.lists(st.text("a \n", max_size=3), max_size=8))
def test_the_trimmer_equals_strip(pieces):
    trimmer = Trimmer()
    shown = ""
    for count, piece in enumerate(pieces, 1):
        shown += trimmer.feed(piece)
        assert shown == "".join(pieces[:count]).strip()
