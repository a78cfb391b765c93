"""`tokenwire health`: checks a server's readiness or liveness."""

import argparse

import tokenwire
from tokenwire._cli import failures, terminal
from tokenwire._cli.terminal.json_output import write_json

HELP = "exit with 0 if the server is ready for requests"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--liveness", action="store_true", help="ask only if it is alive, as it is while loading or draining"
    )


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    serving = client.health("liveness" if args.liveness else "")
    status = "SERVING" if serving else "NOT_SERVING"
    if args.json:
        write_json({"status": status})
    else:
        terminal.write(f"{status}\n")
    return 0 if serving else failures.FAILED
