"""Builds the Config. A flag overrides an environment variable, which overrides the TOML file."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tokenwire_server.api.errors import StartupError
from tokenwire_server.api.reply import VERSION
from tokenwire_server.config import values
from tokenwire_server.config.checkpoints import with_checkpoints
from tokenwire_server.config.rollouts import with_rollout_defaults
from tokenwire_server.config.settings import SETTINGS, Config
from tokenwire_server.config.toml_file import read_document, read_file

# An empty variable counts as unset, except for these, where that would silently turn security off.
_SECURITY_SETTINGS = ("api_key_file", "tls_cert", "tls_key", "tls_client_ca")
_MOUNTED_CONFIG = "tokenwire.toml"
# A model's folder is untrusted, so the file in it cannot let code run, open a port or send data out.
_OPERATOR_ONLY_SETTINGS = {
    "trust_remote_code",
    "admin_key_file",
    "adapter_root",
    "rollouts",
    "allow_anonymous",
    "allow_origin",
    "listen",
    "http_listen",
    "health_listen",
    "otlp_endpoint",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message} (see --help)")


class _Once(argparse.Action):
    """Stores a flag's value. By default argparse would let a second one win in silence."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        if getattr(namespace, self.dest, value) != value:
            parser.error(f"{option_string} is given twice, with different values")
        setattr(namespace, self.dest, value)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _refuse_key(_: str) -> NoReturn:
    raise argparse.ArgumentTypeError("other users can see a command line, so put the key in a file")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tokenwire-server",
        description="Serve a language model over gRPC and HTTP.",
        epilog="Each flag is also a variable and a key of the --config file: --max-running is "
        "TOKENWIRE_MAX_RUNNING and max_running. A flag beats a variable, and a variable beats the file.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=VERSION)
    parser.add_argument(
        "--config", action=_Once, metavar="FILE", help="a TOML file of settings, defaults and fixed values"
    )
    # Users will try these flags. If they were undefined, argparse would print the key in its error.
    parser.add_argument("--api-key", "--admin-key", type=_refuse_key, help=argparse.SUPPRESS)
    for name, setting in SETTINGS.items():
        if setting.parse is values.switch:
            parser.add_argument(_flag(name), action=argparse.BooleanOptionalAction, help=setting.about)
            continue
        default = getattr(Config, name)
        parser.add_argument(
            _flag(name),
            action="append" if setting.repeats else _Once,
            metavar=setting.metavar,
            help=setting.about + (f" (default: {default})" if default else ""),
        )
    return parser


def _mounted(folder: str | None) -> tuple[str | None, str | None]:
    """The folder where a platform mounts the model, and the config file in it; None for what is absent."""
    try:
        if not (folder and Path(folder).is_dir()):
            return None, None
        file = Path(folder) / _MOUNTED_CONFIG
        return folder, str(file) if file.is_file() else None
    except OSError as error:
        raise StartupError(
            f"cannot read {folder}, which TOKENWIRE_REPOSITORY names: {error.strerror}"
        ) from None


def read_config(
    arguments: Sequence[str], environment: Mapping[str, str], keywords: Mapping[str, Any] | None = None
) -> Config:
    """`keywords` are those of `tokenwire.serve`. They override the rest, and None restores the default."""
    keywords = keywords or {}
    set_keywords = {name: value for name, value in keywords.items() if value is not None}
    in_keywords, keyword_tables = read_document(set_keywords, "serve", Path())
    flags = vars(_parser().parse_args(arguments))
    names_model = "model" in flags or environment.get("TOKENWIRE_MODEL")
    folder, found_file = _mounted(None if names_model else environment.get("TOKENWIRE_REPOSITORY"))
    named_file = flags.get("config") or environment.get("TOKENWIRE_CONFIG")
    file_name = named_file or found_file
    in_file, tables = read_file(file_name) if file_name else ({}, {})
    if not named_file and (barred := in_file.keys() & _OPERATOR_ONLY_SETTINGS):
        raise StartupError(
            f"{file_name} came with the model, and so may not set {min(barred)}; "
            "if you trust the file, name it in --config or TOKENWIRE_CONFIG"
        )
    # A file's `model` overrides the folder.
    chosen: dict[str, Any] = {"model": folder or "", **tables, **keyword_tables}
    for name, setting in SETTINGS.items():
        variable = f"TOKENWIRE_{name.upper()}"
        if name in in_keywords:
            source, texts = name, in_keywords[name]
        elif name in keywords:
            continue
        elif name in flags:
            source, texts = _flag(name), flags[name] if setting.repeats else [str(flags[name])]
        elif text := environment.get(variable):
            source, texts = variable, text.split(",") if setting.repeats else [text]
        elif text is not None and name in _SECURITY_SETTINGS:
            raise StartupError(f"{variable} is empty; name a file, or unset it")
        elif name in in_file:
            source, texts = f"{file_name}: {name}", in_file[name]
        else:
            continue
        parsed = []
        for text in texts:
            try:
                parsed.append(setting.parse(text))
            except ValueError as error:
                # A key file's value is not echoed, in case it is the key itself.
                got = "" if setting.parse is values.key_file else f", got {text!r}"
                raise StartupError(f"{source} {error}{got}") from None
        chosen[name] = tuple(parsed) if setting.repeats else parsed[0]
    chosen["adapter"] = with_checkpoints(chosen.get("adapter", ()))
    return Config(**(with_rollout_defaults(chosen) if chosen.get("rollouts") else chosen))
