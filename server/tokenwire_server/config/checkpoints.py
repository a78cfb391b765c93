"""Expands an --adapter that is a Trainer's output folder into an adapter for each of its checkpoints."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.values import ADAPTER_NAME, ADAPTER_NAME_RULE

_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")


def with_checkpoints(adapters: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    try:
        return tuple(each for name, source in adapters for each in _expanded(name, source))
    except OSError as error:
        raise StartupError(f"--adapter: cannot read {error.filename}: {error.strerror}") from None


def _expanded(name: str, source: str) -> Iterator[tuple[str, str]]:
    folder = Path(source).expanduser()
    found = (
        path for path in folder.glob("checkpoint-*") if _CHECKPOINT.fullmatch(path.name) and path.is_dir()
    )
    checkpoints = sorted(found, key=lambda path: int(path.name.rpartition("-")[2]))
    has_own = (folder / "adapter_config.json").is_file()
    # A run's folder often has a name such as "lr=1e-4", which a request could not use.
    name = name or re.sub(r"[^A-Za-z0-9._-]", "_", folder.resolve().name)
    named = [(f"{name}/{path.name}", str(path)) for path in checkpoints]
    for each, location in [*named, (name, source)] if has_own or not named else named:
        if not ADAPTER_NAME.fullmatch(each):
            raise StartupError(
                f"--adapter {source} gives the name {each!r}, which must be {ADAPTER_NAME_RULE}"
            )
        yield each, location
