"""Flags and environment variables, read into one frozen Config. A flag beats a variable."""

import argparse
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from importlib.metadata import version
from typing import Any, NoReturn

from tokenwire_server.errors import StartupError

_BYTE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return text

    return parse


def _count(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise ValueError(f"must be a whole number from {low} to {high}")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    if not (re.fullmatch(r"\d+(\.\d+)?", text) and math.isfinite(float(text))):
        raise ValueError("must be a number of seconds, 0 or more")
    return float(text)


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]i?|)b?", text.lower())
    if not match:
        raise ValueError("must be a size such as 1000000, 512MiB or 2GB")
    return int(float(match[1]) * _BYTE_UNITS[match[2]])


def _switch(text: str) -> bool:
    return _one_of("true", "false", "1", "0")(text.lower()) in ("true", "1")


def _address(text: str) -> str:
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", text)
    if not match or int(match[2]) > 65535:
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:50051 or [::]:50051")
    return text


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", text):
        raise ValueError("must be auto, cpu, cuda, cuda:N or mps")
    return text


def _option(default: Any, parse: Callable[[str], Any], metavar: str, about: str) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "about": about})


def _choice(choices: Sequence[str], about: str) -> Any:
    return _option(choices[0], _one_of(*choices), "|".join(choices), about)


@dataclass(frozen=True)
class Config:
    """Every setting of the server. None means that it follows the model or the machine."""

    model: str = _option("", str, "MODEL", "a hub id or a folder (required)")
    revision: str | None = _option(None, str, "REV", "a branch, tag or commit of a hub model")
    trust_remote_code: bool = _option(False, _switch, "", "run Python code that comes with the model")
    backend: str = _choice(("auto", "batching", "generate"), "auto takes the fastest that fits the model")
    runner: str = _choice(("auto", "native", "torch"), "what computes the batching backend's steps")
    device: str = _option("auto", _device, "DEVICE", "auto, cpu, cuda, cuda:N or mps; auto uses every GPU")
    dtype: str = _choice(("auto", "float32", "bfloat16", "float16"), "auto keeps the weights as saved")
    listen: str = _option("127.0.0.1:50051", _address, "HOST:PORT", "where to serve gRPC; port 0 picks one")
    max_running: int | None = _option(None, _count(1, 4096), "N", "requests computed at once")
    max_queued: int = _option(256, _count(0, 2**20), "N", "requests that may wait beyond those")
    max_context: int | None = _option(None, _count(2, 2**24), "N", "tokens in a prompt and its reply")
    kv_cache_bytes: int | None = _option(None, _byte_count, "SIZE", "the batching backend's KV cache")
    threads: int | None = _option(None, _count(1, 1024), "N", "compute threads; follows the CPU quota")
    drain_seconds: float = _option(25.0, _seconds, "S", "how long open calls may take after SIGTERM")

    def __post_init__(self) -> None:
        if not self.model:
            raise StartupError("--model is required: give a hub id or the folder of a saved model")
        if self.backend == "generate" and self.needs_batching:
            raise StartupError("--runner and --kv-cache-bytes do not apply to --backend generate")

    @property
    def needs_batching(self) -> bool:
        """Whether falling back to the generate backend would ignore a setting."""
        return self.backend == "batching" or self.runner != "auto" or self.kv_cache_bytes is not None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message} (see --help)")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tokenwire-server",
        description="Serve a language model over gRPC.",
        epilog="Each flag is also a variable: --max-running is TOKENWIRE_MAX_RUNNING. The flag wins.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("tokenwire"))
    for option in fields(Config):
        about = option.metadata["about"]
        if option.metadata["parse"] is _switch:
            parser.add_argument(_flag(option.name), action=argparse.BooleanOptionalAction, help=about)
        else:
            default = f" (default: {option.default})" if option.default else ""
            parser.add_argument(_flag(option.name), metavar=option.metadata["metavar"], help=about + default)
    return parser


def read_config(arguments: Sequence[str], environment: Mapping[str, str]) -> Config:
    flags = vars(_parser().parse_args(arguments))
    values = {}
    for option in fields(Config):
        variable = f"TOKENWIRE_{option.name.upper()}"
        if option.name in flags:
            source, text = _flag(option.name), str(flags[option.name])
        elif environment.get(variable):
            source, text = variable, environment[variable]
        else:
            continue
        try:
            values[option.name] = option.metadata["parse"](text)
        except ValueError as error:
            raise StartupError(f"{source} {error}, got {text!r}") from None
    return Config(**values)
