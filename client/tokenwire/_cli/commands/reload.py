"""`tokenwire reload`: has a server take new weights while it serves."""

import argparse

import tokenwire
from tokenwire._cli import terminal
from tokenwire._cli.flags.keys import add_key_arguments
from tokenwire._cli.terminal.json_output import write_json

HELP = "serve another full checkpoint of the same shape, with an admin key"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_key_arguments(parser, "admin")
    parser.add_argument("source", metavar="SOURCE", help="a folder on the server, or a hub id")


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    reloaded = client.reload(args.source)
    if args.json:
        write_json(reloaded)
        return 0
    rows = {
        "serving": reloaded.model,
        "fingerprint": reloaded.fingerprint,
        "also changed": ", ".join(reloaded.changed),
        "adapters on the new weights": ", ".join(reloaded.adapters),
    }
    terminal.write("".join(f"{name}: {value}\n" for name, value in rows.items() if value))
    return 0
