"""Reads as much of the Dockerfile and .dockerignore languages as this project uses, and refuses the rest."""

import json
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from string import Template

_BASE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Settings:
    """What a command runs with."""

    variables: dict[str, str] = field(default_factory=lambda: {"PATH": _BASE_PATH})
    user: int = 0
    folder: str = "/"


@dataclass(frozen=True)
class Run:
    command: str
    settings: Settings


@dataclass(frozen=True)
class Copy:
    source: str
    target: PurePosixPath
    stage: str  # empty for the build context


@dataclass
class Stage:
    base: str  # an earlier stage, or an image
    settings: Settings = field(default_factory=Settings)  # as they are at the stage's end
    steps: list[Run | Copy] = field(default_factory=list)
    entrypoint: list[str] = field(default_factory=list)
    health_check: list[str] = field(default_factory=list)


def read_stages(text: str) -> dict[str, Stage]:
    """A Dockerfile's stages by name."""
    stages: dict[str, Stage] = {}
    for line in re.sub(r"(?m)^\s*#.*\n", "", text).replace("\\\n", "").splitlines():
        if match := re.fullmatch(r"FROM (\S+) AS (\S+)", line):
            base, name = match.groups()
            stage = stages[name] = replace(stages.get(base, Stage(base)), base=base, steps=[])
        elif line:
            _apply(line, stage)
    return stages


def _apply(line: str, stage: Stage) -> None:
    settings = stage.settings
    match line.split(maxsplit=1):
        case ["RUN", command] if not command.startswith(("-", "[")):
            stage.steps.append(Run(command, settings))
        case ["COPY", paths] if match := re.fullmatch(r"(?:--from=(\S+) )?([\w./]\S*) (\S+)", paths):
            stage.steps.append(Copy(match[2], PurePosixPath(settings.folder, match[3]), match[1] or ""))
        case ["ENV", pairs]:
            values = dict(pair.split("=", 1) for pair in shlex.split(pairs))
            values = {name: Template(value).substitute(settings.variables) for name, value in values.items()}
            stage.settings = replace(settings, variables=settings.variables | values)
        case ["USER", user]:
            stage.settings = replace(settings, user=int(user))
        case ["WORKDIR", folder]:
            stage.settings = replace(settings, folder=str(PurePosixPath(settings.folder, folder)))
        case ["ENTRYPOINT", words]:
            stage.entrypoint = json.loads(words)
        case ["HEALTHCHECK", options]:
            stage.health_check = json.loads(options.partition("CMD ")[2])
        case ["EXPOSE", _]:  # it only documents
            pass
        case _:
            raise ValueError(f"cannot follow the Dockerfile's line {line!r}")


def is_ignored(path: str, dockerignore: str) -> bool:
    """Whether a path is left out of the build context. The last rule that covers it or a parent decides."""
    ignored = False
    for rule in dockerignore.split():
        pattern = re.escape(rule.removeprefix("!")).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
        if re.fullmatch(f"{pattern}(/.*)?", path):
            ignored = not rule.startswith("!")
    return ignored
