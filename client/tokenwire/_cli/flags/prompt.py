"""Reads PROMPT, and defines the flags that choose between raw text and a chat."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenwire
from tokenwire._cli.terminal.text_input import whole_text
from tokenwire._options import chat_option, uses_tools


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="the text; - or a pipe reads stdin")
    add_image_argument(parser, "show this image before the text; implies --chat; repeatable")
    add_form_arguments(parser)


def add_image_argument(parser: "argparse._ActionsContainer", about: str) -> None:
    parser.add_argument("--image", action="append", default=[], type=Path, metavar="FILE", help=about)


def read_images(paths: Sequence[Path]) -> list[bytes]:
    try:
        return [path.expanduser().read_bytes() for path in paths]
    except OSError as error:
        raise ValueError(f"cannot read --image {error.filename}: {error.strerror}") from None


def user_message(text: str, images: Sequence[bytes]) -> dict[str, Any]:
    return {"role": "user", "content": [*images, text] if images else text}


def add_form_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "form", "A prompt is a user's chat message if the model has a chat template, and raw text if not."
    )
    form = group.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="send raw text")
    form.add_argument("--chat", action="store_true", help="send a chat message")
    group.add_argument(
        "--system", metavar="TEXT", help="the system message of a prompt that has none; implies --chat"
    )


def check_form(args: argparse.Namespace) -> None:
    if args.raw and args.system is not None:
        raise ValueError("--system needs a chat, so it cannot go with --raw")
    if args.raw and uses_tools(vars(args)):
        raise ValueError("tools need a chat, so their flags cannot go with --raw")
    if args.raw and (name := chat_option(vars(args))):
        raise ValueError(f"--{name.replace('_', '-')} needs a chat, so it cannot go with --raw")


def read_input(client: "tokenwire.Client", args: argparse.Namespace) -> dict[str, Any]:
    """The `prompt` or `messages` keyword for a call."""
    check_form(args)
    if args.raw and args.image:
        raise ValueError("--image needs a chat, so it cannot go with --raw")
    images, text = read_images(args.image), _read_text(args.prompt)
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    needs_chat = args.chat or system or images or chat_option(vars(args))
    if args.raw or not (needs_chat or client.info().has_chat_template):
        return {"prompt": text}
    return {"messages": [*system, user_message(text, images)]}


def _read_text(prompt: str | None) -> str:
    if prompt is not None and prompt != "-":
        return prompt
    if sys.stdin is None or (prompt is None and sys.stdin.isatty()):
        raise ValueError("give a PROMPT, or pipe one to stdin")
    try:
        text = whole_text(sys.stdin.buffer.read(), keep_line_ends=True)
    except UnicodeError as error:
        raise ValueError(f"cannot read stdin: {error}; save it as UTF-8") from None
    # A chat template would make a valid prompt of nothing, and hide that the command before it failed.
    if not text:
        raise ValueError("stdin is empty; give a PROMPT, or pipe one to stdin")
    return text
