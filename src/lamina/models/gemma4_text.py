"""Gemma 4: Gemma 3's blocks. Small ones have an embedding for each layer and share keys, and one has experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from torch import Tensor, nn
from transformers import PreTrainedConfig

from lamina import ops
from lamina.cache import LayerCache
from lamina.checkpoint.joining import concat_rows
from lamina.checkpoint.lazy import LazyTensor
from lamina.errors import CheckpointError, UnsupportedModelError
from lamina.layers.attention import Heads
from lamina.layers.cost import Layer
from lamina.layers.embedding import Embedding, embedding_and_head
from lamina.layers.experts import load_experts
from lamina.layers.linear import Linear, activation_named
from lamina.layers.mlp import MLP
from lamina.layers.moe import MoE, Router
from lamina.layers.norm import Norm
from lamina.layers.per_layer_embedding import PerLayerEmbedding
from lamina.layers.rope import Rope
from lamina.layers.shared_attention import BorrowingAttention, NormedValueAttention
from lamina.layers.weights import Weights
from lamina.models.base import Block, Decoder
from lamina.models.gemma2 import CappedHead
from lamina.models.llama import window_by_layer_type

EMBEDDED = "the first layer's input"  # in `batch.shared`


class DenseAndExperts(Layer):
    """An MLP and a mixture side by side, each between norms of its own."""

    def __init__(self, dense: MLP, moe: MoE, norms: Sequence[Norm]) -> None:
        super().__init__()
        self.dense = dense
        self.moe = moe
        self.after_dense, self.before_router, self.before_experts, self.after_experts = norms

    def forward(self, normed: Tensor, batch: ops.ForwardBatch, x: Tensor) -> Tensor:
        routed = self.moe(self.before_experts(x), batch, router_input=self.before_router(x))
        return self.after_dense(self.dense(normed, batch), residual=self.after_experts(routed))


class Gemma4Block(Block):
    def __init__(
        self, inner: Block, after_attention: Norm, after_mlp: Norm, per_layer: PerLayerEmbedding | None, scale: float
    ) -> None:
        super().__init__(inner.attention_norm, inner.attention, inner.mlp_norm, inner.mlp)
        self.after_attention = after_attention
        self.after_mlp = after_mlp
        self.per_layer = per_layer
        self.scale = scale

    def forward(self, x: Tensor, batch: ops.ForwardBatch, cache: LayerCache) -> Tensor:
        embedded = batch.shared.setdefault(EMBEDDED, x) if self.per_layer else None
        x = self.after_attention(self.attention(self.attention_norm(x), batch, cache), residual=batch.wanted_rows(x))
        if isinstance(self.mlp, DenseAndExperts):
            x = self.after_mlp(self.mlp(self.mlp_norm(x), batch, x), residual=x)
        else:
            x = self.after_mlp(self.mlp(self.mlp_norm(x), batch), residual=x)
        if self.per_layer:
            x = self.per_layer(x, embedded, batch)
        return ops.scale(x, self.scale)


class Gemma4:
    per_layer_fields: ClassVar = {"head_dim", "num_key_value_heads"}

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.hidden_size = config.hidden_size
        self.activation = activation_named(config.hidden_activation)
        self.depth = getattr(config, "num_layers_in_checkpoint", config.num_hidden_layers)
        self.first_borrower = self.depth - config.num_kv_shared_layers
        # For each type of layer, the last one with keys and values of its own.
        self.lenders = {kind: index for index, kind in enumerate(config.layer_types[: max(0, self.first_borrower)])}
        self.ropes = {
            kind: Rope.full(config.rope_parameters[kind], self.heads_of(index)[1], config.max_position_embeddings)
            for index, kind in enumerate(config.layer_types)
        }
        if self.lenders.keys() != self.ropes.keys():
            raise CheckpointError("the config's num_kv_shared_layers leaves a type of layer with no keys and values")
        if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input < config.vocab_size:
            raise UnsupportedModelError("a vocab_size_per_layer_input below vocab_size")

    def heads_of(self, index: int) -> tuple[int, int]:
        """A layer's KV heads and their size."""
        layer = self.config.per_layer_config[index]
        return layer.num_key_value_heads, layer.head_dim

    def build(self, weights: Weights) -> Decoder:
        config = self.config
        base = weights.base_model("model")
        embedding, linear_head = embedding_and_head(
            base / "embed_tokens", weights / "lm_head", config.vocab_size, self.hidden_size, config.tie_word_embeddings
        )
        cap = config.final_logit_softcapping
        head = CappedHead(linear_head, cap) if cap else linear_head
        layers = base.layers("layers", config.num_hidden_layers, lambda own, index: self.block(own, base, index))
        model = Decoder(Embedding(embedding.table, self.hidden_size**0.5), layers, self.norm(base / "norm"), head)
        model.layers_share_results = bool(config.hidden_size_per_layer_input or config.num_kv_shared_layers)
        return model

    def block(self, weights: Weights, base: Weights, index: int) -> Block:
        inner = Block(
            self.norm(weights / "input_layernorm"),
            self.attention(weights / "self_attn", index),
            self.norm(weights / "pre_feedforward_layernorm"),
            self.mlp(weights, index),
        )
        return Gemma4Block(
            inner,
            self.norm(weights / "post_attention_layernorm"),
            self.norm(weights / "post_feedforward_layernorm"),
            self.per_layer_embedding(weights, base, index) if self.config.hidden_size_per_layer_input else None,
            weights.tensor("layer_scalar", 1, mean=1.0).item(),
        )

    def norm(self, weights: Weights, size: int | None = None) -> Norm:
        return Norm.rms(weights, size or self.hidden_size, self.config.rms_norm_eps)

    def attention(self, weights: Weights, index: int) -> nn.Module:
        config = self.config
        hidden = self.hidden_size
        bias = config.attention_bias
        kind = config.layer_types[index]
        heads = Heads(weights.sharding.attention, config.num_attention_heads, *self.heads_of(index))
        dim = heads.head_dim
        window = window_by_layer_type(config, index)
        q_norm = self.norm(weights / "q_norm", dim)
        out = heads.out_proj(weights / "o_proj", hidden, bias)

        def arrange(q: LazyTensor, *kv: LazyTensor) -> LazyTensor:
            return concat_rows(q.slice_rows(heads.local, dim), *(part.slice_rows(heads.local_kv, dim) for part in kv))

        if index >= self.first_borrower:
            weights.source.skip(lambda name: name.startswith((f"{weights.prefix}k_", f"{weights.prefix}v_")))
            q_proj = Linear.load(weights / "q_proj", hidden, heads.num_heads * dim, bias, arrange=arrange)
            has_lender = weights.builds_before(self.lenders[kind], index)
            return BorrowingAttention(q_proj, q_norm, out, heads, self.ropes[kind], window, has_lender)
        parts = {"q_proj": heads.num_heads * dim, "k_proj": heads.num_kv_heads * dim}
        if kind == "sliding_attention" or not config.attention_k_eq_v:
            parts["v_proj"] = parts["k_proj"]
        qkv = Linear.fused(weights, hidden, parts, bias, arrange)
        norms = q_norm, self.norm(weights / "k_norm", dim)
        lends = index == self.lenders[kind] and kind in config.layer_types[self.first_borrower :]
        return NormedValueAttention(qkv, out, heads, self.ropes[kind], window, norms, lends)

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        config = self.config
        hidden = self.hidden_size
        is_wide = config.use_double_wide_mlp and index >= self.first_borrower
        width = 2 * config.intermediate_size if is_wide else config.intermediate_size
        dense = MLP.gated(weights / "mlp", hidden, ops.Gating(self.activation, width))
        if not config.enable_moe_block:
            return dense
        router = weights / "router"
        scales = router.register(router.tensor("per_expert_scale", config.num_experts, mean=1.0))
        routing = ops.Routing(config.num_experts, config.top_k_experts, expert_scales=scales)
        gating = ops.Gating(self.activation, config.moe_intermediate_size)
        experts = load_experts(weights / "experts", config.num_experts, hidden, gating)
        router_weight = router.register(router.tensor("scale", hidden, mean=hidden**0.5) * hidden**-0.5)
        norms = [
            self.norm(weights / "post_feedforward_layernorm_1"),
            Norm(router_weight, None, config.rms_norm_eps, subtract_mean=False),
            self.norm(weights / "pre_feedforward_layernorm_2"),
            self.norm(weights / "post_feedforward_layernorm_2"),
        ]
        moe = MoE(Router.load(router / "proj", hidden, routing), experts, weights.sharding.mlp)
        return DenseAndExperts(dense, moe, norms)

    def per_layer_embedding(self, weights: Weights, base: Weights, index: int) -> PerLayerEmbedding:
        """Each layer holds its own part of the two matrices that the checkpoint has for them all."""
        config = self.config
        hidden = self.hidden_size
        dim = config.hidden_size_per_layer_input
        own = range(index * dim, (index + 1) * dim)
        common = replace(weights, prefix=base.prefix, role="embedding")
        table = (common / "embed_tokens_per_layer").matrix(
            "weight", config.vocab_size_per_layer_input, self.depth * dim
        )
        projection = (common / "per_layer_model_projection").matrix("weight", self.depth * dim, hidden)
        # The projection is divided by sqrt(hidden) before its norm, and its sum with the embedding by sqrt(2).
        norm_weight = (common / "per_layer_projection_norm").tensor("weight", dim, mean=1.0) * 2**-0.5
        return PerLayerEmbedding(
            Embedding(common.create_weight(table.slice_columns(own)), (dim / 2) ** 0.5),
            Linear(common.create_weight(projection.slice_rows(own))),
            Norm(common.register(norm_weight), None, config.rms_norm_eps * hidden, subtract_mean=False),
            Linear.load(weights / "per_layer_input_gate", hidden, dim, activation=self.activation),
            Linear.load(weights / "per_layer_projection", dim, hidden),
            self.norm(weights / "post_per_layer_input_norm"),
        )


FAMILY = Gemma4
