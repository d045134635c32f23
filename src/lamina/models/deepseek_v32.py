"""DeepSeek-V3.2: V3, whose attention sees only the tokens that an indexer picks."""

from functools import cached_property

from torch import nn

from lamina.errors import UnsupportedModelError
from lamina.layers.linear import Linear
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.sparse_mla import SparseMLA, TokenIndexer
from lamina.layers.weights import Weights
from lamina.models.deepseek_v3 import LATENT_EPS, DeepSeekV3


class DeepSeekV32(DeepSeekV3):
    sizes = ("index_head_dim", "index_n_heads", "index_topk")
    interleaves_indexer_rope = False

    def attention(self, weights: Weights, index: int) -> SparseMLA:
        if not self.config.q_lora_rank:
            raise UnsupportedModelError("an indexer without q_lora_rank")
        indexer = self.indexer(weights / "indexer", index)
        return SparseMLA(super().attention(weights, index), indexer, self.config.index_topk)

    def indexer(self, weights: Weights, index: int) -> TokenIndexer | None:
        config = self.config
        dim = config.index_head_dim
        self.indexer_rope.check_fits(dim)
        return TokenIndexer(
            Linear.load(weights / "wq_b", config.q_lora_rank, config.index_n_heads * dim),
            nn.Sequential(
                Linear.load(weights / "wk", self.hidden_size, dim), Norm.layer(weights / "k_norm", dim, LATENT_EPS)
            ),
            Linear.load((weights / "weights_proj").with_role("float32"), self.hidden_size, config.index_n_heads),
            config.index_topk,
            self.indexer_rope,
        )

    @cached_property
    def indexer_rope(self) -> Rope:
        config = self.config
        return Rope.full(
            config.rope_parameters,
            config.qk_rope_head_dim,
            config.max_position_embeddings,
            self.interleaves_indexer_rope,
        )

    def is_dense(self, index: int) -> bool:
        return self.config.mlp_layer_types[index] != "sparse"


FAMILY = DeepSeekV32
