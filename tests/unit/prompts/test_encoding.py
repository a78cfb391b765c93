"""The direct call of the Rust tokenizer gives the ids of transformers' `encode`."""

import pytest

from tests.support.models.tokenizers import BOS, byte_level, sentencepiece
from tokenwire_server.prompts.vocabulary import encoder_of

TEXTS = ["", "a", f"{BOS} Hé 世界\n\n  twice  spaced ", "long " * 50]


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
@pytest.mark.parametrize("framed", [True, False])
def test_the_ids_are_transformers_own_without_calling_it(make, framed, monkeypatch):
    tokenizer = make()
    expected = [tokenizer.encode(text, add_special_tokens=framed) for text in TEXTS]
    encode = encoder_of(tokenizer)
    monkeypatch.setattr(tokenizer, "encode", None)
    assert [encode(text, framed) for text in TEXTS] == expected


@pytest.mark.parametrize("setting", [{"truncation": True}, {"padding": "max_length"}])
def test_another_calls_settings_do_not_apply(setting):
    tokenizer = byte_level()
    tokenizer.pad_token = BOS
    encode, expected = encoder_of(tokenizer), [tokenizer.encode(text) for text in TEXTS]
    for text, token_ids in zip(TEXTS, expected, strict=True):
        tokenizer("a", max_length=9, **setting)
        assert encode(text, True) == token_ids


def test_a_subclass_that_changes_texts_is_called():
    tokenizer = byte_level()
    expected = tokenizer.encode("shout")

    class Lowering(type(tokenizer)):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(text.lower(), **options)

    tokenizer.__class__ = Lowering
    assert encoder_of(tokenizer)("SHOUT", True) == expected
