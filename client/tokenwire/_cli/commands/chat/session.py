"""The conversation loop of `tokenwire chat`."""

import argparse
import dataclasses
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, takewhile
from typing import Any

import tokenwire
from tokenwire import Chunk, InvalidRequestError, Reply, TokenwireError
from tokenwire._cli import failures, terminal
from tokenwire._cli.commands.chat.input import is_interactive, piped_turns, typed_turns, typing_hidden
from tokenwire._cli.commands.chat.markdown_view import can_show_markdown, markdown_block
from tokenwire._cli.flags.prompt import read_images, user_message
from tokenwire._cli.terminal.json_output import write_json
from tokenwire._cli.terminal.reply_view import reply_view
from tokenwire._cli.terminal.summary_notes import note_summary
from tokenwire._options import BASE, SERVED

_ADAPTER = "/adapter"
_CLEAR = "/clear"
_HELP = "/help"
_EXITS = ("/exit", "/quit")
_KEYS = (
    "Ctrl-C stops a reply, Ctrl-D or /exit leaves, Alt-Enter adds a line, "
    f"{_ADAPTER} NAME switches, {_CLEAR} starts over"
)


def run_chat(client: "tokenwire.Client", args: argparse.Namespace, options: dict[str, Any]) -> int:
    info = client.info()
    if not (info.has_chat_template or args.adapter):
        raise ValueError(f"{info.model} has no chat template; use `tokenwire generate`")
    if info.default_output.echo_prompt:
        options = options | {"echo_prompt": False}
    chat = _Chat(client, args, options)
    if not is_interactive():
        turns = piped_turns()
        if (first := next(turns, None)) is None:
            raise ValueError("stdin is empty; pipe one turn a line to it, or use a terminal")
        answered = [chat.take_turn(text) for text in _until_exit(chain([first], turns))]
        return 0 if all(answered) else failures.FAILED

    terminal.note_if_watched(f"{args.adapter or info.model}; {_KEYS}")
    # Handle SIGINT ourselves: a KeyboardInterrupt could come in the middle of drawing, or between turns.
    signal.signal(signal.SIGINT, lambda *_: chat.stop_reply())
    for text in _until_exit(typed_turns(keep_history=not args.no_history)):
        with typing_hidden():
            chat.take_turn(text)
    return 0


def _until_exit(turns: Iterator[str]) -> Iterator[str]:
    return takewhile(lambda text: text.strip().lower() not in _EXITS, turns)


class _Chat:
    def __init__(self, client: "tokenwire.Client", args: argparse.Namespace, options: dict[str, Any]) -> None:
        self._client, self._args, self._options = client, args, options
        self._system = [] if args.system is None else [{"role": "system", "content": args.system}]
        self._images = read_images(args.image)
        self._turns: list[dict[str, Any]] = []
        self._stream: tokenwire.Stream | None = None
        self._stopped = False

    def stop_reply(self) -> None:
        self._stopped = True
        if self._stream is not None:
            self._stream.close()

    def take_turn(self, text: str) -> bool:
        """Sends a turn and shows the reply. Returns False if it failed, and then drops it from the chat."""
        command = text.strip().lower()
        if command == _HELP:
            terminal.note(_KEYS)
            return True
        if command == _CLEAR:
            self._turns.clear()
            terminal.note_if_watched("the conversation is forgotten")
            return True
        asked = [*self._turns, user_message(text, [] if self._turns else self._images)]
        try:
            if command.partition(" ")[0] == _ADAPTER:
                self._choose_adapter(text.strip()[len(_ADAPTER) :].strip())
                return True
            chunks = self._show_reply([*self._system, *asked])
        except (TokenwireError, ValueError) as error:
            terminal.note(self._describe(error))
            return False
        answer = "".join(chunk.text for chunk in chunks)
        if chunks and (summary := chunks[-1].summary):
            if self._args.json:
                write_json(_joined(chunks))
            note_summary(summary)
        else:
            terminal.note("the reply was stopped")
            if self._args.json or not answer:  # the user saw no answer
                return True
        reasoning = "".join(chunk.reasoning for chunk in chunks)
        self._turns = [*asked, {"role": "assistant", "content": answer, "reasoning": reasoning}]
        return True

    def _choose_adapter(self, name: str) -> None:
        """Has `name` answer the next turns of this conversation. Without a name, lists the choices."""
        info = self._client.info()
        names = [SERVED, *([BASE] if info.base_fingerprint else []), *info.adapters]
        if not name:
            terminal.note(
                f"{self._options.get('adapter') or SERVED} answers; the server has {', '.join(names)}"
            )
        elif name in names:
            self._options = self._options | {"adapter": None if name == SERVED else name}
            terminal.note_if_watched(f"{name} answers from here on")
        else:
            raise ValueError(f"there is no adapter {name!r}; the server has {', '.join(names)}")

    def _show_reply(self, messages: list[dict[str, Any]]) -> list[Chunk]:
        chunks = []
        self._stopped = False
        self._stream = self._client.stream(messages=messages, **self._options)
        try:
            with self._stream, self._display() as show:
                for chunk in self._stream:
                    chunks.append(chunk)
                    show(chunk)
        except TokenwireError:
            if not self._stopped:
                raise
        return chunks

    @contextmanager
    def _display(self) -> Iterator[Callable[[Chunk], None]]:
        if self._args.json:
            yield lambda _: None
        elif sys.stdout.isatty():
            as_markdown = can_show_markdown() and not self._args.plain
            with reply_view(markdown_block if as_markdown else terminal.text_block) as show:
                yield show
        else:
            try:
                with reply_view(terminal.text_block) as show:
                    yield show
            finally:
                terminal.write("\n")

    def _describe(self, error: TokenwireError | ValueError) -> str:
        if isinstance(error, InvalidRequestError) and self._turns:
            return f"{error}; {_CLEAR} starts over, and --truncation keep_end drops the oldest turns"
        return (
            failures.describe(error, self._args.address) if isinstance(error, TokenwireError) else str(error)
        )


def _joined(chunks: Sequence[Chunk]) -> Reply:
    fields: dict[str, Any] = {"summary": chunks[-1].summary}
    for name in ("text", "reasoning"):
        fields[name] = "".join(getattr(chunk, name) for chunk in chunks)
    for name in {field.name for field in dataclasses.fields(Reply)} - fields.keys():
        fields[name] = tuple(item for chunk in chunks for item in getattr(chunk, name))
    return Reply(**fields)
