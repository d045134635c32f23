"""Gemma 2: Llama with a norm after each part too, soft caps, a scaled embedding and some sliding layers."""

from torch import Tensor, nn

from lamina.errors import UnsupportedModelError
from lamina.layers.cost import Layer
from lamina.layers.embedding import Embedding
from lamina.layers.mlp import MLP
from lamina.layers.norm import Norm
from lamina.layers.weights import Weights
from lamina.models.base import Block
from lamina.models.llama import Llama, window_by_layer_type
from lamina.ops import AttentionWindow, ForwardBatch, Scoring, soft_cap


class SandwichBlock(Block):
    def __init__(self, inner: Block, after_attention: Norm, after_mlp: Norm) -> None:
        super().__init__(inner.attention_norm, inner.attention, inner.mlp_norm, inner.mlp)
        self.after_attention = after_attention
        self.after_mlp = after_mlp

    def forward(self, x: Tensor, batch: ForwardBatch, cache: object) -> Tensor:
        x = self.after_attention(self.attention(self.attention_norm(x), batch, cache), residual=batch.wanted_rows(x))
        return self.after_mlp(self.mlp(self.mlp_norm(x), batch), residual=x)


class CappedHead(Layer):
    def __init__(self, projection: nn.Module, cap: float) -> None:
        super().__init__()
        self.projection = projection
        self.cap = cap

    def forward(self, x: Tensor) -> Tensor:
        return soft_cap(self.projection(x), self.cap)


class Gemma2(Llama):
    def embedding_and_head(self, weights: Weights, base: Weights) -> tuple[Embedding, nn.Module]:
        if getattr(self.config, "use_bidirectional_attention", False):
            raise UnsupportedModelError("use_bidirectional_attention")
        embedding, head = super().embedding_and_head(weights, base)
        if self.config.final_logit_softcapping:
            head = CappedHead(head, self.config.final_logit_softcapping)
        return Embedding(embedding.table, scale=self.hidden_size**0.5), head

    def block(self, weights: Weights, index: int) -> Block:
        inner = Block(
            self.norm(weights / "input_layernorm"),
            self.attention(weights / "self_attn", index),
            self.norm(weights / "pre_feedforward_layernorm"),
            self.mlp(weights / "mlp", index),
        )
        after_attention = self.norm(weights / "post_attention_layernorm")
        after_mlp = self.norm(weights / "post_feedforward_layernorm")
        return SandwichBlock(inner, after_attention, after_mlp)

    def norm(self, weights: Weights, size: int | None = None) -> Norm:
        return Norm.zero_centered_rms(weights, size or self.hidden_size, self.config.rms_norm_eps)

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        return MLP.gated(
            weights, self.hidden_size, self.gating(self.config.intermediate_size, self.config.hidden_activation)
        )

    def scoring(self) -> Scoring:
        return Scoring(self.config.query_pre_attn_scalar**-0.5, self.config.attn_logit_softcapping)

    def window(self, index: int) -> AttentionWindow:
        return window_by_layer_type(self.config, index)


FAMILY = Gemma2
