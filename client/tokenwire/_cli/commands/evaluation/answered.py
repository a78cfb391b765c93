"""Parts a row in TRL's shape into a prompt and its gold reply, or its chosen and its rejected one."""

import reprlib
from pathlib import Path
from typing import Any

from tokenwire._cli.commands.evaluation.held_out import Answered, Reply
from tokenwire._cli.commands.evaluation.images import IMAGE_NAMES, images_in, with_images
from tokenwire._cli.rows.row import Columns, Row
from tokenwire._cli.rows.shapes import PAIR
from tokenwire._cli.rows.turns import parsed, text_or_messages
from tokenwire._wire.prefills import score_request

CHAT_OPTIONS = ("tools", "chat_template_kwargs")


class AnsweredReader:
    def __init__(self, columns: Columns, first: Row, as_chat: bool, folder: Path) -> None:
        """`folder` is where the paths of images start."""
        self._columns, self._as_chat, self._folder = columns, as_chat, folder
        self._reads_pairs = columns.completion == "completion" and all(name in first.fields for name in PAIR)
        self.used = {*CHAT_OPTIONS, *IMAGE_NAMES}
        self.with_earlier_replies: list[int] = []  # the lines with replies that a trainer may score too

    def read(self, row: Row, unit: str) -> Answered:
        if self._reads_pairs:
            prompt = self._columns.prompt or "prompt"
            if missing := [name for name in (*PAIR, prompt) if row.fields.get(name) is None]:
                raise ValueError(f"the file has preference pairs, and this row has no {missing[0]}")
            (keywords, gold), (other, rejected) = (self._parted(row, [prompt, name]) for name in PAIR)
            if keywords != other:
                raise ValueError("chosen and rejected differ before their last message")
            example = Answered(row, unit, keywords, gold, rejected)
        else:
            example = Answered(row, unit, *self._parted(row, self._names_in(row)))
        # Building the request finds what the client would refuse, before any model loads.
        options = dict(example.keywords)
        prompt, messages = options.pop("prompt", None), options.pop("messages", None)
        score_request(prompt, messages, None, example.replies, options)
        return example

    def _names_in(self, row: Row) -> list[str]:
        """The fields that hold the example: a prompt and its completion, or else one list of messages."""
        columns, present = self._columns, {name for name, value in row.fields.items() if value is not None}
        prompt, completion = columns.prompt or "prompt", columns.completion
        if {prompt, completion} <= present:
            return [prompt, completion]
        if (whole := columns.prompt or "messages") in present and completion not in row.fields:
            return [whole]
        if whole in present and whole != prompt:
            return [whole, completion] if completion in present else [whole]
        if {prompt, completion} <= row.fields.keys():
            raise ValueError(f"its {completion if prompt in present else prompt} is empty")
        found = reprlib.repr(sorted(present))[1:-1] or "nothing"
        raise ValueError(
            f"a row needs messages, or {prompt} and {completion}, and this has {found}; "
            "name other columns with --prompt-column, and --completion-column or --label-column"
        )

    def _parted(self, row: Row, names: list[str]) -> tuple[dict[str, Any], Reply]:
        """The keywords of the prompt, and the reply."""
        self.used.update(names)
        prompt, *rest = (text_or_messages(name, row.fields[name]) for name in names)
        options = {name: parsed(name, value) for name in CHAT_OPTIONS if (value := row.fields.get(name))}
        images = images_in({name: value for name, value in row.fields.items() if name not in names})
        if isinstance(prompt, str):
            if not rest:
                raise ValueError(f"{names[0]} is not a list of messages, and has no completion beside it")
            if not prompt.strip():
                raise ValueError(f"its {names[0]} is blank")
            if isinstance(rest[0], str) and not (self._as_chat or options or images):
                return {"prompt": prompt}, rest[0]
            prompt = [{"role": "user", "content": prompt}]
        replies = rest[0] if rest else prompt
        if isinstance(replies, str):
            replies = [{"role": "assistant", "content": replies}]
        *messages, gold = with_images([*prompt, *replies] if rest else prompt, images, self._folder)
        if gold.get("role") != "assistant":
            role = reprlib.repr(gold.get("role"))
            raise ValueError(
                f"the last of its {names[-1]} has the role {role}, so there is no reply to hold out"
            )
        if not messages:
            raise ValueError("no message comes before its reply")
        if sum(message.get("role") == "assistant" for message in replies) > 1 and names[-1] != PAIR[1]:
            self.with_earlier_replies.append(row.line)
        return {"messages": messages, **options}, gold
