"""The collective that ends a row-parallel layer."""

from torch import Tensor

from lamina.distributed.group import ProcessGroup
from lamina.ops.op import Op


@Op
def all_reduce(x: Tensor, group: ProcessGroup) -> Tensor:
    return group.all_reduce(x)
