"""The mixers that hybrids have in place of attention. Each is called as attention is, and has a `RecurrentCache`."""

from torch import Tensor, nn

from lamina import ops
from lamina.cache import RecurrentCache, RecurrentSpec
from lamina.checkpoint.lazy import LazyTensor
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import ArrangeRows, Linear, activation_named
from lamina.layers.norm import Norm
from lamina.layers.weights import Weights


class ShortConv(Layer):
    """A causal convolution over a few tokens, of each channel by itself."""

    def __init__(
        self, weights: Weights, channels: int, size: int, bias: bool, activation: str, arrange: ArrangeRows
    ) -> None:
        """`arrange` gives this rank's channels."""
        super().__init__()

        def local(by_channel: Tensor) -> Tensor:
            return weights.register(arrange(LazyTensor.of(by_channel)).read_floats().T.contiguous())

        taps = local(weights.tensor("weight", channels, 1, size, mean=1 / size)[:, 0])
        offset = local(weights.tensor("bias", channels)[:, None])[0] if bias else None
        self.weights = ops.ConvWeights(taps, offset, activation_named(activation))
        self.size, self.channels = taps.shape

    def forward(self, x: Tensor, batch: ops.ForwardBatch, cache: RecurrentCache) -> Tensor:
        return ops.causal_conv(x, self.weights, cache.history, batch)

    def own_cost(self, work: Work) -> Cost:
        bias = self.weights.bias
        return Cost(self.weights.taps.nbytes + (0 if bias is None else bias.nbytes))


class GatedConv(Layer):
    """LFM2's: a convolution between two gates."""

    def __init__(self, in_proj: Linear, conv: ShortConv, out: Linear) -> None:
        super().__init__()
        self.in_proj = in_proj
        self.conv = conv
        self.out = out
        self.cache_spec = RecurrentSpec(conv.size, conv.channels)

    def forward(
        self, x: Tensor, batch: ops.ForwardBatch, cache: RecurrentCache, residual: Tensor | None = None
    ) -> Tensor:
        before, after, x = self.in_proj(x).chunk(3, dim=1)
        y = ops.gate(self.conv(ops.gate(x, before, "identity"), batch, cache), after, "identity")
        return self.out(batch.wanted_rows(y), residual)


class LinearAttention(Layer):
    """What Gated DeltaNet and Mamba-2 have in common."""

    multiply_adds: int  # for each element of the state and each token

    def __init__(
        self,
        in_proj: nn.Module,
        conv: ShortConv,  # of the queries, keys and values
        recurrence: ops.Recurrence,
        norm: Norm,
        out: Linear,
        key_dim: int,
        value_dim: int,
    ) -> None:
        super().__init__()
        self.in_proj = in_proj
        self.conv = conv
        self.recurrence = recurrence
        self.norm = norm
        self.out = out
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.num_heads = len(recurrence.decay_rates)
        self.value_size = self.num_heads * value_dim
        self.key_size = (conv.channels - self.value_size) // 2
        self.cache_spec = RecurrentSpec(conv.size, conv.channels, (self.num_heads, key_dim, value_dim))

    def scan(
        self,
        qkv: tuple[Tensor, Tensor, Tensor],  # each [tokens, channels]
        time_steps: Tensor,
        betas: Tensor | None,
        batch: ops.ForwardBatch,
        cache: RecurrentCache,
    ) -> Tensor:
        assert cache.states is not None
        dims = (self.key_dim, self.key_dim, self.value_dim)
        q, k, v = (part.view(len(part), -1, dim) for part, dim in zip(qkv, dims, strict=True))
        return ops.linear_attention(q, k, v, time_steps, betas, self.recurrence, cache.states, batch)

    def own_cost(self, work: Work) -> Cost:
        return Cost(flops=2 * self.multiply_adds * work.tokens * self.key_dim * self.value_size)


class GatedDeltaNet(LinearAttention):
    """`in_proj` gives queries, keys, values and the output's gates; `rates_proj` gives betas and time steps."""

    multiply_adds = 3

    def __init__(
        self,
        in_proj: nn.Module,
        rates_proj: nn.Module,
        conv: ShortConv,
        recurrence: ops.Recurrence,
        norm: Norm,
        out: Linear,
        key_dim: int,
        value_dim: int,
    ) -> None:
        super().__init__(in_proj, conv, recurrence, norm, out, key_dim, value_dim)
        self.rates_proj = rates_proj

    def forward(
        self, x: Tensor, batch: ops.ForwardBatch, cache: RecurrentCache, residual: Tensor | None = None
    ) -> Tensor:
        qkv, gates = self.in_proj(x).split([self.conv.channels, self.value_size], 1)
        betas, time_steps = self.rates_proj(x).chunk(2, dim=1)
        q, k, v = self.conv(qkv, batch, cache).split([self.key_size, self.key_size, self.value_size], 1)
        y = self.scan((q, k, v), time_steps, betas, batch, cache)
        y = ops.gate(self.norm(y).flatten(1), gates, "silu")
        return self.out(batch.wanted_rows(y), residual)


class Mamba2(LinearAttention):
    """`in_proj` gives the output's gates, x, B, C and time steps. The norm is over the heads that share B and C."""

    multiply_adds = 2

    def forward(
        self, x: Tensor, batch: ops.ForwardBatch, cache: RecurrentCache, residual: Tensor | None = None
    ) -> Tensor:
        gates, xbc, time_steps = self.in_proj(x).split([self.value_size, self.conv.channels, self.num_heads], 1)
        v, k, q = self.conv(xbc, batch, cache).split([self.value_size, self.key_size, self.key_size], 1)
        y = self.scan((q, k, v), time_steps, None, batch, cache)
        by_group = ops.gate(y.flatten(1), gates, "silu").view(len(x), self.key_size // self.key_dim, -1)
        return self.out(batch.wanted_rows(self.norm(by_group).flatten(1)), residual)


def load_recurrence(weights: Weights, num_heads: int, local: range) -> ops.Recurrence:
    decay_rates = weights.tensor("A_log", num_heads)[local].exp()
    time_step_bias = weights.tensor("dt_bias", num_heads, mean=-3.0)[local]
    return ops.Recurrence(weights.register(decay_rates), weights.register(time_step_bias))
