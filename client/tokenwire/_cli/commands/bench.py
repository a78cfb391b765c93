"""The flags and entry point of `tokenwire bench`."""

import argparse
from typing import Any

import tokenwire
from tokenwire._cli.flags.numbers import count_up_to, number_between

HELP = "measure a server's latency and throughput at several loads"

_MAX_REQUESTS = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    load = parser.add_mutually_exclusive_group()
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    load.add_argument(
        "--concurrency", type=count_up_to(4096), metavar="N", help="calls kept open (default: 1 8 32)", **many
    )
    load.add_argument(
        "--rate",
        type=number_between(0.001, 10_000),
        metavar="X",
        help="calls a second, at random times",
        **many,
    )
    parser.add_argument(
        "--requests",
        type=count_up_to(_MAX_REQUESTS),
        metavar="N",
        help="calls at each load (default: 4 times the concurrency, or 30 seconds' worth at a rate)",
    )
    tokens: dict[str, Any] = {"type": count_up_to(2**24), "metavar": "N"}
    parser.add_argument("--prompt-tokens", default=128, help="random tokens in a prompt (128)", **tokens)
    parser.add_argument("--max-new-tokens", default=64, help="tokens in each reply (64)", **tokens)
    parser.add_argument("--temperature", type=float, metavar="X", help="default: the server's")
    parser.add_argument("--adapter", metavar="NAME", help="answer with this adapter, not the served model")


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    if args.concurrency and args.requests and args.requests < max(args.concurrency):
        raise ValueError(f"--requests {args.requests} cannot keep {max(args.concurrency)} calls open")
    # Imported here because asyncio and rich are slow to load.
    from tokenwire._cli.commands.bench_sweep import run_sweep

    return run_sweep(client, args)
