"""GPT-J: attention and the MLP side by side, and interleaved RoPE on the first channels of each head."""

from transformers import PreTrainedConfig

from lamina.checkpoint.weights import Weights
from lamina.layers.attention import Attention, Heads, head_width
from lamina.layers.mlp import MLP
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.vocabulary import embedding_and_head
from lamina.models.base import Decoder, ParallelBlock
from lamina.ops import Scoring


class GPTJ:
    def __init__(self, config: PreTrainedConfig) -> None:
        self.config, self.hidden, self.head_dim = config, config.n_embd, head_width(config.n_embd, config.n_head)
        self.rope = Rope(
            {"rope_theta": 10000.0}, config.rotary_dim or self.hidden, config.n_positions, interleaved=True
        )
        self.rope.check_fits(self.head_dim)

    def build(self, weights: Weights) -> Decoder:
        config, body = self.config, weights.base("transformer")
        embedding, head = embedding_and_head(
            body / "wte", weights / "lm_head", config.vocab_size, self.hidden, config.tie_word_embeddings, bias=True
        )
        layers = body.layers("h", config.n_layer, self.block)
        return Decoder(embedding, layers, self.norm(body / "ln_f"), head)

    def block(self, weights: Weights, index: int) -> ParallelBlock:
        width, activation = self.config.n_inner or 4 * self.hidden, self.config.activation_function
        mlp = MLP.plain(weights / "mlp", ("fc_in", "fc_out"), self.hidden, width, activation, bias=True)
        return ParallelBlock(self.norm(weights / "ln_1"), self.attention(weights / "attn"), None, mlp)

    def norm(self, weights: Weights) -> Norm:
        return Norm.layer(weights, self.hidden, self.config.layer_norm_epsilon)

    def attention(self, weights: Weights) -> Attention:
        heads = Heads(weights.sharding.attention, self.config.n_head, self.config.n_head, self.head_dim)
        qkv, out = heads.qkv(weights, self.hidden, bias=False), heads.out(weights / "out_proj", self.hidden, bias=False)
        return Attention(qkv, out, heads, Scoring(self.head_dim**-0.5), self.rope)


FAMILY = GPTJ
