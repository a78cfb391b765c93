"""Finds the admin key. It is never a flag's value, which `ps` and the shell's history would show."""

import argparse
import json
import os
from pathlib import Path
from typing import NoReturn

from tokenwire._admin_key import checked_admin_key

_VARIABLE = "TOKENWIRE_ADMIN_KEY"
_HOW = f"give --admin-key-file FILE, or set {_VARIABLE}"


def add_key_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--admin-key-file",
        type=Path,
        metavar="FILE",
        help=f"use the first key in this file (default: the key in ${_VARIABLE})",
    )
    # The obvious guess. If it were unknown, argparse would print the key in its complaint.
    parser.add_argument("--admin-key", type=_refuse_key, help=argparse.SUPPRESS)


def read_admin_key(args: argparse.Namespace) -> str | None:
    """The key, or None for a command that takes none."""
    if "admin_key_file" not in args:
        return None
    if args.admin_key_file is not None:
        return checked_admin_key("the key in --admin-key-file", _first_key(args.admin_key_file))
    if key := os.environ.get(_VARIABLE, "").strip():
        return checked_admin_key(_VARIABLE, key)
    raise ValueError(f"an admin key is needed: {_HOW} (`tokenwire info` names the adapters without one)")


def _refuse_key(_: str) -> NoReturn:
    raise argparse.ArgumentTypeError(f"other users can see a command line, so {_HOW}")


def _first_key(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        # Without the path, in case it is the key itself.
        raise ValueError(f"cannot read --admin-key-file: {error.strerror}") from None
    # This tells UTF-8 from UTF-16, with or without a BOM. A comment may hold bytes of any other encoding.
    text = data.decode(json.detect_encoding(data), errors="replace")
    for line in map(str.strip, text.splitlines()):
        if line and not line.startswith("#"):
            return line
    raise ValueError("--admin-key-file holds no key: every line is blank or a comment")
