"""Builds the Dockerfile's CPU target in a Debian root, and serves a model from there. It must run as root."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.image import sandbox
from scripts.image.builder import Builder
from scripts.image.dockerfile import Stage, read_stages

_CONTEXT = Path(__file__).parents[2]
_TARGET = "cpu"
_PATIENCE_SECONDS = 300
_FIND_COMPILERS = "for name in cc c++ gcc g++ clang clang++; do command -v $name; done; true"
_POST = """
import sys, urllib.request
body = b'{"inputs": "The capital of France is", "parameters": {"max_new_tokens": 8, "do_sample": false}}'
request = urllib.request.Request(sys.argv[1], body, {"Content-Type": "application/json"})
print(urllib.request.urlopen(request).read().decode())
"""


def _require(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def _serve(root: Path, stage: Stage) -> None:
    """Start the entry point without keys, call it on every port, and stop it."""
    server = subprocess.Popen(sandbox.serving(root, stage.settings, [*stage.entrypoint, "--allow-anonymous"]))
    try:
        process_id = _first_process(server, stage.settings.user)

        def inside(*command: str, check: bool = True) -> subprocess.CompletedProcess[str]:
            line = sandbox.beside(process_id, root, stage.settings, command)
            errors = None if check else subprocess.DEVNULL
            return subprocess.run(line, stdout=subprocess.PIPE, stderr=errors, text=True, check=check)

        deadline = time.monotonic() + _PATIENCE_SECONDS
        while inside(*stage.health_check, check=False).returncode:
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit("FAILED: the health check never passed")
            time.sleep(2)
        _require(not inside("sh", "-c", _FIND_COMPILERS).stdout, "it is healthy, and has no compiler")
        info = json.loads(inside("tokenwire", "info", "--json").stdout)
        _require(info["runner"] == "native", "it serves on the native runner")
        for host in ("127.0.0.1", "[::1]"):
            flags = ("--address", f"{host}:50051", "--temperature", "0", "--max-new-tokens", "8")
            text = inside("tokenwire", "generate", *flags, "What is the capital of France?").stdout.strip()
            _require(text, f"gRPC on {host} answers {text!r}")
            text = json.loads(inside("python", "-c", _POST, f"http://{host}:8000/").stdout)
            _require(text, f"HTTP on {host} answers {text!r}")
        os.kill(process_id, signal.SIGTERM)
        _require(server.wait(_PATIENCE_SECONDS) == 0, "SIGTERM ends it with status 0")
    finally:
        server.kill()
        server.wait()


def _first_process(sandboxed: subprocess.Popen[bytes], user: int) -> int:
    """The host's id for the sandbox's process 1, once that runs as the user."""
    while sandboxed.poll() is None:
        command = ["pgrep", f"--parent={sandboxed.pid}", f"--uid={user}"]
        if found := subprocess.run(command, stdout=subprocess.PIPE).stdout:
            return int(found)
        time.sleep(0.1)
    sys.exit("FAILED: the entry point did not start")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.image", description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a model that the native runner serves")
    parser.add_argument(
        "--share", type=Path, action="append", default=[], metavar="PATH", help="a path for RUN steps to read"
    )
    parser.add_argument(
        "--env", action="append", default=[], metavar="NAME", help="a variable to pass on to RUN steps"
    )
    arguments = parser.parse_args()
    if os.geteuid():
        parser.error("chroot and mount need root")
    tools = ("debootstrap", "unshare", "nsenter", "ip", "pgrep")
    missing = [tool for tool in tools if not shutil.which(tool)]
    missing += [str(path) for path in (arguments.model, *arguments.share) if not path.exists()]
    missing += [f"${name}" for name in arguments.env if name not in os.environ]
    if missing:
        parser.error(f"not found: {', '.join(missing)}")

    stages = read_stages((_CONTEXT / "Dockerfile").read_text())
    shared = [Path(os.path.normpath(path.absolute())) for path in arguments.share]
    variables = {name: os.environ[name] for name in arguments.env}
    with tempfile.TemporaryDirectory(prefix="tokenwire-image-") as folder:
        root = Builder(stages, _CONTEXT, Path(folder), shared, variables).root(_TARGET)
        repository = stages[_TARGET].settings.variables["TOKENWIRE_REPOSITORY"]
        shutil.copytree(arguments.model, root / repository.lstrip("/"), copy_function=shutil.copyfile)
        _serve(root, stages[_TARGET])


if __name__ == "__main__":
    main()
