import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.support.server import at_once, wait_until
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.resources import available_memory, compute_threads, end_compute_threads
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import KVCacheSpec
from tokenwire_server.startup import capacity

GIB = 2**30


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)


def container(root, membership, files):
    for name, text in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        (
            "4:cpu,cpuacct:/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_follow_the_cpu_quota(tmp_path, membership, files, threads):
    assert compute_threads(container(tmp_path, membership, files)) == threads


@pytest.mark.parametrize(("mask", "threads"), [({0, 1, 32, 33}, 2), ({0, 1, 2, 35}, 4), ({32}, 1)])
def test_hyperthreads_of_one_core_get_one_thread(tmp_path, monkeypatch, mask, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: mask)
    for cpu in mask:
        (topology := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 32},{cpu % 32 + 32}\n")
    assert compute_threads(tmp_path) == threads


@pytest.mark.parametrize(
    ("membership", "files", "gibibytes"),
    [
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/", {"memory.max": str(4 * GIB), "memory.stat": f"anon {GIB}\nfile {2 * GIB}"}, 3),
        (
            "5:memory:/",
            {"memory/memory.limit_in_bytes": str(8 * GIB), "memory/memory.stat": f"total_rss {GIB}"},
            7,
        ),
        ("0::/", {"memory.max": str(8 * GIB), "memory.stat": f"anon {GIB}\nshmem {5 * GIB}"}, 2),
        (
            "5:memory:/",
            {
                "memory/memory.limit_in_bytes": str(8 * GIB),
                "memory/memory.stat": f"shmem {GIB}\ntotal_rss {GIB}\ntotal_shmem {5 * GIB}",
            },
            2,
        ),
        ("0::/", {"memory.max": "max", "memory.high": str(4 * GIB), "memory.stat": f"anon {GIB}"}, 3),
        ("0::/", {"memory.max": str(8 * GIB), "memory.high": str(4 * GIB)}, 4),
        ("0::/pod/box", {"pod/memory.high": str(6 * GIB), "pod/box/memory.high": "max"}, 6),
    ],
)
def test_memory_follows_the_limit(tmp_path, membership, files, gibibytes):
    assert available_memory(container(tmp_path, membership, files)) == gibibytes * GIB


def plan(monkeypatch, free, context, cores=2, **settings):
    monkeypatch.setattr(capacity.torch, "get_num_threads", lambda: cores)
    monkeypatch.setattr(capacity, "available_memory", lambda: free * GIB)
    return capacity.plan_capacity(Config("m", **settings), KVCacheSpec(2**20), context)


@pytest.mark.parametrize(
    ("free", "context", "blocks", "served"),
    [(64, 160, 640, 160), (64, 8192, 4096, 8192), (64, 2**17, 8192, 2**17), (2, 2**17, 1024, 2**14)],
)
def test_the_default_cache_follows_the_model_and_the_memory(monkeypatch, free, context, blocks, served):
    planned = plan(monkeypatch, free, context)
    assert (planned.block_count, planned.context_tokens) == (blocks, served)


def test_the_running_requests_follow_the_threads(monkeypatch):
    assert [plan(monkeypatch, 64, 160, cores).max_running for cores in (1, 2, 48)] == [32, 64, 128]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_cache_bytes": 3 * GIB}, "only 2147483648 bytes of memory are free"),
        ({"kv_cache_bytes": 10}, "holds 0 tokens"),
        ({"kv_cache_bytes": 2**20, "max_context": 32}, "holds 16 tokens, and a context of 32 needs 2097152"),
    ],
)
def test_a_cache_that_cannot_work_is_refused(monkeypatch, settings, cause):
    with pytest.raises(StartupError, match=cause):
        plan(monkeypatch, 2, 32, **settings)


def test_a_thread_can_end_its_compute_threads_and_compute_again():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def compute_twice():
        torch.set_num_threads(2)
        before = threads()
        torch.ones(2**20).sum()
        started = threads() - before
        assert started
        end_compute_threads()
        wait_until(lambda: not started & threads())
        assert torch.ones(2**20).sum() == 2**20

    usual = torch.get_num_threads()
    try:
        at_once(compute_twice)
    finally:
        torch.set_num_threads(usual)
