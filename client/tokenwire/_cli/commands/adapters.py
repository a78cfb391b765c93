"""`tokenwire adapters`: lists, loads and unloads a server's adapters."""

import argparse
from collections.abc import Iterable

import tokenwire
from tokenwire import Adapter
from tokenwire._cli import terminal
from tokenwire._cli.flags.common import add_common_arguments
from tokenwire._cli.flags.keys import add_key_arguments
from tokenwire._cli.terminal.json_output import write_json

HELP = "list, load or unload adapters, with an admin key"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_key_arguments(parser, "admin")
    actions = parser.add_subparsers(title="actions", metavar="[ACTION]", dest="action", prog=parser.prog)

    def add_action(name: str, help_text: str) -> argparse.ArgumentParser:
        # No defaults here: they would replace the flags that came before the action, such as --address.
        action = actions.add_parser(
            name,
            help=help_text,
            description=help_text,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        add_common_arguments(action)
        add_key_arguments(action, "admin")
        return action

    add_action("list", "show the adapters and the limits on them; the default action")
    load = add_action("load", "load an adapter, or replace the one of that name")
    load.add_argument("name", metavar="NAME", help="what requests will give as --adapter")
    load.add_argument("source", metavar="SOURCE", help="a folder on the server, or a hub id")
    unload = add_action("unload", "remove an adapter; requests that have begun still finish")
    unload.add_argument("name", metavar="NAME", help="the adapter to remove")


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    result: object
    match args.action:
        case "load":
            result = adapter = client.load_adapter(args.name, args.source)
            text = _table([adapter])
        case "unload":
            client.unload_adapter(args.name)
            result, text = {"unloaded": args.name}, f"unloaded {args.name}\n"
        case _:
            result = listing = client.list_adapters()
            text = (
                f"{_table(listing.adapters)}{len(listing.adapters)} of {listing.max_adapters} adapters, "
                f"each at most {_size(listing.max_adapter_bytes)}\n"
            )
    if args.json:
        write_json(result)
    else:
        terminal.write(text)
    return 0


def _table(adapters: Iterable[Adapter]) -> str:
    rows = [("NAME", "VERSION", "RANK", "SIZE", "SOURCE")]
    rows += [
        (one.name, str(one.version), str(one.rank), _size(one.size_bytes), one.source) for one in adapters
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:.1f} MiB"
