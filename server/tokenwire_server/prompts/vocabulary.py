"""The vocabulary: each token id's bytes, and whether it is special, an end token or unused."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import shortened


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE's character-to-byte map: printable bytes are themselves, the rest U+0100 onwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


def _has_methods(tokenizer: Any, *qualified_names: str) -> bool:
    """Whether no subclass overrides these methods."""
    methods = (getattr(tokenizer, name.partition(".")[2], None) for name in qualified_names)
    return tuple(getattr(method, "__qualname__", "") for method in methods) == qualified_names


def encoder_of(tokenizer: Any) -> Callable[..., list[int]]:
    """The tokenizer's `encode` of a text, with or without its special tokens."""
    is_rust = _has_methods(tokenizer, "PreTrainedTokenizerBase.encode", "TokenizersBackend._encode_plus")
    backend = tokenizer.backend_tokenizer if is_rust else None

    def encode(text: str, framed: bool) -> list[int]:
        # transformers also builds offsets and masks, which takes a third of its time. It is still called
        # while the Rust tokenizer has settings that transformers would first reset.
        if backend is None or backend.truncation or backend.padding or tokenizer.split_special_tokens:
            return list(tokenizer.encode(text, add_special_tokens=framed, verbose=False))
        return list(backend.encode_batch_fast([text], add_special_tokens=framed)[0].ids)

    return encode


def _decoder_of(tokenizer: Any) -> Callable[..., str]:
    """The tokenizer's `decode`, or directly the Rust one if transformers would only wrap that, slowly."""
    if _has_methods(tokenizer, "PreTrainedTokenizerBase.decode", "TokenizersBackend._decode"):
        return partial(tokenizer.backend_tokenizer.decode)
    return partial(tokenizer.decode, clean_up_tokenization_spaces=False)


def _ids_of(tokens: Mapping[str, int], model_rows: int) -> NDArray[np.int64]:
    ids = np.fromiter(tokens.values(), np.int64)
    return ids[ids < model_rows]


def size_of(tokenizer: Any, model_rows: int) -> int:
    """The `size` of the tokenizer's Vocabulary, without building one."""
    return int(_ids_of(tokenizer.get_vocab(), model_rows).max()) + 1


class Vocabulary:
    def __init__(self, tokenizer: Any, model_rows: int) -> None:
        self._tokenizer = tokenizer
        self._encode, self._decode = encoder_of(tokenizer), _decoder_of(tokenizer)
        tokens = tokenizer.get_vocab()
        ids = _ids_of(tokens, model_rows)
        # Ids from `size` up, and those in `gaps`, are rows of the model that no token stands for.
        self.size = int(ids.max()) + 1
        self.gaps = np.setdiff1d(np.arange(self.size), ids)
        self._gap_set = frozenset(self.gaps.tolist())
        self.end_ids: frozenset[int] = frozenset()
        added = tokenizer.added_tokens_decoder
        self._added_texts = {token_id: token.content for token_id, token in added.items()}
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(tokenizer.all_special_ids) | {i for i in added if added[i].special}
        self.named_tokens: dict[str, str | None] = {
            name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")
        }

        self._anchor = [tokens["a"]] if "a" in tokens else tokenizer.encode("a", add_special_tokens=False)[:1]
        self._before = self.decode(self._anchor)
        self._after = self.decode(self._anchor * 2).removeprefix(self._before)
        self._bytes: dict[int, bytes] = {}
        self.special_texts = {i: self.text_of(i) for i in self.special_ids if i in self}

    def ending_at(self, end_ids: Iterable[int]) -> Self:
        """A copy with these end tokens, which differ between adapters."""
        vocabulary = copy.copy(self)
        vocabulary.end_ids = frozenset(token_id for token_id in end_ids if token_id in self)
        return vocabulary

    def __contains__(self, token_id: int) -> bool:
        return 0 <= token_id < self.size and token_id not in self._gap_set

    @property
    def end_texts(self) -> list[str]:
        return [text for i in sorted(self.end_ids) if (text := self.text_of(i).strip())]

    def special_in(self, text: str) -> dict[str, int]:
        """The ids of the special tokens that occur in a text, by their spelling."""
        return {known: i for i, known in self.special_texts.items() if len(known) > 1 and known in text}

    def check(self, field: str, token_ids: Iterable[int]) -> None:
        for token_id in dict.fromkeys(token_ids):
            if token_id not in self:
                shown = shortened(str(token_id), 40)
                raise InvalidRequestError(
                    field, f"token id {shown} is not in the model's vocabulary of {self.size} tokens"
                )

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Decode tokens as the start of a text."""
        return self._decode(list(token_ids), skip_special_tokens=skip_special_tokens)

    def bytes_of(self, token_id: int) -> bytes:
        """The token's bytes in the middle of a text."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._find_bytes(token_id)
        return self._bytes[token_id]

    def first_token_of(self, text: bytes) -> int | None:
        """The token with which the tokenizer would start these bytes, in the middle of a text."""
        token_ids = self._encode("\n" + text.decode(errors="ignore"), False)
        return next((i for i in token_ids if i in self and text.startswith(self.bytes_of(i) or b"\0")), None)

    def text_of(self, token_id: int) -> str:
        return self.bytes_of(token_id).decode(errors="replace")

    def bytes_at_start(self, token_id: int) -> bytes:
        """The token's bytes at the start of a text, where SentencePiece drops the space before a word."""
        piece = self.bytes_of(token_id)
        return piece if self.decode([token_id]).startswith(" ") else piece.removeprefix(b" ")

    def _find_bytes(self, token_id: int) -> bytes:
        if token_id in self.special_ids and token_id in self._added_texts:
            return str(self._added_texts[token_id]).encode()
        # Decoders trim spaces at the edges of a text, so the token is decoded between two letters.
        framed = self.decode([*self._anchor, token_id, *self._anchor])
        piece = framed.removeprefix(self._before).removesuffix(self._after)
        if piece and "\ufffd" not in piece:
            return piece.encode()

        # The token is a partial UTF-8 character, and only its string in the tokenizer gives the bytes.
        spelling: str = self._tokenizer.convert_ids_to_tokens(token_id)
        if token_id in self._added_texts:
            piece = spelling
        if match := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", spelling):
            return bytes.fromhex(match[1])
        if not piece and len(spelling) == 1 and 0x80 <= ord(spelling) <= 0xFF:  # ByT5 drops broken bytes
            return spelling.encode("latin-1")
        if "\ufffd" in piece and all(letter in BYTE_LEVEL_ALPHABET for letter in spelling):
            return bytes(BYTE_LEVEL_ALPHABET[letter] for letter in spelling)
        return piece.encode()
