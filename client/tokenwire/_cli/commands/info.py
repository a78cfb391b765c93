"""`tokenwire info`: prints a server's model, defaults and limits."""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import tokenwire
from tokenwire._cli import terminal
from tokenwire._cli.terminal.json_output import write_json

HELP = "show the model, how it is run, and the server's defaults and limits"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds nothing: this command takes only the common flags."""


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    info = client.info()
    if args.json:
        write_json(info)
    else:
        terminal.write("".join(f"{line}\n" for line in _lines(info)))
    return 0


def _lines(result: Any, indent: str = "") -> Iterator[str]:
    for field in dataclasses.fields(result):
        value = getattr(result, field.name)
        if dataclasses.is_dataclass(value):
            yield f"{indent}{field.name}:"
            yield from _lines(value, indent + "  ")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{indent}{field.name}: {text}".rstrip()
