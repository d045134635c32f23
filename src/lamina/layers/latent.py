"""Latent attention. The cache holds one small latent and one rotary key a token, and no head's keys or values.

Each head's key projection is applied to its query instead, and its value projection to its result.
"""

from torch import Tensor, nn

from lamina import ops
from lamina.cache import AttentionCache, AttentionSpec
from lamina.layers.attention import attention_cost
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import GroupedLinear, Linear
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope


class LatentAttention(Layer):
    def __init__(
        self,
        query: nn.Module,
        latent: Linear,
        latent_norm: Norm,
        absorb: GroupedLinear,
        expand: GroupedLinear,
        out: Linear,
        scoring: ops.Scoring,
        rope: Rope,
    ) -> None:
        super().__init__()
        self.query, self.latent, self.latent_norm = query, latent, latent_norm
        self.absorb, self.expand, self.out, self.scoring, self.rope = absorb, expand, out, scoring, rope
        self.cache_spec = AttentionSpec(1, latent.weight.outputs, absorb.width, shared=True)

    def forward(
        self, x: Tensor, step: ops.ForwardBatch, cache: AttentionCache, residual: Tensor | None = None
    ) -> Tensor:
        rank, plain = self.absorb.width, self.absorb.weight.inputs
        q, k = self.query(x).view(len(x), self.absorb.groups, -1), self.latent(x)[:, None]
        q = ops.concat(self.absorb(q[:, :, :plain]), q[:, :, plain:])
        k = ops.concat(self.latent_norm(k[:, :, :rank]), k[:, :, rank:])
        mixed = cache.attend(q, k, None, self.rope(step, offset=rank), self.scoring, step)
        return self.out(self.expand(mixed).flatten(1), residual)

    def own_cost(self, work: Work) -> Cost:
        return attention_cost(self.cache_spec, self.absorb.groups, work)
