"""Data-parallel attention, for `lamina layers`: each rank has every head, and attends for its share of the tokens.

Profiles store the names `among_others` and `own`.
"""

from typing import Any

import torch
from torch import Tensor

from lamina.cache import LayerCache
from lamina.distributed.sharding import Shard
from lamina.layers.cost import Layer
from lamina.layers.linear import reduce_over
from lamina.ops import ForwardBatch, Op


@Op
def among_others(local: Tensor, shard: Shard) -> Tensor:
    """This rank's tokens in their place, and zeros for the rest, so that an all-reduce does an all-gather."""
    return torch.cat([local if rank == shard.rank else torch.zeros_like(local) for rank in range(shard.world_size)])


class DataParallelAttention(Layer):
    """The batch must have the same number of tokens for each rank, at the same slots and positions."""

    def __init__(self, attention: Any, shard: Shard) -> None:
        super().__init__()
        self.own = attention
        self.shard = shard
        self.cache_spec = attention.cache_spec

    def forward(self, x: Tensor, batch: ForwardBatch, cache: LayerCache, residual: Tensor | None = None) -> Tensor:
        share = self.shard.split(len(x), "tokens")
        local = slice(share.start, share.stop)
        arguments = {} if residual is None else {"residual": residual[local]}
        y = self.own(x[local], batch.first_tokens(len(share)), cache, **arguments)
        return reduce_over(self.shard, among_others(y, self.shard))
