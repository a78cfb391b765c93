"""From the flags to a client's settings."""

import argparse
from typing import Any

from tokenwire._cli.key_input import read_admin_key


def client_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {"timeout": args.timeout, "admin_key": read_admin_key(args)}
