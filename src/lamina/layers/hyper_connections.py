"""Hyper-connections: several residual streams, [tokens, streams, hidden], where other models have one."""

from collections.abc import Callable

from torch import Tensor

from lamina import ops
from lamina.layers.cost import Layer
from lamina.layers.linear import Linear
from lamina.layers.norm import Norm
from lamina.layers.weights import Weights


class HyperConnection(Layer):
    """Called with a layer, it wraps that. The `final` one has none, and only merges the streams into one."""

    def __init__(
        self,
        weights: Weights,
        hidden_size: int,
        streams: int,
        sinkhorn_iterations: int,
        eps: float,
        norm_eps: float,
        final: bool = False,
    ) -> None:
        super().__init__()
        self.streams = streams
        self.sinkhorn_iterations = sinkhorn_iterations
        self.eps = eps
        num_logits = streams if final else (2 + streams) * streams
        weights = weights.with_role("float32")
        self.norm = Norm.unweighted_rms(norm_eps)
        self.proj = Linear(weights.create_weight(weights.matrix("fn", num_logits, streams * hidden_size)))
        self.bias = weights.register(weights.tensor("base", num_logits))
        self.scales = weights.register(weights.tensor("scale", 1 if final else 3, mean=1.0))

    def forward(self, x: Tensor, layer: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        logits = self.proj(self.norm(x.flatten(1)))
        pre, *others = ops.hyper_connection_weights(
            logits, self.bias, self.scales, self.streams, self.sinkhorn_iterations, self.eps
        )
        merged = ops.mix_streams(pre, x).flatten(1)
        if layer is None:
            return merged
        post, comb = others
        return ops.mix_streams(post, layer(merged)[:, None], residual=ops.mix_streams(comb, x))
