"""GPT-2: learned positions, LayerNorm, and matrices stored transposed."""

from collections.abc import Iterable

from torch import Tensor
from transformers import PreTrainedConfig

from lamina.checkpoint.weights import Weights
from lamina.errors import UnsupportedModelError
from lamina.layers.attention import Attention, Heads, head_width
from lamina.layers.linear import Embedding, Linear
from lamina.layers.mlp import MLP
from lamina.layers.norm import Norm
from lamina.layers.vocabulary import embedding_and_head
from lamina.models.base import Block, Decoder
from lamina.ops import ForwardBatch, Scoring


class PositionedDecoder(Decoder):
    def __init__(
        self, embedding: Embedding, positions: Embedding, layers: Iterable[Block], norm: Norm, head: Linear
    ) -> None:
        super().__init__(embedding, layers, norm, head)
        self.positions = positions
        self.position_limit = positions.table.outputs

    def embed(self, step: ForwardBatch) -> Tensor:
        return self.positions(step.positions, residual=self.embedding(step.token_ids))


class GPT2:
    def __init__(self, config: PreTrainedConfig) -> None:
        if config.add_cross_attention:
            raise UnsupportedModelError("add_cross_attention")
        self.config, self.hidden = config, config.n_embd

    def build(self, weights: Weights) -> Decoder:
        config, body = self.config, weights.base("transformer")
        embedding, head = embedding_and_head(
            body / "wte", weights / "lm_head", config.vocab_size, self.hidden, config.tie_word_embeddings
        )
        table = (body / "wpe").used_as("table")
        positions = Embedding(table.matrix(table.rows("weight", config.n_positions, self.hidden)))
        layers = body.layers("h", config.n_layer, self.block)
        return PositionedDecoder(embedding, positions, layers, self.norm(body / "ln_f"), head)

    def block(self, weights: Weights, index: int) -> Block:
        attention, mlp = self.attention(weights / "attn", index), self.mlp(weights / "mlp")
        return Block(self.norm(weights / "ln_1"), attention, self.norm(weights / "ln_2"), mlp)

    def norm(self, weights: Weights) -> Norm:
        return Norm.layer(weights, self.hidden, self.config.layer_norm_epsilon)

    def attention(self, weights: Weights, index: int) -> Attention:
        count, hidden = self.config.n_head, self.hidden
        heads = Heads(weights.sharding.attention, count, count, head_width(hidden, count))
        scale = heads.dim**-0.5 if self.config.scale_attn_weights else 1.0
        if self.config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        qkv = Linear.load(
            weights / "c_attn",
            hidden,
            3 * hidden,
            True,
            transposed=True,
            arrange=lambda rows: heads.pick(*rows.split(3)),
        )
        out = heads.out(weights / "c_proj", hidden, bias=True, transposed=True)
        return Attention(qkv, out, heads, Scoring(scale), rope=None)

    def mlp(self, weights: Weights) -> MLP:
        width, activation = self.config.n_inner or 4 * self.hidden, self.config.activation_function
        return MLP.plain(weights, ("c_fc", "c_proj"), self.hidden, width, activation, bias=True, transposed=True)


FAMILY = GPT2
