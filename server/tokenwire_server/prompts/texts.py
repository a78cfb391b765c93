"""Tokenizes a text or a pair for a classifier or an embedder, and truncates it as the tokenizer would.

The tokenizer's own truncation is a setting of the shared object, so threads would overwrite each other's.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from tokenwire_server.api.errors import ContextLengthError, InvalidRequestError, LoadError
from tokenwire_server.api.limits import check_range
from tokenwire_server.api.pooling import Pooling, TextTemplate
from tokenwire_server.api.request import Truncation

Span = tuple[int, int]  # in code points
_PAIR_ROLES = ("query", "document")


@dataclass(frozen=True, slots=True)
class Encoded:
    token_ids: Sequence[int]
    type_ids: Sequence[int] = ()
    truncated_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Window:
    """A text, or a part of a long one, with the span in that text of each token but the special ones."""

    encoded: Encoded
    first: int  # the index of the first token that has a span
    spans: Sequence[Span]


class TextEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def encode(
        self,
        texts: Sequence[str],
        budget: int,
        mode: Truncation,
        protected: int = 0,
        only_first: bool = False,
    ) -> Encoded:
        """One text or two. The result may exceed the budget.

        That is because the first `protected` tokens stay, as does the second text if `only_first` is cut.
        """
        # Tokenize as a batch: otherwise a pair whose second text is empty would be taken for a single text.
        batch = self.tokenizer(*([text] for text in texts), return_special_tokens_mask=True, verbose=False)
        output = {name: rows[0] for name, rows in batch.items()}
        token_ids, type_ids = output["input_ids"], output.get("token_type_ids", ())
        if len(token_ids) <= budget or mode is Truncation.REFUSE:
            return Encoded(token_ids, type_ids)
        body = [n for n, added in enumerate(output["special_tokens_mask"]) if not added and n >= protected]
        room = max(len(texts), budget - (len(token_ids) - len(body)))
        parts, sizes = [body], [room]
        if len(texts) == 2:
            split = len(self.tokenizer.encode(texts[0], add_special_tokens=False, verbose=False))
            parts, sizes = [body[:split], body[split:]], _longest_first(split, len(body) - split, room)
            if only_first:
                sizes = [max(1, room - len(parts[1])), len(parts[1])]
        cut = set[int]()
        for part, size in zip(parts, sizes, strict=True):
            cut.update(part[size:] if mode is Truncation.KEEP_START else part[: max(0, len(part) - size)])
        kept = [[each for n, each in enumerate(ids) if n not in cut] for ids in (token_ids, type_ids)]
        return Encoded(kept[0], kept[1], len(cut))

    def windows(self, text: str, budget: int, mode: Truncation, stride: int | None) -> Iterator[Window]:
        """The text in windows that share `stride` tokens. Without a stride it is one, as `mode` cuts it."""
        output = self.tokenizer(
            text, return_special_tokens_mask=True, return_offsets_mapping=True, verbose=False
        )
        ids, types, spans = output["input_ids"], output.get("token_type_ids", []), output["offset_mapping"]
        body = [n for n, added in enumerate(output["special_tokens_mask"]) if not added]
        first, end = (body[0], body[-1] + 1) if body else (0, 0)
        room = max(1, budget - (len(ids) - len(body)))
        if stride is not None:
            check_range("stride", stride, 0, room - 1)
            starts = range(first, max(end - stride, first + 1), room - stride)
        elif mode is Truncation.REFUSE:
            starts, room = range(first, first + 1), len(body)
        else:
            start = first if mode is Truncation.KEEP_START else max(first, end - room)
            starts = range(start, start + 1)
        for start in starts:
            kept = slice(start, min(start + room, end))
            framed = [each[:first] + each[kept] + each[end:] for each in (ids, types)]
            cut = len(ids) - len(framed[0]) if stride is None else 0
            yield Window(Encoded(framed[0], framed[1], cut), first, spans[kept])

    def spans(self, field: str, text: str, add_special_tokens: bool) -> tuple[list[int], list[Span]]:
        """The text's tokens, and where each is in it."""
        if not self.tokenizer.is_fast:
            raise InvalidRequestError(field, "needs a tokenizer that can say where in a text its tokens are")
        output = self.tokenizer(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        return output["input_ids"], output["offset_mapping"]

    def shortened(self, text: str, most: int, mode: Truncation) -> tuple[str, int]:
        """The text's first or last `most` tokens, as text, and the number of the others."""
        spans = self.spans("", text, add_special_tokens=False)[1]
        if (cut := len(spans) - most) <= 0:
            return text, 0
        if mode is Truncation.REFUSE:
            raise ContextLengthError("", f"has {len(spans)} tokens, more than {most}, and truncation is off")
        # Two tokens can share a character, which is then dropped.
        if mode is Truncation.KEEP_START:
            return text[: min(spans[most - 1][1], spans[most][0])], cut
        return text[spans[cut - 1][1] :], cut

    def encode_in(
        self, template: TextTemplate, prompt: str, texts: Sequence[str], budget: int, mode: Truncation
    ) -> Encoded:
        """One text or two in a chat template. A cut keeps the template's end, which the model reads last."""
        if len(texts) not in template.takes:
            kinds = ["one text", "a pair of texts"]
            raise InvalidRequestError(
                "", f"is {kinds[len(texts) - 1]}, which the model's template leaves out"
            )

        def ids_of(contents: Sequence[str]) -> list[int]:
            text = self._render(template, prompt, contents)
            return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

        token_ids = ids_of(texts)
        if len(token_ids) <= budget or mode is Truncation.REFUSE:
            return Encoded(token_ids)
        if mode is Truncation.KEEP_END:
            raise ContextLengthError("", "is too long, and must keep its template's start, so use KEEP_START")
        one, other = (ids_of([filler] * len(texts))[::-1] for filler in ("0", "1 2 3 4"))
        ending = len([*takewhile(lambda ids: ids[0] == ids[1], zip(one, other, strict=False))])
        kept = token_ids[: max(budget - ending, 1)] + token_ids[len(token_ids) - ending :]
        return Encoded(kept, truncated_tokens=len(token_ids) - len(kept))

    def with_template(self, pooling: Pooling, source: str | None) -> Pooling:
        """The pooling with `source` as its template, or with none if its texts are to stay bare."""
        if (template := pooling.template) is None:
            return pooling
        template = replace(template, source=source or "")
        if template.is_required:
            if takes := [count for count in (1, 2) if source and self._shows(template, count)]:
                return replace(pooling, template=replace(template, takes=takes))
            raise LoadError("the model was saved with a chat template around its texts, and none shows them")
        # Only a reranker's template names these roles. A reward model's would render any role.
        if all(re.search(f"['\"]{role}['\"]", template.source) for role in _PAIR_ROLES):
            for form in (template, replace(template, as_parts=True)):
                if self._shows(form, 2):
                    return replace(pooling, template=replace(form, takes=[2]))
        return replace(pooling, template=None)

    def _shows(self, template: TextTemplate, count: int) -> bool:
        texts = ["first probe", "second probe"][:count]
        try:
            rendered = self._render(template, "", texts)
        except Exception:  # a template refuses a role in its own way
            return False
        return all(text in rendered for text in texts)

    def _render(self, template: TextTemplate, prompt: str, texts: Sequence[str]) -> str:
        turns = [("system", prompt)] if prompt else []
        turns += zip(_PAIR_ROLES if len(texts) == 2 else ["user"], texts, strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if template.as_parts else text}
            for role, text in turns
        ]
        text: str = self.tokenizer.apply_chat_template(
            messages, chat_template=template.source, tokenize=False, **template.variables
        )
        return text

    def prompt_length(self, prompt: str) -> int:
        """How many of a text's tokens belong to the prompt before it, counting any start token."""
        token_ids = self.tokenizer.encode(prompt, verbose=False) if prompt else []
        return len(token_ids) - bool(token_ids and token_ids[-1] in self.tokenizer.all_special_ids)


def _longest_first(first: int, second: int, room: int) -> list[int]:
    """How many tokens two texts keep. The shorter stays whole if it takes no more than half."""
    shorter = min(first, second, room // 2)
    return [shorter, room - shorter] if first <= second else [room - shorter, shorter]
