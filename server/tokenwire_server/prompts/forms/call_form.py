"""How a model writes tool calls, as found by rendering some with its chat template."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from tokenwire_server.prompts.forms.probe import ANSWER, Probe, shared_start
from tokenwire_server.prompts.forms.thinking import Thinking

# In a form's texts, these stand for the tool's name and the call's id.
NAME, ID = "tokenwirename", "abcdefghi"
_OTHER_ID = "jklmnopqr"
_TEXTS, _NUMBERS = {"keyone": "textone", "keytwo": "texttwo"}, {"keyone": 7431, "keytwo": 7432}
_JSON = r'\{\s*"keyone":\s*"textone",\s*"keytwo":\s*"texttwo"\s*\}'
_PAIRS = "(.*)keyone(.*){}(.*)keytwo.*{}(.*)"
_OBJECT_START = re.compile(r'(\[\s*)?\{\s*"name":\s*"$')

SAMPLE_ARGUMENTS = {"a": "75001", "b": 'x, "y" <z>', "c": -1.5, "d": True, "e": {"f": [1, None, "é"]}}
SAMPLE_SCHEMA = {
    "type": "object",
    "properties": {
        key: {"type": kind, "description": "x"}
        for key, kind in zip(
            SAMPLE_ARGUMENTS, ("string", "string", "number", "boolean", "object"), strict=True
        )
    },
}
_TOOLS = [{"type": "function", "function": {"name": NAME, "description": "x", "parameters": SAMPLE_SCHEMA}}]


@dataclass(frozen=True)
class Pairs:
    """Arguments written one by one, as in XML, in Python or in Gemma's dialect of JSON."""

    bare_head: str  # the head of a call without arguments
    joint: str  # before each key but the first
    around_text: tuple[str, str]  # between a key and its string, and after the string
    around_other: tuple[str, str]  # the same for any other value
    escapes: bool  # whether a string has backslash escapes
    nested_quote: str  # around a string inside a list or an object; "" if those are JSON
    bare_keys: bool  # whether the keys of a nested object have no quotes

    @property
    def quote(self) -> str:
        """What encloses a string and no other value, if anything does."""
        return self.around_text[1].removesuffix(self.around_other[1])

    @property
    def tags(self) -> list[str]:
        """The tags of an argument. A value that holds one has run on past its own end."""
        texts = (self.around_text[1], self.joint, self.around_text[0])
        return [*dict.fromkeys(tag for text in texts for tag in re.findall(r"<[^<>\s]{2,}>?", text))]


@dataclass(frozen=True)
class CallForm:
    """Calls are: an opening, a head, arguments, and the closing; or a separator and the next head.

    The first opening and the first head are the template's. Any others are what its models also write.
    """

    openings: tuple[str, ...]
    heads: tuple[str, ...]  # from the name to the arguments
    closing: str
    separator: str | None = None  # None if a message holds one call
    pairs: Pairs | None = None  # None if the arguments are a JSON object
    sorts_keys: bool = False
    sample: str = ""  # the template's call with SAMPLE_ARGUMENTS
    plain_sample: str = ""  # a call with two one-word strings, which any reader of this form can take
    inner_closing: str = ""  # if its models leave out the outer tags; the last opening is then the inner one

    @property
    def arguments_key(self) -> str | None:
        """If a call is one JSON object, as Qwen's and Llama's are, the key of its arguments."""
        found = (
            not self.pairs
            and _OBJECT_START.search(self.openings[0])
            and re.search(r'"(\w+)":\s*$', self.heads[0])
        )
        return found[1] if found else None

    def lead(self, opening: str) -> str:
        """The part of an opening that tells a call from other text."""
        return (_OBJECT_START.sub("", opening) if self.arguments_key else opening).strip()

    @property
    def stands_alone(self) -> bool:
        """Whether a call is known by its place, at the start of a reply or a channel, and not by a tag."""
        lead = self.lead(self.openings[0])
        return not re.match(r"[<\[`].{2}", lead) and (len(lead) < 5 or "to=" in lead)

    @property
    def texts(self) -> list[str]:
        pairs = self.pairs
        between = [pairs.joint, *pairs.around_text, *pairs.around_other] if pairs else []
        return [*self.openings, *self.heads, self.closing, self.separator or "", *between]


def shows_tools(probe: Probe) -> bool:
    return NAME in probe.given(tools=_TOOLS).prompt()


def find_call_form(probe: Probe, thinking: Thinking, end_texts: Collection[str]) -> CallForm | None:
    """None if the template renders no call, or does so in a way that a CallForm cannot describe."""
    calls = _Calls(probe.given(tools=_TOOLS), thinking, end_texts)
    text = calls.written(_TEXTS)
    if found := re.search(_JSON, text):
        start, closing, pairs = text[: found.start()], text[found.end() :], None
        between = re.search(f"{_JSON}(.*){_JSON}", calls.written(_TEXTS, _TEXTS), re.S)
    elif written := _find_pairs(calls):
        start, closing, pairs = written
        after_text = re.escape(pairs.around_text[1])
        between = re.search(f"texttwo{after_text}(.*)keyone", calls.written(_TEXTS, _TEXTS), re.S)
    else:
        return None
    opening, name, rest = start.partition(NAME)
    separator = between[1].removesuffix(name + rest) if between else None
    if not name or NAME in closing + (separator or ""):
        return None
    swapped, sample = calls.written(dict(reversed(_TEXTS.items()))), calls.written(SAMPLE_ARGUMENTS)
    sorts_keys = swapped.find("keyone") < swapped.find("keytwo")
    form = CallForm((opening,), (name + rest,), closing, separator, pairs, sorts_keys, sample, text)
    if not (opening.strip() or thinking.answer_opening):  # nothing would tell a call from an answer
        return None
    return _with_habits(form)


def _with_habits(form: CallForm) -> CallForm:
    """Add what three families write that their templates do not."""
    [opening], [head] = form.openings, form.heads
    if opening.strip() == "to=functions.":  # gpt-oss also names the tool after the channel
        channels = ("<|channel|>commentary", "<|channel|>analysis")
        kinds = ("<|constrain|>json", "json", "code", "")
        heads = [f"{NAME}{channel} {kind}<|message|>" for channel in ("", *channels) for kind in kinds]
        return replace(form, openings=(opening, *(name + opening for name in channels)), heads=(head, *heads))
    if form.arguments_key and form.stands_alone:  # Llama 3
        return replace(form, openings=(opening, "<|python_tag|>" + opening))
    if opening.split()[1:] == ["<function="] and form.closing.split()[:1] == ["</function>"]:  # Qwen3-Coder
        return replace(form, openings=(opening, "<function="), inner_closing="</function>")
    return form


class _Calls:
    """Renders an assistant's calls, without what starts and ends every turn."""

    def __init__(self, probe: Probe, thinking: Thinking, end_texts: Collection[str]) -> None:
        self._probe, self._thinking, self._end_texts = probe, thinking, end_texts
        before, _, self._ending = probe.turn(content=ANSWER).partition(ANSWER)
        self._header = shared_start(probe.generation_prompt(), before).partition(thinking.tags[0])[0]
        self._header = self._header.removesuffix(thinking.tags[1])

    def written(self, *arguments: dict[str, Any]) -> str:
        calls = [
            {"id": call_id, "type": "function", "function": {"name": NAME, "arguments": values}}
            for call_id, values in zip((ID, _OTHER_ID), arguments, strict=False)
        ]
        text = self._probe.turn(content="", tool_calls=calls).replace(_OTHER_ID, ID)
        text = self._thinking.after_empty_thought(text[len(shared_start(self._header, text)) :])
        if answer := self._thinking.answer_opening:
            text = text.removeprefix(answer + self._thinking.closing)
        ends = [at for end in self._end_texts if (at := text.find(end)) >= 0]
        return (text[: min(ends)] if ends else text.removesuffix(self._ending)).lstrip("\n")


def _find_pairs(calls: _Calls) -> tuple[str, str, Pairs] | None:
    """What comes before the first key, what comes after the last value, and all in between."""
    texts, numbers = (
        re.fullmatch(_PAIRS.format(*values.values()), calls.written(values), re.S)
        for values in (_TEXTS, _NUMBERS)
    )
    if not texts or not numbers:
        return None
    start, before_text, between, end = texts.groups()
    after_text, bare = shared_start(between, end), calls.written({})
    closing = end[len(after_text) :]
    nested = re.search(
        r"""(["'>]?)inner\W*?:\s*(\S+?)textone""", calls.written({"keyone": {"inner": "textone"}})
    )
    if not after_text.strip() or not nested or NAME not in bare:
        return None
    pairs = Pairs(
        bare_head=bare[bare.index(NAME) :].removesuffix(closing),
        joint=between[len(after_text) :],
        around_text=(before_text, after_text),
        around_other=(numbers[2], shared_start(numbers[3], numbers[4])),
        escapes=r"one\ntwo" in calls.written({"keyone": "one\ntwo"}),
        nested_quote="" if nested[2] == '"' else nested[2],
        bare_keys=not nested[1],
    )
    return start, closing, pairs
