import os

import pytest
import torch

from lamina.utils import host
from lamina.utils.memory import Prefaulter


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/outer/inner\n")
    (tmp_path / "outer/inner").mkdir(parents=True)
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUP", tmp_path / "own")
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
