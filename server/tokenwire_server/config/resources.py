"""How much CPU and memory this process may use, which in a container is less than the host has."""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# Above memory.high nothing is killed, but the process is throttled almost to a halt.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# The kernel lists shared memory and tmpfs files with the file cache, but cannot drop them.
_HELD_V2, _HELD_V1 = ("anon", "shmem"), ("total_rss", "total_shmem")
_OMP_PAUSE_SOFT = 1


def compute_threads(root: Path = Path("/")) -> int:
    """The number of compute threads: one for each physical core that the affinity and CPU quota allow."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len({_core_of(cpu, root) for cpu in os.sched_getaffinity(0)}))
    for group in _control_groups(root, "cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdecimal():
            # Round down: one thread beyond the CPU quota gets the whole cgroup throttled.
            counts.append(max(1, int(words[0]) // int(words[1])))
    return min(counts)


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be allocated. File cache counts as free, because the kernel drops it."""
    amounts = [psutil.virtual_memory().available]
    for group in _control_groups(root, "memory"):
        limits = [int(word) for name in _MEMORY_LIMITS for word in _words(group / name) if word.isdecimal()]
        if limits:
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            names = _HELD_V2 if "anon" in stat else _HELD_V1
            amounts.append(max(0, min(limits) - sum(int(stat.get(name, 0)) for name in names)))
    return min(amounts)


def return_freed_memory() -> None:
    """Return freed heap memory to the OS. After loading, glibc can hold more than the model's size."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def end_compute_threads() -> None:
    """End the OpenMP threads that torch has started for the calling thread, which has done its computing.

    While more of them exist than there are CPUs, GNU OpenMP sleeps between operations and does not spin.
    That doubles the time of a small model's step on another thread.
    """
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def _core_of(cpu: int, root: Path) -> str:
    """A name that the hyperthreads of one core share."""
    siblings = _words(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings[0] if siblings else str(cpu)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroups (v2 and v1) and their ancestors, since a limit may sit on any of them."""
    for line in _words(root / "proc/self/cgroup"):
        if line.count(":") < 2:
            continue
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
