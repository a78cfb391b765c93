"""Tokenizes a text or a pair for a classifier or an embedder, and truncates it as the tokenizer would.

The tokenizer's own truncation is a setting of the shared object, so threads would overwrite each other's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenwire_server.api.request import Truncation


@dataclass(frozen=True, slots=True)
class Encoded:
    token_ids: Sequence[int]
    type_ids: Sequence[int] = ()
    truncated_tokens: int = 0


class TextEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, texts: Sequence[str], budget: int, mode: Truncation, protected: int = 0) -> Encoded:
        """One text or two. The first `protected` tokens stay, so the result may exceed the budget."""
        output = self._tokenizer(*texts, return_special_tokens_mask=True, verbose=False)
        token_ids, type_ids = output["input_ids"], output.get("token_type_ids", ())
        if len(token_ids) <= budget or mode is Truncation.REFUSE:
            return Encoded(token_ids, type_ids)
        body = [n for n, added in enumerate(output["special_tokens_mask"]) if not added and n >= protected]
        room = max(len(texts), budget - (len(token_ids) - len(body)))
        parts, sizes = [body], [room]
        if len(texts) == 2:
            split = len(self._tokenizer.encode(texts[0], add_special_tokens=False, verbose=False))
            parts, sizes = [body[:split], body[split:]], _longest_first(split, len(body) - split, room)
        cut = set[int]()
        for part, size in zip(parts, sizes, strict=True):
            cut.update(part[size:] if mode is Truncation.KEEP_START else part[: max(0, len(part) - size)])
        kept = [[each for n, each in enumerate(ids) if n not in cut] for ids in (token_ids, type_ids)]
        return Encoded(kept[0], kept[1], len(cut))

    def prompt_length(self, prompt: str) -> int:
        """How many of a text's tokens belong to the prompt before it, counting any start token."""
        token_ids = self._tokenizer.encode(prompt, verbose=False) if prompt else []
        return len(token_ids) - bool(token_ids and token_ids[-1] in self._tokenizer.all_special_ids)


def _longest_first(first: int, second: int, room: int) -> list[int]:
    """How many tokens two texts keep. The shorter stays whole if it takes no more than half."""
    shorter = min(first, second, room // 2)
    return [shorter, room - shorter] if first <= second else [room - shorter, shorter]
