"""Renders sample turns with a chat template, to see how its model writes a reply.

Fine-tuners edit their templates, so nothing is learned from a template's source.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Self

ANSWER = "tokenwireanswer"
TAG = r"<[^<>]+>|\[/?[A-Z_]+\]"
_QUESTION = {"role": "user", "content": "tokenwirequestion"}


@dataclass(frozen=True)
class Probe:
    """A chat of one question. Each method gives "" if the template refuses."""

    run: Callable[..., str]  # takes messages, and apply_chat_template's keywords
    variables: Mapping[str, Any] = field(default_factory=dict)

    def given(self, **variables: Any) -> Self:
        return replace(self, variables={**self.variables, **variables})

    def prompt(self, *earlier: dict[str, Any]) -> str:
        """The whole prompt, which ends with the question and the generation prompt."""
        return self._render([*([_QUESTION, *earlier] if earlier else []), _QUESTION], True)

    def generation_prompt(self) -> str:
        return _after_question(self.prompt())

    def turn(self, **message: Any) -> str:
        """What follows the question when the assistant has answered with this message."""
        return _after_question(self._render([_QUESTION, {"role": "assistant", **message}], False))

    def _render(self, messages: list[dict[str, Any]], add_generation_prompt: bool) -> str:
        try:
            return self.run(messages, add_generation_prompt=add_generation_prompt, **self.variables)
        except Exception:  # a template can raise anything
            return ""


def shared_start(*texts: str) -> str:
    """The texts' common prefix, without a tag that it would cut in two."""
    shared = texts[0][: len([*takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))])]
    tags = (tag for text in texts for tag in re.finditer(f"{TAG}|<[^<>]*$", text))
    return shared[: min((tag.start() for tag in tags if tag.start() < len(shared) < tag.end()), default=None)]


def _after_question(text: str) -> str:
    return text.partition(_QUESTION["content"])[2]
