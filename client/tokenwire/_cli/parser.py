"""The subcommands, and the flags that all of them take."""

import argparse
import os
from typing import NoReturn

from tokenwire._address import DEFAULT_ADDRESS
from tokenwire._cli import generate, health, info, terminal, tokenize

# Each module has HELP, add_arguments(parser) and run(client, args), which returns the exit status.
_COMMANDS = {"generate": generate, "tokenize": tokenize, "info": info, "health": health}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse would print the whole usage, and a failure is one line.
        raise ValueError(f"{message} (see `{self.prog} --help`)")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        # Imported here because it is slow to load, and only this flag needs it.
        from importlib.metadata import version

        terminal.write(f"tokenwire {version('tokenwire')}\n")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    # No abbreviations: each new flag would break the scripts that use one.
    parser = _Parser(prog="tokenwire", description="The client of a tokenwire server.", allow_abbrev=False)
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=command.HELP, description=command.HELP, allow_abbrev=False
        )
        _add_common_arguments(subparser)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address",
        metavar="HOST:PORT",
        default=os.environ.get("TOKENWIRE_ADDRESS") or DEFAULT_ADDRESS,
        help=f"the server (default: $TOKENWIRE_ADDRESS, else {DEFAULT_ADDRESS})",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="the longest that a call may take (default: no limit)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one line of JSON")
