"""The flags and entry point of `tokenwire batch`."""

import argparse
from pathlib import Path

import tokenwire
from tokenwire._cli.flags.numbers import count_up_to
from tokenwire._cli.flags.options import add_option_arguments
from tokenwire._cli.flags.prompt import add_form_arguments, check_form
from tokenwire._cli.flags.rows import TABLE_FORMATS, add_calling_arguments, add_reading_arguments

HELP = "answer each row of a file; the same command resumes a run that was stopped"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("rows")
    group.add_argument("input", metavar="IN", help="JSON, CSV, Parquet or one prompt a line; - reads stdin")
    group.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="the results, as JSON Lines"
    )
    group.add_argument("--format", choices=(*TABLE_FORMATS, "lines"), help="default: by IN's name or start")
    add_reading_arguments(group)
    group.add_argument(
        "--hold-out",
        action="store_true",
        help="do not send the assistant message that ends a row; copy it to the row's result",
    )
    group.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="NAME",
        help="copy this column or key to the row's result, or with '*' all; repeatable",
    )
    group.add_argument("--n", type=count_up_to(1024), metavar="N", help="replies to each row, one line each")
    add_calling_arguments(group)

    group = parser.add_argument_group("classifiers and embedders")
    group.add_argument(
        "--pair-column", metavar="NAME", help="the second text of a pair, or after a chat the reply to score"
    )
    group.add_argument("--prompt-name", metavar="NAME", help="an embedder's prompt, such as query")
    group.add_argument("--dimensions", type=count_up_to(2**31 - 1), metavar="N", help="of each embedding")
    add_form_arguments(parser)
    add_option_arguments(parser)


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    check_form(args)
    if args.hold_out and args.continue_final_message:
        raise ValueError("--hold-out removes the message that --continue-final-message would go on from")
    # Imported here because asyncio and rich are slow to load.
    from tokenwire._cli.commands.batch.run import run_batch

    return run_batch(client, args)
