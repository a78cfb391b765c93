"""Network namespaces with no route out, for programs whose telemetry no hook of ours can watch."""

import os
import subprocess
from pathlib import Path

import pytest

_ISOLATE = Path(__file__).parents[2] / "scripts" / "isolate"


def isolated(*command):
    return [_ISOLATE, *map(str, command)]


def _can_unshare():
    return subprocess.run(isolated("true"), capture_output=True).returncode == 0


needs_namespaces = pytest.mark.skipif(
    not (os.environ.get("CI") or _can_unshare()), reason="needs `unshare`, `ip` and user namespaces"
)
