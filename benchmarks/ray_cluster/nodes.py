"""Two Ray nodes, each with its own network namespace, address and core. Run it under scripts/isolate."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import ray

HEAD = "10.213.0.1"
_RAY = str(Path(sys.executable).with_name("ray"))
_STORE_BYTES = 2**29
_PATIENCE_SECONDS = 180


def _run(command: str) -> str:
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the cluster never got there")
        time.sleep(0.2)


def _start(address: str, core: int) -> str:
    node = f"--node-ip-address {address} --num-cpus 1 --object-store-memory {_STORE_BYTES}"
    return f"taskset -c {core} {_RAY} start --block --disable-usage-stats {node}"


def living_nodes() -> set[str]:
    return {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}


class Cluster:
    """This process is on the head's node, and keeps to its core."""

    def __init__(self, spare_core: int) -> None:
        self.spare_core, self._numbers = spare_core, count(2)

    @contextmanager
    def second_node(self) -> Iterator["subprocess.Popen[bytes]"]:
        """Killing the process ends all that runs on the node at once, as a power cut would."""
        number = next(self._numbers)
        address, link = f"10.213.0.{number}", f"veth{number}"
        setup = f"read _; ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up"
        script = f"echo; {setup}; {_start(address, self.spare_core)} --address {HEAD}:6379 >/dev/null; exit"
        command = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child", "sh", "-c", script]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as node:
            try:
                assert node.stdin
                assert node.stdout
                node.stdout.readline()  # its namespace now exists
                _run(f"ip link add name {link} master nodes up type veth peer name eth0 netns {node.pid}")
                node.stdin.close()
                wait_for(lambda: address in living_nodes())
                yield node
            finally:
                node.kill()
        wait_for(lambda: address not in living_nodes())


@contextmanager
def cluster() -> Iterator[Cluster]:
    if _run("ip route") or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        raise SystemExit(
            "Ray listens on the network and reports its usage, so run this under scripts/isolate"
        )
    own, spare, *_ = cores = sorted(os.sched_getaffinity(0))
    _run("ip link add name nodes up type bridge")
    _run(f"ip address add {HEAD}/24 dev nodes")
    os.sched_setaffinity(0, [own])
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        command = f"{_start(HEAD, own)} --head --port 6379 --include-dashboard false --temp-dir {folder}"
        with subprocess.Popen(command.split(), stdout=subprocess.DEVNULL) as head:
            try:
                wait_for(lambda: head.poll() is not None or Path(folder, "ray_current_cluster").exists())
                assert head.poll() is None, "the head has ended"
                ray.init(f"{HEAD}:6379", _node_ip_address=HEAD, log_to_driver=False)
                yield Cluster(spare)
            finally:
                ray.shutdown()
                head.terminate()
                os.sched_setaffinity(0, cores)
