"""The flags of every command that calls a server, and the `Client` keywords that they map to."""

import argparse
import os
from typing import Any

from tokenwire._address import DEFAULT_ADDRESS
from tokenwire._cli.flags.keys import add_key_arguments, how_to_give, read_key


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
    add_key_arguments(parser, "api")
    switch: dict[str, Any] = {"action": "store_const", "const": True}
    parser.add_argument("--tls", help="connect with TLS; each of the next three flags implies it", **switch)
    parser.add_argument("--tls-ca", metavar="FILE", help="trust these PEM certificates, and no others")
    parser.add_argument("--tls-cert", metavar="FILE", help="show this PEM certificate to the server")
    parser.add_argument("--tls-key", metavar="FILE", help="its PEM private key")
    parser.add_argument("--balance", help="spread calls over the replicas that the address names", **switch)


def client_settings(args: argparse.Namespace) -> dict[str, Any]:
    names = ("timeout", "tls", "tls_ca", "tls_cert", "tls_key", "balance")
    settings = {name: getattr(args, name) for name in names} | {"api_key": read_key(args, "api")}
    if "admin_key_file" in args:
        settings["admin_key"] = read_key(args, "admin")
        if settings["admin_key"] is None:
            hint = "`tokenwire info` names the adapters without one"
            raise ValueError(f"an admin key is needed: {how_to_give('admin')} ({hint})")
    return settings
