"""The parser of the whole command line."""

import argparse
from functools import partial
from typing import NoReturn

from tokenwire._cli import terminal
from tokenwire._cli.commands import adapters, bench, completion, generate, health, info, reload, tokenize
from tokenwire._cli.commands.batch import command as batch
from tokenwire._cli.commands.chat import command as chat
from tokenwire._cli.commands.evaluation import command as evaluation
from tokenwire._cli.connection import add_model_argument
from tokenwire._cli.flags.common import add_common_arguments, default_address

# Each module has HELP, add_arguments(parser) and run(client, args), which returns the exit status.
_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "batch": batch,
    "eval": evaluation,
    "tokenize": tokenize,
    "info": info,
    "health": health,
    "adapters": adapters,
    "reload": reload,
    "bench": bench,
}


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
        add_common_arguments(subparser)
        if command in (generate, chat, batch, evaluation):
            add_model_argument(subparser)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run, address=default_address())
    # The one command without a server, and so without the flags that find one.
    offline = subparsers.add_parser(
        "completion", help=completion.HELP, description=completion.HELP, allow_abbrev=False
    )
    completion.add_arguments(offline)
    offline.set_defaults(run_offline=partial(completion.run, parser))
    return parser
