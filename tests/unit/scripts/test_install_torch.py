"""scripts/install_torch, with stand-ins for Python and for the commands that describe the machine."""

import os
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
SERVER = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["server"]
(DECLARED,) = (requirement for requirement in SERVER if requirement.startswith("torch"))


def install(folder, system, has_gpu, no_wheel):
    """The exit status, and the arguments that installed a torch. Those that match `no_wheel` fail."""
    (folder / "bin").mkdir()
    for name, body in {
        "python": f'case "$*" in {no_wheel}) exit 1;; *torch[=\\>]*) echo "$*";; esac',
        "uname": f"echo {system}",
        "nvidia-smi": f"exit {int(not has_gpu)}",
    }.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / "bin" / name).chmod(0o755)
    environment = {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
    command = [ROOT / "scripts/install_torch", folder]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout.splitlines()


@pytest.mark.parametrize(
    ("system", "has_gpu", "ending"),
    [
        ("Darwin", False, f"install -q {DECLARED}"),
        ("Linux", False, f"--torch-backend cpu {DECLARED}"),
        ("Linux", True, f"--torch-backend auto {DECLARED}"),
    ],
)
def test_without_a_wheel_for_the_pin_it_takes_the_declared_range(tmp_path, system, has_gpu, ending):
    status, (line,) = install(tmp_path, system, has_gpu, "*torch==*")
    assert (status, line.endswith(ending)) == (0, True)


def test_the_pin_comes_first(tmp_path):
    status, (line,) = install(tmp_path, "Linux", False, "never")
    assert (status, "torch==" in line, line.endswith("+cpu")) == (0, True, True)


def test_it_fails_if_no_version_has_a_wheel(tmp_path):
    assert install(tmp_path, "Linux", False, "*torch*") == (1, [])
