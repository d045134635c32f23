"""GPT-J: attention and the MLP side by side, and interleaved RoPE on the first channels of each head."""

from transformers import PreTrainedConfig

from lamina.layers.attention import Attention, Heads, head_dim_of
from lamina.layers.embedding import embedding_and_head
from lamina.layers.mlp import MLP
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.weights import Weights
from lamina.models.base import Decoder, ParallelBlock
from lamina.ops import Scoring


class GPTJ:
    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.hidden_size = config.n_embd
        self.head_dim = head_dim_of(config.n_embd, config.n_head)
        self.rope = Rope(
            {"rope_theta": 10000.0}, config.rotary_dim or self.hidden_size, config.n_positions, interleaved=True
        )
        self.rope.check_fits(self.head_dim)

    def build(self, weights: Weights) -> Decoder:
        config = self.config
        base = weights.base_model("transformer")
        embedding, head = embedding_and_head(
            base / "wte",
            weights / "lm_head",
            config.vocab_size,
            self.hidden_size,
            config.tie_word_embeddings,
            bias=True,
        )
        layers = base.layers("h", config.n_layer, self.block)
        return Decoder(embedding, layers, self.norm(base / "ln_f"), head)

    def block(self, weights: Weights, index: int) -> ParallelBlock:
        width = self.config.n_inner or 4 * self.hidden_size
        activation = self.config.activation_function
        mlp = MLP.plain(weights / "mlp", ("fc_in", "fc_out"), self.hidden_size, width, activation, bias=True)
        return ParallelBlock(self.norm(weights / "ln_1"), self.attention(weights / "attn"), None, mlp)

    def norm(self, weights: Weights) -> Norm:
        return Norm.layer(weights, self.hidden_size, self.config.layer_norm_epsilon)

    def attention(self, weights: Weights) -> Attention:
        heads = Heads(weights.sharding.attention, self.config.n_head, self.config.n_head, self.head_dim)
        qkv = heads.qkv_proj(weights, self.hidden_size, bias=False)
        out = heads.out_proj(weights / "out_proj", self.hidden_size, bias=False)
        return Attention(qkv, out, heads, Scoring(self.head_dim**-0.5), self.rope)


FAMILY = GPTJ
