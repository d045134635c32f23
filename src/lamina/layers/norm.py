"""RMSNorm and LayerNorm."""

from torch import Tensor

from lamina import ops
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.weights import Weights


class Norm(Layer):
    def __init__(self, weight: Tensor | None, bias: Tensor | None, eps: float, subtract_mean: bool) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.eps = eps
        self.subtract_mean = subtract_mean

    @classmethod
    def rms(cls, weights: Weights, size: int, eps: float) -> "Norm":
        return cls(weights.register(weights.tensor("weight", size, mean=1.0)), None, eps, subtract_mean=False)

    @classmethod
    def zero_centered_rms(cls, weights: Weights, size: int, eps: float) -> "Norm":
        """The checkpoint has its weight less one."""
        return cls(weights.register(1 + weights.tensor("weight", size)), None, eps, subtract_mean=False)

    @classmethod
    def unweighted_rms(cls, eps: float) -> "Norm":
        return cls(None, None, eps, subtract_mean=False)

    @classmethod
    def layer(cls, weights: Weights, size: int, eps: float) -> "Norm":
        weight = weights.register(weights.tensor("weight", size, mean=1.0))
        bias = weights.register(weights.tensor("bias", size))
        return cls(weight, bias, eps, subtract_mean=True)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.norm(x, self.weight, self.bias, self.eps, self.subtract_mean, residual)

    def own_cost(self, work: Work) -> Cost:
        return Cost(sum(tensor.nbytes for tensor in (self.weight, self.bias) if tensor is not None))
