"""The flags and entry point of `tokenwire chat`."""

import argparse

import tokenwire
from tokenwire._cli.flags.options import add_option_arguments, check_usable, read_options
from tokenwire._cli.flags.prompt import add_image_argument
from tokenwire._options import uses_tools

HELP = "talk with the model over several turns"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("chat", "If stdin is a pipe or a file, each of its lines is a turn.")
    group.add_argument("--system", metavar="TEXT", help="start with this system message")
    add_image_argument(group, "show this image with the first turn; repeatable")
    group.add_argument("--plain", action="store_true", help="show replies as text, not as Markdown")
    group.add_argument("--no-history", action="store_true", help="neither read nor write the history file")
    add_option_arguments(parser)


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    options = read_options(args)
    if args.echo_prompt:
        raise ValueError("--echo-prompt would copy the whole chat into each reply; use `tokenwire generate`")
    if uses_tools(options):
        raise ValueError("a chat cannot run tools; use `tokenwire generate --json`, which prints the calls")
    check_usable(args)
    # Imported here because grpc, rich and prompt_toolkit are slow to load.
    from tokenwire._cli.commands.chat.session import run_chat

    return run_chat(client, args, options)
