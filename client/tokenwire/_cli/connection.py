"""From the flags to a client's settings."""

import argparse
from typing import Any

from tokenwire._cli.key_input import how_to_give, read_key


def client_settings(args: argparse.Namespace) -> dict[str, Any]:
    names = ("timeout", "tls", "tls_ca", "tls_cert", "tls_key", "balance")
    settings = {name: getattr(args, name) for name in names} | {"api_key": read_key(args, "api")}
    if "admin_key_file" in args:
        settings["admin_key"] = read_key(args, "admin")
        if settings["admin_key"] is None:
            hint = "`tokenwire info` names the adapters without one"
            raise ValueError(f"an admin key is needed: {how_to_give('admin')} ({hint})")
    return settings
