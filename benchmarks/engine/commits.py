"""Runs the server of another commit, on this environment's packages."""

import subprocess
from pathlib import Path

from benchmarks.harness.systems import SERVER

OURS = "this checkout"
ROOT = Path(__file__).parents[2]


def unpack(commit: str, folder: Path) -> list[str]:
    """The command that starts that commit's server."""
    folder.mkdir()
    archive = subprocess.run(
        ["git", "archive", commit, "client", "server"], cwd=ROOT, stdout=subprocess.PIPE, check=True
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return ["env", f"PYTHONPATH={folder / 'server'}:{folder / 'client'}", *SERVER]
