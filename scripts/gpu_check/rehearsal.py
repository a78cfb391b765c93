"""Runs the GPU check on a CPU, in an environment that has only a GPU host's packages and the kit.

The host's packages are links into the environment that runs this, so their versions are not the host's.
"""

import os
import platform
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts.gpu_check.kit import HOST_LIST, KIT_LIST, ROOT, download

_VERSION = "{}.{}".format(*sys.version_info)


def _listed(path: Path) -> set[str]:
    lines = (line for line in path.read_text().splitlines() if line and not line.startswith("#"))
    return {canonicalize_name(Requirement(line).name) for line in lines}


def _host_packages() -> Iterator[metadata.Distribution]:
    """The listed packages and all that they need. One that the kit brings must come from there."""
    wanted = _listed(HOST_LIST)
    seen = wanted | _listed(KIT_LIST)
    while wanted:
        yield (package := metadata.distribution(wanted.pop()))
        needs = map(Requirement, package.requires or ())
        names = {canonicalize_name(n.name) for n in needs if not n.marker or n.marker.evaluate({"extra": ""})}
        wanted |= names - seen
        seen |= names


def _link(package: metadata.Distribution, site: Path) -> None:
    # Packages share these folders, and each brings only its own part.
    shared = {"google", "nvidia", "__pycache__"}
    for parts in {file.parts[: 1 + (file.parts[0] in shared)] for file in package.files or ()}:
        link = site.joinpath(*parts)
        if parts[0] != ".." and not link.is_symlink():
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(str(package.locate_file(Path(*parts))))


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        venv.create(folder / "host", symlinks=True)
        for package in _host_packages():
            _link(package, folder / "host" / "lib" / f"python{_VERSION}" / "site-packages")
        download(folder / "kit", _VERSION, platform.machine())
        variables = {"PYTHON": str(folder / "host/bin/python"), "GPU_KIT": str(folder / "kit")}
        variables |= {"PYTHONPATH": "", "HF_HOME": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
        variables |= {"TOKENWIRE_THREADS": "1", "OMP_NUM_THREADS": "1"}  # tiny models gain nothing from more
        command = [str(ROOT / "scripts/gpu_python"), "-m", "scripts.gpu_check", "--rehearse"]
        command += ["--out", str(folder / "results"), "--models", str(folder / "models"), *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | variables, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
