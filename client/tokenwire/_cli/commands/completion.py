"""`tokenwire completion`: prints a shell completion script."""

import argparse
from collections.abc import Iterator

from tokenwire._cli import terminal

HELP = "print a script that completes commands and flags in a shell"

_FILE_METAVARS = ("FILE", "IN", "OUT")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh"), help="the shell that will read the script")


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    # Imported here because it is slow to load.
    import shtab

    for action in _all_actions(parser):
        if action.metavar in _FILE_METAVARS:
            vars(action)["complete"] = shtab.FILE
    terminal.write(shtab.complete(parser, args.shell) + "\n")
    return 0


def _all_actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from _all_actions(subparser)
