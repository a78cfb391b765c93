"""The flags and entry point of `tokenwire batch`."""

import argparse
import math
from pathlib import Path

import tokenwire
from tokenwire._cli.number_flags import count_up_to, number_between
from tokenwire._cli.option_flags import add_option_arguments
from tokenwire._cli.prompt_input import add_form_arguments, check_form

HELP = "answer each row of a file; the same command resumes a run that was stopped"

_MAX_CONCURRENCY = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("rows")
    group.add_argument("input", metavar="IN", help="JSON Lines, CSV or one prompt a line; - reads stdin")
    group.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="the results, as JSON Lines"
    )
    group.add_argument("--format", choices=("jsonl", "csv", "lines"), help="default: by IN's name or start")
    group.add_argument("--encoding", metavar="NAME", help="such as cp1252 (default: UTF-8, -16 or -32)")
    group.add_argument("--prompt-column", metavar="NAME", help="the column or key that holds the input")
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
        help="copy this column or key to the row's result; repeatable",
    )
    group.add_argument(
        "--concurrency",
        type=count_up_to(_MAX_CONCURRENCY),
        metavar="N",
        help="calls kept open (default: as many as the server runs at once)",
    )
    group.add_argument(
        "--wait",
        type=number_between(0, math.inf),
        default=60,
        metavar="SECONDS",
        help="how long to wait for a server that went away (60)",
    )
    add_form_arguments(parser)
    add_option_arguments(parser)


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    check_form(args)
    if args.hold_out and args.continue_final_message:
        raise ValueError("--hold-out removes the message that --continue-final-message would go on from")
    # Imported here because asyncio and rich are slow to load.
    from tokenwire._cli.batch.run import run_batch

    return run_batch(client, args, _MAX_CONCURRENCY)
