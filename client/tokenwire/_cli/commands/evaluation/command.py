"""The flags and entry point of `tokenwire eval`."""

import argparse

import tokenwire
from tokenwire._cli.flags.numbers import count_up_to
from tokenwire._cli.flags.rows import TABLE_FORMATS, add_calling_arguments, add_reading_arguments

HELP = "compare the base and each adapter on held-out data, to choose a checkpoint"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("examples")
    group.add_argument(
        "input",
        metavar="FILE",
        help="JSON Lines or CSV of messages, or of prompt and completion; - reads stdin",
    )
    group.add_argument("--format", choices=TABLE_FORMATS, help="default: by FILE's name or start")
    add_reading_arguments(group)
    group.add_argument("--completion-column", metavar="NAME", help="the one that holds the gold reply")
    group.add_argument("--chat", action="store_true", help="send a plain prompt as a user's message")

    group = parser.add_argument_group("comparison")
    group.add_argument(
        "--adapter",
        action="append",
        default=[],
        metavar="NAME",
        help="an adapter, or a pattern such as 'run/*'; repeatable (default: all)",
    )
    group.add_argument(
        "--rank-by",
        choices=("loss", "exact-match"),
        default="loss",
        help="what makes a model the best (loss)",
    )
    group.add_argument("--loss-only", action="store_true", help="generate nothing, which is much faster")
    group.add_argument(
        "--max-new-tokens",
        type=count_up_to(2**31 - 1),
        metavar="N",
        help="for a reply (default: 16 more than the gold one; the server's, if the model thinks)",
    )
    group.add_argument(
        "--show",
        type=count_up_to(10**6),
        default=3,
        metavar="N",
        help="examples on which the best two differ (3)",
    )
    add_calling_arguments(group)


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    if args.loss_only and (args.rank_by != "loss" or args.max_new_tokens):
        raise ValueError(
            "--rank-by exact-match and --max-new-tokens need the replies that --loss-only leaves out"
        )
    # Imported here because asyncio and rich are slow to load.
    from tokenwire._cli.commands.evaluation.run import run_evaluation

    return run_evaluation(client, args)
