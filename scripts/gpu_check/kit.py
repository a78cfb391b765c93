"""Downloads the wheels that a GPU host lacks, so that they can be copied there with the checkout."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KIT_LIST, HOST_LIST = (Path(__file__).with_name(name) for name in ("kit.txt", "host.txt"))
_MOST_BYTES = 55 * 2**20
_GLIBC_MINORS = range(17, 32)  # pip matches a manylinux tag exactly


def download(folder: Path, python_version: str, machine: str) -> None:
    for old in folder.glob("*.whl"):  # two versions of a package would stop the install
        old.unlink()
    shutil.rmtree(folder / "site", ignore_errors=True)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    command = [sys.executable, "-m", "pip", "download", "-q", "--disable-pip-version-check", "--no-deps"]
    command += ["--only-binary=:all:", "--implementation=cp", f"--python-version={python_version}"]
    command += [f"--platform={tag}_{machine}" for tag in tags]
    subprocess.run([*command, "--dest", str(folder), "--requirement", str(KIT_LIST)], check=True)
    size = sum(wheel.stat().st_size for wheel in folder.glob("*.whl"))
    print(f"{folder} holds {size / 2**20:.1f} MiB of wheels for Python {python_version} on {machine}.")
    if size > _MOST_BYTES:
        sys.exit(f"the kit should stay under {_MOST_BYTES // 2**20} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="of the GPU host")
    parser.add_argument("--machine", default="x86_64", help="of the GPU host")
    options = parser.parse_args()
    download(ROOT / ".build" / "gpu-kit", options.python_version, options.machine)
