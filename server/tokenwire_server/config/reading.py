"""Builds the Config. A flag beats a variable, and a variable beats the file."""

import argparse
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from tokenwire_server.config import values
from tokenwire_server.config.settings import SETTINGS, Config
from tokenwire_server.config.toml_file import read_file
from tokenwire_server.errors import StartupError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message} (see --help)")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tokenwire-server",
        description="Serve a language model over gRPC.",
        epilog="Each flag is also a variable and a key of the --config file: --max-running is "
        "TOKENWIRE_MAX_RUNNING and max_running. A flag beats a variable, and a variable beats the file.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("tokenwire"))
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings, defaults and fixed values")
    for name, setting in SETTINGS.items():
        if setting.parse is values.switch:
            parser.add_argument(_flag(name), action=argparse.BooleanOptionalAction, help=setting.about)
            continue
        default = getattr(Config, name)
        parser.add_argument(
            _flag(name),
            action="append" if setting.repeats else "store",
            metavar=setting.metavar,
            help=setting.about + (f" (default: {default})" if default else ""),
        )
    return parser


def read_config(arguments: Sequence[str], environment: Mapping[str, str]) -> Config:
    flags = vars(_parser().parse_args(arguments))
    file_name = flags.get("config") or environment.get("TOKENWIRE_CONFIG")
    in_file, tables = read_file(file_name) if file_name else ({}, {})
    chosen: dict[str, Any] = dict(tables)
    for name, setting in SETTINGS.items():
        variable = f"TOKENWIRE_{name.upper()}"
        if name in flags:
            source, texts = _flag(name), flags[name] if setting.repeats else [str(flags[name])]
        elif text := environment.get(variable):
            source, texts = variable, text.split(",") if setting.repeats else [text]
        elif name in in_file:
            source, texts = f"{file_name}: {name}", in_file[name]
        else:
            continue
        parsed = []
        for text in texts:
            try:
                parsed.append(setting.parse(text))
            except ValueError as error:
                raise StartupError(f"{source} {error}, got {text!r}") from None
        chosen[name] = tuple(parsed) if setting.repeats else parsed[0]
    return Config(**chosen)
