"""The command line that runs a program in a root folder, as a container would.

Its mounts and processes are in namespaces of its own, so none outlives it.
"""

import shlex
from collections.abc import Sequence
from pathlib import Path

from scripts.image.dockerfile import Settings

_UNSHARE = ("unshare", "--mount", "--pid", "--fork", "--kill-child")
_WRITABLE = ("cache", "tmp")  # the volumes of deploy/base/deployment.yaml


def building(root: Path, settings: Settings, command: str, shared: Sequence[Path]) -> list[str]:
    """A RUN step. It has the host's network, and reads the `shared` paths of the host."""
    mounts = []
    for path in shared:
        place = root / path.relative_to("/")
        place.parent.mkdir(parents=True, exist_ok=True)
        place.mkdir(exist_ok=True) if path.is_dir() else place.touch()
        mounts.append(["mount", "--bind", "--read-only", str(path), str(place)])
    return [*_UNSHARE, *_after(mounts, root, as_user(root, settings, ["/bin/sh", "-c", command]))]


def serving(root: Path, settings: Settings, command: Sequence[str]) -> list[str]:
    """The entry point, as process 1 in a read-only root. Its only network is its own loopback."""
    setup = [["mount", "--bind", str(root / name), str(root / name)] for name in ("", *_WRITABLE)]
    setup += [["mount", "-o", "remount,bind,ro", str(root)], ["ip", "link", "set", "lo", "up"]]
    return [*_UNSHARE, "--net", *_after(setup, root, as_user(root, settings, command))]


def beside(process_id: int, root: Path, settings: Settings, command: Sequence[str]) -> list[str]:
    """A program in the namespaces of a running one, like `docker exec`."""
    return [
        "nsenter",
        f"--target={process_id}",
        "--mount",
        "--net",
        "--pid",
        *as_user(root, settings, command),
    ]


def as_user(root: Path, settings: Settings, command: Sequence[str]) -> list[str]:
    """A program with the image's user, folder and variables, and with none of the host's."""
    accounts = (line.split(":") for line in (root / "etc/passwd").read_text().splitlines())
    group, home = next((entry[3], entry[5]) for entry in accounts if entry[2] == str(settings.user))
    variables = [f"{name}={value}" for name, value in ({"HOME": home} | settings.variables).items()]
    environment = ["/usr/bin/env", "--ignore-environment", f"--chdir={settings.folder}", *variables]
    return ["chroot", f"--userspec={settings.user}:{group}", "--groups=", str(root), *environment, *command]


def _after(setup: list[list[str]], root: Path, command: list[str]) -> list[str]:
    kernel = [
        ["mount", "-t", "proc", "proc", str(root / "proc")],
        ["mount", "-t", "sysfs", "--read-only", "sysfs", str(root / "sys")],
        ["mount", "-t", "tmpfs", "-o", "size=64m", "shm", str(root / "dev/shm")],
    ]
    return ["sh", "-c", " && ".join(map(shlex.join, [*setup, *kernel, ["exec", *command]]))]
