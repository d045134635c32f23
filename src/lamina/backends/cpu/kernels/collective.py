"""The all-reduce of ranks on one machine, through shared memory."""

import torch
from torch import Tensor

from lamina import ops
from lamina.backends.cpu import native
from lamina.backends.cpu.tape import KERNELS, Tape
from lamina.distributed.group import ProcessGroup


@KERNELS.register(ops.all_reduce)
def all_reduce(tape: Tape, x: Tensor, group: ProcessGroup) -> Tensor:
    shm = group.shm
    if shm is None:
        return NotImplemented
    out = tape.empty(*x.shape)
    call = native.lib.AllReduce(
        x=tape.address(x, *x.shape),
        tokens=len(x),
        width=x.shape[1:].numel(),
        buffers=tape.address(shm.buffers, group.world_size * native.lib.SHM_BUFFER_BYTES, dtype=torch.uint8),
        rank=group.rank,
        ranks=group.world_size,
        lock_file=shm.lock_file,
        timeout=shm.timeout,
        lost_rank=shm.lost_rank.data_ptr(),
        out=out.data_ptr(),
    )
    tape.error_checks.add(shm.raise_if_rank_lost)
    tape.add(call)
    return out
