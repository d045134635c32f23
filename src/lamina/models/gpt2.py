"""GPT-2: learned positions, LayerNorm, and matrices stored transposed."""

from collections.abc import Iterable

from torch import Tensor
from transformers import PreTrainedConfig

from lamina.errors import UnsupportedModelError
from lamina.layers.attention import Attention, Heads, head_dim_of
from lamina.layers.embedding import Embedding, embedding_and_head
from lamina.layers.linear import Linear
from lamina.layers.mlp import MLP
from lamina.layers.norm import Norm
from lamina.layers.weights import Weights
from lamina.models.base import Block, Decoder
from lamina.ops import ForwardBatch, Scoring


class LearnedPositionsDecoder(Decoder):
    def __init__(
        self, embedding: Embedding, positions: Embedding, layers: Iterable[Block], norm: Norm, head: Linear
    ) -> None:
        super().__init__(embedding, layers, norm, head)
        self.positions = positions
        self.position_limit = positions.table.out_features

    def embed(self, batch: ForwardBatch) -> Tensor:
        return self.positions(batch.positions, residual=self.embedding(batch.token_ids))


class GPT2:
    def __init__(self, config: PreTrainedConfig) -> None:
        if config.add_cross_attention:
            raise UnsupportedModelError("add_cross_attention")
        self.config = config
        self.hidden_size = config.n_embd

    def build(self, weights: Weights) -> Decoder:
        config = self.config
        base = weights.base_model("transformer")
        embedding, head = embedding_and_head(
            base / "wte", weights / "lm_head", config.vocab_size, self.hidden_size, config.tie_word_embeddings
        )
        table = (base / "wpe").with_role("embedding")
        positions = Embedding(table.create_weight(table.matrix("weight", config.n_positions, self.hidden_size)))
        layers = base.layers("h", config.n_layer, self.block)
        return LearnedPositionsDecoder(embedding, positions, layers, self.norm(base / "ln_f"), head)

    def block(self, weights: Weights, index: int) -> Block:
        attention = self.attention(weights / "attn", index)
        mlp = self.mlp(weights / "mlp")
        return Block(self.norm(weights / "ln_1"), attention, self.norm(weights / "ln_2"), mlp)

    def norm(self, weights: Weights) -> Norm:
        return Norm.layer(weights, self.hidden_size, self.config.layer_norm_epsilon)

    def attention(self, weights: Weights, index: int) -> Attention:
        num_heads = self.config.n_head
        hidden = self.hidden_size
        heads = Heads(weights.sharding.attention, num_heads, num_heads, head_dim_of(hidden, num_heads))
        scale = heads.head_dim**-0.5 if self.config.scale_attn_weights else 1.0
        if self.config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        qkv = Linear.load(
            weights / "c_attn",
            hidden,
            3 * hidden,
            bias=True,
            transposed=True,
            arrange=lambda matrix: heads.local_qkv(*matrix.split_rows(3)),
        )
        out = heads.out_proj(weights / "c_proj", hidden, bias=True, transposed=True)
        return Attention(qkv, out, heads, Scoring(scale), rope=None)

    def mlp(self, weights: Weights) -> MLP:
        width = self.config.n_inner or 4 * self.hidden_size
        activation = self.config.activation_function
        return MLP.plain(weights, ("c_fc", "c_proj"), self.hidden_size, width, activation, bias=True, transposed=True)


FAMILY = GPT2
