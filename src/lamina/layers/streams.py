"""Hyper-connections: several residual streams, [tokens, streams, hidden], where other models have one."""

from collections.abc import Callable

from torch import Tensor

from lamina import ops
from lamina.checkpoint.weights import Weights
from lamina.layers.cost import Layer
from lamina.layers.linear import Linear
from lamina.layers.norm import Norm


class HyperConnection(Layer):
    """Called with a layer, it wraps that. LoadedModel as `final`, it only merges the streams into one."""

    def __init__(
        self, weights: Weights, hidden: int, streams: int, rounds: int, eps: float, norm_eps: float, final: bool = False
    ) -> None:
        super().__init__()
        self.streams, self.rounds, self.eps = streams, rounds, eps
        width, weights = streams if final else (2 + streams) * streams, weights.used_as("precise")
        self.norm = Norm.plain(norm_eps)
        self.raw = Linear(weights.matrix(weights.rows("fn", width, streams * hidden)))
        self.bias = weights.keep(weights.small("base", width))
        self.gains = weights.keep(weights.small("scale", 1 if final else 3, mean=1.0))

    def forward(self, x: Tensor, layer: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        raw = self.raw(self.norm(x.flatten(1)))
        read, *rest = ops.stream_weights(raw, self.bias, self.gains, self.streams, self.rounds, self.eps)
        merged = ops.mix_streams(read, x).flatten(1)
        if layer is None:
            return merged
        write, blend = rest
        return ops.mix_streams(write, layer(merged)[:, None], residual=ops.mix_streams(blend, x))
