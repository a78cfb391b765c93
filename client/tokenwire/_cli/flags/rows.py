"""The flags of the commands that make a call for each row of a file."""

import argparse
import math

from tokenwire._cli.flags.numbers import count_up_to, number_between
from tokenwire._options import MAX_CONCURRENCY

TABLE_FORMATS = ("jsonl", "json", "csv", "parquet")


def add_reading_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--encoding", metavar="NAME", help="such as cp1252 (default: UTF-8, -16 or -32)")
    group.add_argument("--prompt-column", metavar="NAME", help="the column or key that holds the input")


def add_calling_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--concurrency",
        type=count_up_to(MAX_CONCURRENCY),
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


def chosen_concurrency(args: argparse.Namespace, max_running: int) -> int:
    return args.concurrency or min(max_running, MAX_CONCURRENCY)
