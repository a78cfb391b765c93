"""Reads a key from a file or a variable. Never from a flag, which `ps` and shell history would show."""

import argparse
import os
from pathlib import Path
from typing import Literal, NoReturn

from tokenwire._cli.terminal.text_input import whole_text
from tokenwire._keys import checked_key

Kind = Literal["api", "admin"]


def _variable(kind: Kind) -> str:
    return f"TOKENWIRE_{kind.upper()}_KEY"


def how_to_give(kind: Kind) -> str:
    return f"give --{kind}-key-file FILE, or set {_variable(kind)}"


def add_key_arguments(parser: argparse.ArgumentParser, kind: Kind) -> None:
    def refuse_key(_: str) -> NoReturn:
        raise argparse.ArgumentTypeError(f"other users can see a command line, so {how_to_give(kind)}")

    parser.add_argument(
        f"--{kind}-key-file",
        type=Path,
        metavar="FILE",
        help=f"use the first key in this file (default: the key in ${_variable(kind)})",
    )
    # Users will try this flag. If it were undefined, argparse would print the key in its error.
    parser.add_argument(f"--{kind}-key", type=refuse_key, help=argparse.SUPPRESS)


def read_key(args: argparse.Namespace, kind: Kind) -> str | None:
    if (path := getattr(args, f"{kind}_key_file")) is not None:
        flag = f"--{kind}-key-file"
        return checked_key(f"the key in {flag}", _first_key(path, flag))
    key = os.environ.get(_variable(kind), "").strip()
    return checked_key(_variable(kind), key) if key else None


def _first_key(path: Path, flag: str) -> str:
    try:
        text = whole_text(path.read_bytes(), errors="replace")  # a comment may be in another encoding
    except OSError as error:
        # Leave the path out of the error, in case it is the key itself.
        raise ValueError(f"cannot read {flag}: {error.strerror}") from None
    for line in map(str.strip, text.splitlines()):
        if line and not line.startswith("#"):
            return line
    raise ValueError(f"{flag} holds no key: every line is blank or a comment")
