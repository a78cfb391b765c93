"""Builds a Dockerfile's stages, each in a root folder of its own."""

import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from scripts.image import sandbox
from scripts.image.dockerfile import Copy, Run, Stage, is_ignored

_PYTHON_PACKAGES = "python3,python3-venv,python-is-python3,ca-certificates,netbase"


@dataclass(frozen=True)
class Builder:
    stages: Mapping[str, Stage]
    context: Path
    folder: Path
    # For RUN steps alone: what a package mirror needs, such as its certificate.
    shared: Sequence[Path]
    variables: Mapping[str, str]

    def root(self, name: str) -> Path:
        """The root of a stage or of a base image, built on first use."""
        root = self.folder / name.replace(":", "-")
        if root.exists():
            return root
        if name not in self.stages:
            _bootstrap(name, root)
            return root
        stage = self.stages[name]
        _copy_with_owners(self.root(stage.base), root)
        for step in stage.steps:
            self._run(step, root) if isinstance(step, Run) else self._copy(step, root)
        return root

    def _run(self, step: Run, root: Path) -> None:
        print(f"[{root.name}] RUN {step.command}", flush=True)
        settings = replace(step.settings, variables={**self.variables, **step.settings.variables})
        (root / settings.folder.lstrip("/")).mkdir(parents=True, exist_ok=True)
        subprocess.run(sandbox.building(root, settings, step.command, self.shared), check=True)

    def _copy(self, step: Copy, root: Path) -> None:
        target = root / step.target.relative_to("/")
        if step.stage:
            _copy_with_owners(self.root(step.stage) / step.source.lstrip("/"), target)
        elif (source := self.context / step.source).is_dir():
            shutil.copytree(source, target, symlinks=True, ignore=self._ignored, dirs_exist_ok=True)
        elif self._ignored(str(source.parent), [source.name]):
            raise ValueError(f".dockerignore leaves out {step.source}")
        else:
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)

    def _ignored(self, folder: str, names: list[str]) -> list[str]:
        rules = (self.context / ".dockerignore").read_text()
        return [
            name for name in names if is_ignored(str(Path(folder, name).relative_to(self.context)), rules)
        ]


def _bootstrap(image: str, root: Path) -> None:
    """Stand in for a python:slim image with the same Debian release and Debian's own Python."""
    match = re.fullmatch(r"python:([\d.]+)-slim-(\w+)", image)
    if not match:
        raise ValueError(f"nothing stands in for the image {image}")
    version, release = match.groups()
    print(f"[{image}] debootstrap {release}", flush=True)
    command = ["debootstrap", "--variant=minbase", f"--include={_PYTHON_PACKAGES}", release, str(root)]
    # It mounts /proc in the root, and would leave that behind if it were interrupted.
    subprocess.run(["unshare", "--mount", *command], check=True)
    if not (root / f"usr/bin/python{version}").exists():
        raise ValueError(f"Debian {release} does not have Python {version}")


def _copy_with_owners(source: Path, target: Path) -> None:
    subprocess.run(["cp", "--archive", "--no-target-directory", source, target], check=True)
