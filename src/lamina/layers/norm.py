"""RMSNorm and LayerNorm."""

from torch import Tensor

from lamina import ops
from lamina.checkpoint.weights import Weights
from lamina.layers.cost import Cost, Layer, Work


class Norm(Layer):
    def __init__(self, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool) -> None:
        super().__init__()
        self.weight, self.bias, self.eps, self.centred = weight, bias, eps, centred

    @classmethod
    def rms(cls, weights: Weights, width: int, eps: float) -> "Norm":
        return cls(weights.keep(weights.small("weight", width, mean=1.0)), None, eps, centred=False)

    @classmethod
    def layer(cls, weights: Weights, width: int, eps: float) -> "Norm":
        weight, bias = weights.small("weight", width, mean=1.0), weights.small("bias", width)
        return cls(weights.keep(weight), weights.keep(bias), eps, centred=True)

    @classmethod
    def plain(cls, eps: float) -> "Norm":
        """RMSNorm without weights."""
        return cls(None, None, eps, centred=False)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.norm(x, self.weight, self.bias, self.eps, self.centred, residual)

    def own_cost(self, work: Work) -> Cost:
        return Cost(sum(tensor.nbytes for tensor in (self.weight, self.bias) if tensor is not None))
