"""Spreads memory over the NUMA nodes whose cores this process may use."""

import ctypes
import mmap
import os
import platform
import sys
from pathlib import Path

NODE_ROOT = Path("/sys/devices/system/node")
# Linux's system calls, which libc does not wrap.
MBIND = {"x86_64": 237, "aarch64": 235}
GET_MEMPOLICY = {"x86_64": 239, "aarch64": 236}
MPOL_DEFAULT = 0
MPOL_INTERLEAVE = 3
MASK_WORDS = 16  # Linux has at most 1,024 nodes.


def usable_nodes() -> list[int]:
    if not hasattr(os, "sched_getaffinity"):
        return []
    cpus = os.sched_getaffinity(0)
    nodes = [node for node in NODE_ROOT.glob("node[0-9]*") if any((node / f"cpu{cpu}").exists() for cpu in cpus)]
    return sorted(int(node.name.removeprefix("node")) for node in nodes)


def current_policy() -> int | None:
    """None where the system has none, or will not say."""
    policy = ctypes.c_int()
    number = GET_MEMPOLICY.get(platform.machine())
    if sys.platform != "linux" or not number or _syscall(number, ctypes.addressof(policy), 0, 0, 0, 0):
        return None
    return policy.value


def interleave(memory: mmap.mmap, nodes: list[int]) -> None:
    """Call it before any page is touched. A policy that the process has been given, as by numactl, is left alone.

    Otherwise the pages would all go to the node of the thread that loads them, and get only that node's bandwidth.
    Like any hint it may be refused, as containers do.
    """
    if current_policy() != MPOL_DEFAULT:
        return
    mask = (ctypes.c_uint64 * MASK_WORDS)()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    _syscall(
        MBIND[platform.machine()], address, len(memory), MPOL_INTERLEAVE, ctypes.addressof(mask), 64 * MASK_WORDS, 0
    )


def _syscall(*words: int) -> int:
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, words))
