"""The flags and entry point of `tokenwire eval`."""

import argparse
from pathlib import Path
from typing import get_args

import tokenwire
from tokenwire._cli.flags.numbers import count_up_to
from tokenwire._cli.flags.rows import TABLE_FORMATS, add_calling_arguments, add_reading_arguments
from tokenwire._options import TruncationName

HELP = "compare checkpoints or adapters on held-out data, and name the best"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("examples")
    group.add_argument(
        "input",
        metavar="FILE",
        help="rows of chats, prompts with completions, preference pairs or labelled texts; - reads stdin",
    )
    group.add_argument("--format", choices=TABLE_FORMATS, help="default: by FILE's name or start")
    add_reading_arguments(group)
    group.add_argument("--completion-column", metavar="NAME", help="the one that holds the gold reply")
    group.add_argument("--chat", action="store_true", help="send a plain prompt as a user's message")
    group.add_argument("--label-column", metavar="NAME", help="the one that holds a classifier's label")
    group.add_argument("--pair-column", metavar="NAME", help="the one that holds a classifier's second text")
    group.add_argument(
        "--truncation", choices=get_args(TruncationName), help="for a classifier's input that is too long"
    )

    group = parser.add_argument_group("comparison")
    group.add_argument(
        "--adapter",
        action="append",
        default=[],
        metavar="NAME",
        help="an adapter, a checkpoint, or a pattern such as 'run/*'; repeatable (default: all)",
    )
    group.add_argument("--base", metavar="MODEL", help="with --model, the model that the run started from")
    group.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="FILE.py:FUNCTION",
        help="also report the mean of FUNCTION(reply, gold); repeatable",
    )
    group.add_argument(
        "--rank-by",
        metavar="FIGURE",
        help="such as exact-match, accuracy or a FUNCTION (default: loss; for pairs, preference-accuracy)",
    )
    group.add_argument("--loss-only", action="store_true", help="generate nothing, which is much faster")
    group.add_argument(
        "--max-new-tokens",
        type=count_up_to(2**31 - 1),
        metavar="N",
        help="for a reply (default: 16 more than the gold one; the server's with thinking or --metric)",
    )
    group.add_argument(
        "--show",
        type=count_up_to(10**6),
        default=3,
        metavar="N",
        help="examples on which the best two differ (3)",
    )
    group.add_argument("--report", type=Path, metavar="FILE.html", help="also write a page with plots")
    add_calling_arguments(group)


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    if args.loss_only and (args.metric or args.max_new_tokens):
        raise ValueError("--metric and --max-new-tokens need the replies that --loss-only leaves out")
    if args.base and args.model is None:
        raise ValueError("--base goes with --model")
    # Imported here because asyncio and rich are slow to load.
    from tokenwire._cli.commands.evaluation.run import run_evaluation

    return run_evaluation(client, args)
