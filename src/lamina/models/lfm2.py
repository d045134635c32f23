"""LFM2: a gated convolution in most layers, and attention in the rest."""

from functools import partial

from transformers import PreTrainedConfig

from lamina import ops
from lamina.errors import UnsupportedModelError
from lamina.layers.attention import Attention, Heads
from lamina.layers.embedding import embedding_and_head
from lamina.layers.linear import Linear
from lamina.layers.mlp import MLP, NUMBERED_PROJECTIONS
from lamina.layers.norm import Norm
from lamina.layers.recurrent import GatedConv, ShortConv
from lamina.layers.rope import Rope
from lamina.layers.sections import local_sections
from lamina.layers.weights import Weights
from lamina.models.base import Block, Decoder
from lamina.utils.numbers import round_up


class LFM2:
    sizes = ("conv_L_cache", "block_multiple_of")

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.hidden_size = config.hidden_size
        self.head_dim = getattr(config, "head_dim", None) or self.hidden_size // config.num_attention_heads
        self.rope = Rope.full(config.rope_parameters, self.head_dim, config.max_position_embeddings)

    def build(self, weights: Weights) -> Decoder:
        config = self.config
        base = weights.base_model("model")
        embedding, head = embedding_and_head(
            base / "embed_tokens", weights / "lm_head", config.vocab_size, self.hidden_size, config.tie_word_embeddings
        )
        layers = base.layers("layers", config.num_hidden_layers, self.block)
        return Decoder(embedding, layers, self.norm(base / "embedding_norm"), head)

    def block(self, weights: Weights, index: int) -> Block:
        layer_type = self.config.layer_types[index]
        if layer_type not in ("conv", "full_attention"):
            raise UnsupportedModelError(f"the layer type {layer_type!r}")
        mixer = self.conv(weights / "conv") if layer_type == "conv" else self.attention(weights / "self_attn")
        gating = ops.Gating("silu", self.mlp_width())
        mlp = MLP.gated(weights / "feed_forward", self.hidden_size, gating, names=NUMBERED_PROJECTIONS)
        return Block(self.norm(weights / "operator_norm"), mixer, self.norm(weights / "ffn_norm"), mlp)

    def norm(self, weights: Weights, size: int | None = None) -> Norm:
        return Norm.rms(weights, size or self.hidden_size, self.config.norm_eps)

    def conv(self, weights: Weights) -> GatedConv:
        hidden = self.hidden_size
        bias = self.config.conv_bias
        shard = weights.sharding.attention
        local = partial(local_sections, shard)
        return GatedConv(
            Linear.load(weights / "in_proj", hidden, 3 * hidden, bias, arrange=partial(local, [hidden] * 3)),
            ShortConv(weights / "conv", hidden, self.config.conv_L_cache, bias, "linear", partial(local, [hidden])),
            Linear.row_parallel(weights / "out_proj", shard, shard.split(hidden, "channels"), hidden, hidden, bias),
        )

    def attention(self, weights: Weights) -> Attention:
        dim = self.head_dim
        heads = Heads(weights.sharding.attention, self.config.num_attention_heads, self.config.num_key_value_heads, dim)
        return Attention(
            heads.qkv_proj(weights, self.hidden_size, bias=False),
            heads.out_proj(weights / "out_proj", self.hidden_size, bias=False),
            heads,
            ops.Scoring(dim**-0.5),
            self.rope,
            qk_norms=(self.norm(weights / "q_layernorm", dim), self.norm(weights / "k_layernorm", dim)),
        )

    def mlp_width(self) -> int:
        """The config may give that of a plain MLP with as many weights."""
        config = self.config
        if not config.block_auto_adjust_ff_dim:
            return config.intermediate_size
        width = 2 * config.intermediate_size // 3
        if config.block_ffn_dim_multiplier is None:
            return width
        return round_up(int(config.block_ffn_dim_multiplier * width), config.block_multiple_of)


FAMILY = LFM2
