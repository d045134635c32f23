"""Attention that each rank runs whole, for its own part of the tokens."""

from typing import Any

import torch
from torch import Tensor

from lamina.cache import LayerCache
from lamina.layers.cost import Layer
from lamina.ops import ForwardBatch
from lamina.ops.collective import Ranks
from lamina.ops.dispatch import Op


@Op
def among_others(own: Tensor, ranks: Ranks) -> Tensor:
    """This rank's tokens in their place, and zeros for the rest: summed over the ranks, that gathers them."""
    return torch.cat([own if index == ranks.index else torch.zeros_like(own) for index in range(ranks.size)])


class DataParallel(Layer):
    """The step has an equal number of tokens for each rank, at the same rows and positions."""

    def __init__(self, attention: Any, ranks: Ranks) -> None:
        super().__init__()
        self.own, self.ranks, self.cache_spec = attention, ranks, attention.cache_spec

    def forward(self, x: Tensor, step: ForwardBatch, cache: LayerCache, **residual: Tensor) -> Tensor:
        share = self.ranks.share(len(x), "tokens")
        own = {name: tensor[share.start : share.stop] for name, tensor in residual.items()}
        y = self.own(x[share.start : share.stop], step.first_tokens(len(share)), cache, **own)
        return self.ranks.total(among_others(y, self.ranks))
