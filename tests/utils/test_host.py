import mmap
import os
from pathlib import Path

import pytest
import torch

from lamina import LaminaError
from lamina.utils import host, numa
from lamina.utils.memory import Prefaulter


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/outer/inner\n")
    (tmp_path / "outer/inner").mkdir(parents=True)
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(host, "CPU_ROOT", tmp_path / "cpus")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    return tmp_path / "outer"


@pytest.mark.parametrize(("quota", "cpus"), [("max 100000", 64), ("350000 100000", 3), ("50000 100000", 1)])
def test_threads_follow_an_ancestors_quota(cgroup, quota, cpus):
    (cgroup / "cpu.max").write_text(quota)
    assert host.usable_cpus() == cpus


def test_threads_follow_the_affinity_mask():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert host.usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, before)


def test_free_memory_follows_the_containers_limit(cgroup):
    (cgroup / "memory.max").write_text("5000")
    (cgroup / "memory.stat").write_text("anon 1200\nfile 3000\n")
    assert host.free_memory() == 3800


@pytest.mark.parametrize("size", [1000, 2**23 + 5])
def test_a_head_start_gives_zeros_of_any_size(size):
    assert torch.equal(Prefaulter(2**22).take_buffer(size), torch.zeros(size, dtype=torch.uint8))


def test_limits_on_a_nested_v1_group(cgroup, tmp_path):
    (tmp_path / "own").write_text("5:memory:/job/step\n3:cpu,cpuacct:/job/step\n2:cpuset:/other\n")
    files = {
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/job/cpu.cfs_quota_us": "200000",
        "cpu/job/cpu.cfs_period_us": "100000",
        "memory/job/step/memory.limit_in_bytes": "5000",
        "memory/job/step/memory.stat": "total_rss 1000",
    }
    write_files(tmp_path, files)
    assert (host.usable_cpus(), host.free_memory()) == (2, 4000)


def test_a_core_counts_once_whatever_its_hardware_threads(cgroup, tmp_path):
    siblings = {f"cpus/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 32},{cpu % 32 + 32}" for cpu in range(64)}
    write_files(tmp_path, siblings)
    assert host.default_threads() == 32


@pytest.mark.parametrize(
    ("value", "ranks", "threads"), [("1", 1, 1), (" 4,2", 1, 4), ("", 1, 64), ("3", 2, 3), ("1", 2, 32)]
)
def test_omp_num_threads_is_respected_unless_torchrun_has_set_it(cgroup, monkeypatch, value, ranks, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert host.default_threads() == threads


@pytest.mark.parametrize("value", ["0", "many", "-1", "9" * 5000])
def test_a_bad_omp_num_threads_is_named(monkeypatch, value):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    with pytest.raises(LaminaError, match="OMP_NUM_THREADS cannot be"):
        host.default_threads()


def test_only_the_numa_nodes_with_usable_cores_count(cgroup, tmp_path, monkeypatch):
    write_files(tmp_path, {"node0/cpu3": "", "node1/cpu64": "", "node10/cpu63": "", "node2/meminfo": ""})
    monkeypatch.setattr(numa, "NODE_ROOT", tmp_path)
    assert numa.usable_nodes() == [0, 10]


def test_linux_reports_the_interleaving():
    maps = Path("/proc/self/numa_maps")
    if not maps.exists() or numa.current_policy() != numa.MPOL_DEFAULT:
        pytest.skip("this system has no NUMA policies, or has set one")
    nodes = numa.usable_nodes()[:1]
    with mmap.mmap(-1, 2**20) as memory:
        before = maps.read_text().count(f"interleave:{nodes[0]} ")
        numa.interleave(memory, nodes)
        assert maps.read_text().count(f"interleave:{nodes[0]} ") == before + 1


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
