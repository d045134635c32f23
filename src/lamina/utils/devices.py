"""Which device a model runs on, and how much memory that has left."""

import os

import torch

from lamina.errors import UsageError, notice
from lamina.utils import host

CPU = torch.device("cpu")


def choose(name: str) -> torch.device:
    """Under torchrun, `cuda` is each rank's own card."""
    if name == "auto" and torch.version.cuda and torch.cuda.device_count():
        notice("running on the CPU; for the GPU, set device to cuda")
    if name in ("auto", "cpu"):
        return CPU
    if not torch.cuda.is_available():
        cause = "PyTorch finds no GPU" if torch.version.cuda else "this PyTorch was built without CUDA"
        raise UsageError(f"device {name} cannot be used: {cause}; use cpu")
    given = name.partition(":")[2] or os.environ.get("LOCAL_RANK")
    index, count = int(given) if given else torch.cuda.current_device(), torch.cuda.device_count()
    if index >= count:
        raise UsageError(f"there is no cuda:{index}; this machine has {count} GPUs, so use a lower one or fewer ranks")
    return torch.device("cuda", index)


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return host.free_memory()
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def require_memory(device: torch.device, what: str, needed: int, way_out: str) -> None:
    host.require_memory(what if device.type == "cpu" else f"on {device}, {what}", needed, way_out, free_memory(device))
