"""Gemma 2: Llama with a norm after each part too, soft caps, a scaled embedding and some sliding layers."""

from torch import Tensor, nn

from lamina.checkpoint.weights import Weights
from lamina.errors import UnsupportedModelError
from lamina.layers.cost import Layer
from lamina.layers.linear import Embedding
from lamina.layers.mlp import MLP
from lamina.layers.norm import Norm
from lamina.models.base import Block
from lamina.models.llama import Llama, reach_by_layer_type
from lamina.ops import AttentionWindow, ForwardBatch, Scoring, soft_cap


class SandwichBlock(Block):
    def __init__(self, inner: Block, after_attention: Norm, after_mlp: Norm) -> None:
        super().__init__(inner.attention_norm, inner.attention, inner.mlp_norm, inner.mlp)
        self.after_attention, self.after_mlp = after_attention, after_mlp

    def forward(self, x: Tensor, step: ForwardBatch, cache: object) -> Tensor:
        x = self.after_attention(self.attention(self.attention_norm(x), step, cache), residual=x)
        return self.after_mlp(self.mlp(self.mlp_norm(x), step), residual=x)


class CappedHead(Layer):
    def __init__(self, projection: nn.Module, cap: float) -> None:
        super().__init__()
        self.projection, self.cap = projection, cap

    def forward(self, x: Tensor) -> Tensor:
        return soft_cap(self.projection(x), self.cap)


class Gemma2(Llama):
    def ends(self, weights: Weights, body: Weights) -> tuple[Embedding, nn.Module]:
        if getattr(self.config, "use_bidirectional_attention", False):
            raise UnsupportedModelError("use_bidirectional_attention")
        (embedding, head), cap = super().ends(weights, body), self.config.final_logit_softcapping
        return Embedding(embedding.table, scale=self.hidden**0.5), CappedHead(head, cap) if cap else head

    def block(self, weights: Weights, index: int) -> Block:
        names = ("input", "pre_feedforward", "post_attention", "post_feedforward")
        first, second, *after = (self.norm(weights / f"{name}_layernorm") for name in names)
        attention, mlp = self.attention(weights / "self_attn", index), self.mlp(weights / "mlp", index)
        return SandwichBlock(Block(first, attention, second, mlp), *after)

    def norm(self, weights: Weights, width: int | None = None) -> Norm:
        weight = 1 + weights.small("weight", width or self.hidden)
        return Norm(weights.keep(weight), None, self.config.rms_norm_eps, centred=False)

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        return MLP.gated(
            weights, self.hidden, self.gating(self.config.intermediate_size, self.config.hidden_activation)
        )

    def scoring(self) -> Scoring:
        return Scoring(self.config.query_pre_attn_scalar**-0.5, self.config.attn_logit_softcapping)

    def reach(self, index: int) -> AttentionWindow:
        return reach_by_layer_type(self.config, index)


FAMILY = Gemma2
