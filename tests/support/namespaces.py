"""Network namespaces with no route out, for programs whose telemetry no hook of ours can watch."""

import os
import subprocess

import pytest

# A user namespace gives the right to make the others, so no test needs root.
_UNSHARE = ["unshare", "--map-root-user", "--net"]


def _can_unshare():
    try:
        return subprocess.run([*_UNSHARE, "ip", "link"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


needs_namespaces = pytest.mark.skipif(
    not (os.environ.get("CI") or _can_unshare()), reason="needs `unshare`, `ip` and user namespaces"
)


def isolated(*command):
    """The command, in a namespace that has only loopback."""
    return [*_UNSHARE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *map(str, command)]
