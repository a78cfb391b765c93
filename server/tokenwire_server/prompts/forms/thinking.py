"""How a model thinks: the tags around its thought, and the template's switch for it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenwire_server.prompts.forms.probe import ANSWER, TAG, Probe, shared_start

_THOUGHT = "tokenwirethought"
_MESSAGE_KEYS = ("reasoning_content", "thinking", "reasoning")
# A variable, and its values for on and off.
_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning_effort", "high", "none"),
)
_SAMPLE_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {}}}


@dataclass(frozen=True)
class Thinking:
    """A thought is `opening`, its text and `closing`, with the template's own whitespace around both tags."""

    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"
    answer_opening: str = ""  # in a reply made of channels (gpt-oss), what starts the answer's
    supported: bool = False  # whether the template shows any of this; if not, these are the usual tags
    message_key: str | None = None  # the message key under which the template takes an earlier thought
    switch: Mapping[bool, Mapping[str, Any]] = field(default_factory=dict)  # the variables for on and off

    @property
    def tags(self) -> tuple[str, str]:
        return self.opening.strip(), self.closing.strip()

    @property
    def gap(self) -> str:
        """The whitespace between the thought and the answer."""
        return self.closing[len(self.closing.rstrip()) :]

    def after_empty_thought(self, text: str) -> str:
        """What follows an empty thought, which some templates start every answer with."""
        opening, closing = map(re.escape, self.tags)
        return re.sub(rf"\A\s*(?:{opening})?\s*{closing}", "", text)


# The known tags, tried on templates that render no thought and leave it to the model to write one.
_USUAL = (Thinking(), Thinking("<|channel>thought\n", "\n<channel|>"), Thinking("[THINK]", "[/THINK]"))


def find_thinking(probe: Probe) -> Thinking:
    switch = _find_switch(probe)
    probe = probe.given(**switch.get(True, {}))
    key = next((key for key in _MESSAGE_KEYS if _shows(probe, key)), None)
    found = (key and _as_rendered(probe, key)) or next(
        (usual for usual in _USUAL if _knows(probe, usual)), None
    )
    return replace(found or Thinking(), supported=bool(found), message_key=key, switch=switch)


def _find_switch(probe: Probe) -> dict[bool, dict[str, Any]]:
    for name, on, off in _SWITCHES:
        when_on, when_off, unknown = (probe.given(**{name: value}).prompt() for value in (on, off, _THOUGHT))
        # A template may only print its level, or take "none" as it takes any other word.
        is_understood = isinstance(off, bool) or when_off != unknown.replace(_THOUGHT, off)
        if when_on and when_off and when_on != when_off and is_understood:
            return {True: {name: on}, False: {name: off}}
    return {}


def _shows(probe: Probe, key: str) -> bool:
    messages = ({"content": ANSWER}, {"content": "", "tool_calls": [_SAMPLE_CALL]})
    return any(_THOUGHT in probe.turn(**message, **{key: _THOUGHT}) for message in messages)


def _as_rendered(probe: Probe, key: str) -> Thinking | None:
    if not (
        found := re.match(f"(.*){_THOUGHT}(.*){ANSWER}", probe.turn(content=ANSWER, **{key: _THOUGHT}), re.S)
    ):
        return None
    before, between = found.groups()
    plain = probe.turn(content=ANSWER).partition(ANSWER)[0]
    header = shared_start(probe.generation_prompt(), plain, before)
    opening, answer_opening = before[len(header) :], plain[len(header) :]
    if not opening.strip() and (tag := re.search(rf"(?:{TAG})\s*$", before)):  # every turn starts with it
        opening = tag[0]
    if between.strip() in answer_opening or not answer_opening.strip():
        answer_opening = ""
    closing = between.removesuffix(answer_opening)
    return Thinking(opening, closing, answer_opening) if opening.strip() and closing.strip() else None


def _knows(probe: Probe, usual: Thinking) -> bool:
    """Whether the template writes these tags, or takes a thought between them out of an earlier turn."""
    if any(tag in probe.prompt() for tag in usual.tags):
        return True
    prompt = probe.prompt({"role": "assistant", "content": usual.opening + _THOUGHT + usual.closing + ANSWER})
    return ANSWER in prompt and _THOUGHT not in prompt
