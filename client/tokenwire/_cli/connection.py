"""Opens a command's client: to the server at --address, or with --model to a private one."""

import argparse
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import Any, cast

import tokenwire
from tokenwire._cli import terminal
from tokenwire._cli.flags.common import client_settings, default_address

_CONNECTION_FLAGS = ("api_key_file", "tls", "tls_ca", "tls_cert", "tls_key", "balance")


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        help="a folder or a hub id to start a private server for, which TOKENWIRE_* variables configure",
    )
    parser.set_defaults(server_settings={})


def open_client(args: argparse.Namespace) -> AbstractContextManager["tokenwire.Client"]:
    """Also sets `args.address` and `args.client_settings`, from which a command can make further clients."""
    if getattr(args, "model", None) is not None:
        given = ["address"] if args.address != default_address() else []
        if given := given + [name for name in _CONNECTION_FLAGS if getattr(args, name)]:
            flag = given[0].replace("_", "-")
            raise ValueError(f"--model starts a server of its own, so it cannot go with --{flag}")
        return cast(AbstractContextManager["tokenwire.Client"], _ServedOnUse(args))
    args.client_settings = client_settings(args)  # read once, since a key file may be a pipe
    try:
        return tokenwire.Client(args.address, **args.client_settings)
    except OSError as error:  # a TLS file cannot be read
        raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None


class _ServedOnUse(ExitStack):
    """A client whose server starts at its first use, so that a bad flag or file need not wait for a model.

    Until then, a command may replace `args.model` and `args.server_settings`.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self._args = args

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    @cached_property
    def _client(self) -> "tokenwire.PrivateClient":
        args = self._args
        terminal.note_if_watched(f"loading {args.model}")
        client = self.enter_context(tokenwire.serve(args.model, timeout=args.timeout, **args.server_settings))
        args.address, args.wait = client.address, 0  # nothing restarts a private server
        keys = {"api_key": client.api_key, "admin_key": client.admin_key}
        args.client_settings = {"timeout": args.timeout, **keys}
        return client
