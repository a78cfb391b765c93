"""Runs the GPU's benchmark and tests on a CPU, with only a GPU host's packages and the kit, less vLLM.

The host's packages are links into the environment that runs this, so their versions are not the host's.
"""

import os
import platform
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu.options import OURS_BFLOAT16, OURS_DRAFTING, OURS_NF4
from scripts.gpu_check.kit import HOST_LIST, ROOT, SITE_LIST, listed, pack

_VERSION = "{}.{}".format(*sys.version_info)
# Its limit is high, so that a busy machine does not fail the rehearsal.
_TINY_BENCHMARK = ("-m", "benchmarks.gpu", "--tiny", "--streams=4", "--seconds=0.1", "--limit=1800")
# All tests are imported, and one runs for each package of the kit that is imported late.
_PYTEST = ("-m", "pytest", "-p", "tests.strict", "-p", "no:cacheprovider")
_CONTRACT_TESTS = "torch and (quantizing_on_loading or pydantic_model) or hold_up_no_other_key"
_GPU_TESTS = "test_a_served_qlora_runs_in_the_graphs"


def _names(path: Path) -> set[str]:
    return {canonicalize_name(Requirement(line).name) for line in listed(path)}


def _host_packages() -> Iterator[metadata.Distribution]:
    """The listed packages and all that they need. One that the kit brings must come from there."""
    wanted = _names(HOST_LIST)
    seen = wanted | _names(SITE_LIST)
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


class Host:
    """Runs commands as on a GPU host: through scripts/gpu_python, with `python` and the kit alone."""

    def __init__(self, python: Path, kit: Path, scratch: Path) -> None:
        self._scratch = scratch
        self._variables = {"PYTHON": str(python), "GPU_KIT": str(kit), "PYTHONPATH": ""}
        self._variables |= {"HF_HOME": str(scratch / "hub"), "HF_HUB_OFFLINE": "1"}
        self._variables |= {"TOKENWIRE_THREADS": "1", "OMP_NUM_THREADS": "1"}  # enough for tiny models

    def run(self, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        environment = os.environ | self._variables | dict(variables)
        if status := subprocess.call([ROOT / "scripts/gpu_python", *arguments], env=environment):
            sys.exit(f"{' '.join(arguments)} ended with status {status}")

    def benchmark(self, *flags: str, **variables: str) -> None:
        folders = (f"--out={self._scratch / 'results'}", f"--models={self._scratch / 'models'}")
        self.run([*_TINY_BENCHMARK, *folders, *flags], variables)

    def rehearse_on_the_cpu(self, *gpu_test_flags: str) -> None:
        servers = OURS_NF4, OURS_BFLOAT16, OURS_DRAFTING
        self.benchmark("--device=cpu", "--servers", *servers, "--parts", "serving", "profile")
        self.run([*_PYTEST, "tests/contract", "-k", _CONTRACT_TESTS], {"TEST_GPU": ""})
        self.run([*_PYTEST, "tests/gpu", "-k", _GPU_TESTS, *gpu_test_flags], {"TEST_GPU": "simulated"})


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        venv.create(folder / "host", symlinks=True)
        for package in _host_packages():
            _link(package, folder / "host" / "lib" / f"python{_VERSION}" / "site-packages")
        pack(SITE_LIST, folder / "kit", _VERSION, platform.machine(), preset=0)
        Host(folder / "host/bin/python", folder / "kit", folder).rehearse_on_the_cpu()


if __name__ == "__main__":
    main()
