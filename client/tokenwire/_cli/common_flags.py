"""The flags that every command takes."""

import argparse
import os

from tokenwire._address import DEFAULT_ADDRESS


def default_address() -> str:
    return os.environ.get("TOKENWIRE_ADDRESS") or DEFAULT_ADDRESS


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address",
        metavar="HOST:PORT",
        help=f"the server (default: $TOKENWIRE_ADDRESS, else {DEFAULT_ADDRESS})",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="the longest that a call may take (default: no limit)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one line of JSON")
