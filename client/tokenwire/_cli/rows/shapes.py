"""Turns the shapes of data sets into TRL's, so that the commands know only those.

| saved | becomes |
| ShareGPT's `conversations`, `system` | `messages` |
| Alpaca's `instruction`, `input`, `system`, `history`, `output` | `prompt` and `completion` |
| a preference pair, in any of these or with an implicit prompt | `prompt`, `chosen` and `rejected` |

A prompt is text or messages. With --prompt-column, it stays under that name.
"""

import operator
from collections.abc import Collection, Mapping
from itertools import compress, count
from typing import Any

from tokenwire._cli.rows.turns import Messages, messages_of, parsed, text_or_messages

INPUT_NAMES = ("prompt", "messages", "token_ids")
INSTRUCTION = "instruction"
CONVERSATIONS = ("conversations", "conversation")
PAIR = ("chosen", "rejected")
REPLY_NAMES = ("completion", "output", *PAIR)
_ALPACA = (INSTRUCTION, "input", "history", "output")
# Where sets of pairs keep a prompt that TRL would not see.
_OTHER_PROMPTS = ("question", "input", "query", "problem", "context", "history")


def shape_names(names: Collection[str], prompt_column: str | None) -> tuple[str, ...]:
    """The names that a row's shape gives a meaning. The first is its input, unless it has TRL's shape."""
    if prompt_column or any(name in names for name in INPUT_NAMES):
        names = [prompt_column or ""]
    if INSTRUCTION in names:
        return _ALPACA
    return next(((name,) for name in CONVERSATIONS if name in names), ())


def shaped(saved: Mapping[str, Any], prompt_column: str | None, completion_column: str) -> dict[str, Any]:
    fields = dict(saved)
    prompt, whole = prompt_column or "prompt", prompt_column or "messages"
    if (shape := shape_names(fields, prompt_column)) == _ALPACA:
        fields[prompt] = _alpaca_prompt(fields)
        if completion_column == "completion" and "completion" not in fields and "output" in fields:
            fields["completion"] = fields.pop("output")
    elif shape:
        turns = fields.pop(shape[0])
        fields[whole] = None if turns is None else _with_system(fields, messages_of(shape[0], turns))
    elif whole == "messages" and fields.get(whole) is not None:
        fields[whole] = messages_of(whole, fields[whole])
    if shape and fields.get(prompt) is None and fields.get(whole) is None:
        raise ValueError(f"this row has no {shape[0]}")
    if not shape and _is_conversation(fields.get(prompt)):
        fields[prompt] = messages_of(prompt, fields[prompt])
    if isinstance(tools := fields.get("tools"), str) and prompt_column != "tools":
        fields["tools"] = parsed("tools", tools.strip() or None) or None
    if all(fields.get(name) is not None for name in PAIR) and prompt_column not in PAIR:
        _part_pair(fields, prompt, may_replace=not prompt_column)
    return fields


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _with_system(fields: dict[str, Any], messages: Messages) -> Messages:
    """As in LLaMA-Factory, a conversation's own system message goes before the column's."""
    system = fields.pop("system", None)
    if system in (None, "") or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def _alpaca_prompt(fields: dict[str, Any]) -> Any:
    """Takes the prompt's columns out of `fields`, and joins them as LLaMA-Factory does."""
    prompt, own_input = fields.pop(INSTRUCTION, None), fields.pop("input", None)
    if own_input not in (None, ""):
        if not (isinstance(prompt, str | None) and isinstance(own_input, str)):
            raise ValueError("an instruction and its input must both be text")
        prompt = f"{prompt}\n{own_input}" if prompt else own_input
    history = parsed("history", fields.pop("history", None) or [])
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise ValueError("history must be a list of [instruction, reply] pairs")
    if not (isinstance(prompt, str) and prompt.strip() and (history or fields.get("system"))):
        fields.pop("system", None)
        return prompt
    roles = ("user", "assistant")
    texts = [*(text for pair in history for text in pair), prompt]
    return _with_system(fields, [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)])


def _part_pair(fields: dict[str, Any], name: str, may_replace: bool) -> None:
    """Leaves the prompt under `name`, and only the replies in `chosen` and `rejected`."""
    chosen, rejected = (text_or_messages(each, fields[each]) for each in PAIR)
    if isinstance(chosen, str) != isinstance(rejected, str):
        raise ValueError("chosen and rejected must both be text, or both be messages")
    prompt = fields.get(name)
    if prompt is None and may_replace and (messages := fields.get("messages")):
        if messages[-1]["role"] != "assistant":
            prompt = fields.pop("messages")
        elif isinstance(chosen, str):
            raise ValueError("its messages end with a reply, so they are not the prompt of its pair")
    if isinstance(chosen, list) and isinstance(rejected, list):
        if isinstance(prompt, str):
            prompt = text_or_messages(name, prompt)
        # Each may repeat the prompt, as in UltraFeedback. A reply starts with the assistant.
        if chosen[0]["role"] != "assistant" or prompt is None:
            start, chosen, rejected = _parted(chosen, rejected)
            if isinstance(prompt, list):  # either may add a system message to the other
                shorter, prompt = sorted((start, prompt), key=len)
                if prompt[-len(shorter) :] != shorter:
                    raise ValueError(f"chosen and rejected start with other messages than its {name}")
            elif start != [{"role": "user", "content": prompt}] and (may_replace or prompt is None):
                prompt = start
    elif prompt is None:
        if name in fields:
            raise ValueError(f"its {name} is empty")
        if other := next((each for each in _OTHER_PROMPTS if fields.get(each)), None):
            raise ValueError(
                f"it has a pair and no prompt; give --prompt-column {other}, or remove {other} if each "
                "reply starts with the prompt"
            )
        prompt, chosen, rejected = _parted(chosen, rejected)
    fields.update({name: prompt, "chosen": chosen, "rejected": rejected})
    if may_replace:  # UltraFeedback's `messages` is its `chosen` again
        fields.pop("messages", None)


def _parted(chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    """The start that both share, and the rest of each, as TRL's `extract_prompt` parts them."""
    differences = compress(count(), map(operator.ne, chosen, rejected))
    if (size := next(differences, None)) is None:
        size = min(len(chosen), len(rejected)) - 1
    elif chosen[size - 1] == " ":  # the space goes with the reply
        size -= 1
    if size <= 0:
        raise ValueError(
            "chosen and rejected do not start with the same prompt; name it with --prompt-column"
        )
    if isinstance(chosen, list) and {chosen[size]["role"], rejected[size]["role"]} != {"assistant"}:
        raise ValueError("chosen and rejected differ before their replies, so they have no one prompt")
    return chosen[:size], chosen[size:], rejected[size:]
