"""DeepSeek-V4: hyper-connections, compressed attention, and experts chosen by score or by token id."""

import re
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from lamina import ops
from lamina.cache import AttentionSpec, CompressedSpec, LayerCache
from lamina.checkpoint.weights import Weights
from lamina.errors import CheckpointError, UnsupportedModelError
from lamina.layers.compressed import CompressedAttention, Compressor, Indexer
from lamina.layers.linear import GroupedLinear, Linear, activation_named
from lamina.layers.mlp import MLP
from lamina.layers.moe import MoE, Router, load_experts
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.streams import HyperConnection
from lamina.layers.vocabulary import embedding_and_head
from lamina.models.base import Block, Decoder
from lamina.ops.experts import SCORES

# From the names that DeepSeek publishes, and transformers saves, to those of transformers' modules. In this order.
RENAMES = {
    r"^model\.": "",
    r"^embed\.": "embed_tokens.",
    r"^head\.": "lm_head.",
    r"^hc_head(_|\.hc_)": "hc_head.",
    r"\.hc_(attn|ffn)_": r".\1_hc.",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"_attn\.indexer\.(compressor\.)?": "_attn.compressor.indexer.",
    r"\.indexer\.weights_proj": ".indexer.scorer.weights_proj",
    r"\.attn_sink$": ".sinks",
    r"\.ape$": ".position_bias",
    r"\.norm\.": ".kv_norm.",
    r"\.q_norm\.": ".q_a_norm.",
    r"\.w(q_a|q_b|o_a|o_b|kv|gate)\.": r".\1_proj.",
    r"\.gate\.bias$": ".gate.e_score_correction_bias",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}


class StreamBlock(Block):
    def __init__(self, inner: Block, around_attention: HyperConnection, around_mlp: HyperConnection) -> None:
        super().__init__(inner.attention_norm, inner.attention, inner.mlp_norm, inner.mlp)
        self.around_attention, self.around_mlp = around_attention, around_mlp

    def forward(self, x: Tensor, step: ops.ForwardBatch, cache: LayerCache) -> Tensor:  # x: [tokens, streams, hidden]
        x = self.around_attention(x, lambda merged: self.attention(self.attention_norm(merged), step, cache))
        return self.around_mlp(x, lambda merged: self.mlp(self.mlp_norm(merged), step))

    def state_shape(self, hidden: int) -> tuple[int, ...]:
        return self.around_mlp.streams, hidden


class StreamDecoder(Decoder):
    def embed(self, step: ops.ForwardBatch) -> Tensor:
        x, first = self.embedding(step.token_ids), self.blocks[0]
        shape = first.state_shape(x.shape[1])
        return ops.concat(*[x] * shape[0]).view(len(x), *shape)


class DeepSeekV4:
    def __init__(self, config: PreTrainedConfig) -> None:
        self.config, self.hidden, self.dim = config, config.hidden_size, config.head_dim
        self.ropes = {
            name: Rope(parameters, self.dim, config.max_position_embeddings, interleaved=True)
            for name, parameters in config.rope_parameters.items()
        }
        if self.ropes["compress"].frequencies.beyond:
            raise UnsupportedModelError("compressed attention with a RoPE that depends on the length")
        if config.scoring_func not in SCORES:
            raise UnsupportedModelError(f"scoring_func={config.scoring_func!r}")
        counts = [config.hc_mult, config.o_groups, config.index_topk, config.sliding_window]
        if min(*counts, *config.compress_rates.values()) < 1 or config.num_attention_heads * self.dim % config.o_groups:
            raise CheckpointError("the config has a count or a rate below 1, or o_groups that do not divide its heads")

    def build(self, weights: Weights) -> Decoder:
        config, weights = self.config, weights.renamed(_standard_name)
        embedding, head = embedding_and_head(
            weights / "embed_tokens", weights / "lm_head", config.vocab_size, self.hidden, config.tie_word_embeddings
        )
        layers = weights.layers("layers", config.num_hidden_layers, self.block)
        norm = nn.Sequential(self.connection(weights / "hc_head", final=True), self.norm(weights / "norm", self.hidden))
        return StreamDecoder(embedding, layers, norm, head)

    def block(self, weights: Weights, index: int) -> StreamBlock:
        inner = Block(
            self.norm(weights / "input_layernorm", self.hidden),
            self.attention(weights / "self_attn", self.config.layer_types[index]),
            self.norm(weights / "post_attention_layernorm", self.hidden),
            self.mlp(weights / "mlp", by_token=self.config.mlp_layer_types[index] == "hash_moe"),
        )
        return StreamBlock(inner, self.connection(weights / "attn_hc"), self.connection(weights / "ffn_hc"))

    def norm(self, weights: Weights, width: int) -> Norm:
        return Norm.rms(weights, width, self.config.rms_norm_eps)

    def connection(self, weights: Weights, final: bool = False) -> HyperConnection:
        c = self.config
        return HyperConnection(weights, self.hidden, c.hc_mult, c.hc_sinkhorn_iters, c.hc_eps, c.rms_norm_eps, final)

    def attention(self, weights: Weights, kind: str) -> CompressedAttention:
        c, dim, width = self.config, self.dim, self.config.num_attention_heads * self.dim
        spec: Any = AttentionSpec(1, dim, dim, ops.AttentionWindow(window=c.sliding_window), shared=True)
        compressor = indexer = None
        if kind != "sliding_attention":
            rate, sparse = c.compress_rates[kind], kind == "compressed_sparse_attention"
            spec = CompressedSpec(spec, rate, *((c.index_head_dim, c.index_topk) if sparse else ()))
            compressor = self.compressor(weights / "compressor", dim, rate, overlap=sparse)
            indexer = self.indexer(weights / "compressor" / "indexer", rate) if sparse else None
        groups = (weights / "o_a_proj").rows("weight", c.o_groups * c.o_lora_rank, width // c.o_groups)
        ranks, rank = weights.sharding.attention, c.o_lora_rank
        own, heads = ranks.share(c.o_groups, "o_groups"), ranks.share(c.num_attention_heads, "heads")
        return CompressedAttention(
            spec,
            self.normed(weights / "q_a_proj", weights / "q_a_norm", c.q_lora_rank),
            Linear.load(weights / "q_b_proj", c.q_lora_rank, width, arrange=lambda rows: rows.pick(heads, dim)),
            Norm.plain(c.rms_norm_eps),
            self.normed(weights / "kv_proj", weights / "kv_norm", dim),
            GroupedLinear.of(weights, groups.split(c.o_groups)[own.start : own.stop]),
            Linear.summed(
                weights / "o_b_proj",
                ranks,
                range(own.start * rank, own.stop * rank),
                groups.outputs,
                self.hidden,
                False,
            ),
            ops.Scoring(dim**-0.5, sinks=weights.keep(weights.small("sinks", c.num_attention_heads)[heads])),
            self.ropes["compress" if compressor else "main"],
            compressor,
            indexer,
        )

    def normed(self, projection: Weights, norm: Weights, width: int) -> nn.Module:
        return nn.Sequential(Linear.load(projection, self.hidden, width), self.norm(norm, width))

    def compressor(self, weights: Weights, dim: int, rate: int, overlap: bool) -> Compressor:
        width, rope = (1 + overlap) * dim, self.ropes["compress"]
        rope.check_fits(dim)
        pooling = ops.Pooling(
            weights.keep(weights.small("position_bias", rate, width)),
            weights.keep((weights / "kv_norm").small("weight", dim, mean=1.0)),
            self.config.rms_norm_eps,
            rope.frequencies.fixed,
            rope.frequencies.scale,
        )
        return Compressor(Linear.fused(weights, self.hidden, {"kv_proj": width, "gate_proj": width}), pooling)

    def indexer(self, weights: Weights, rate: int) -> Indexer:
        c = self.config
        return Indexer(
            self.compressor(weights, c.index_head_dim, rate, overlap=True),
            Linear.load(weights / "q_b_proj", c.q_lora_rank, c.index_n_heads * c.index_head_dim),
            Linear.load((weights / "scorer" / "weights_proj").used_as("precise"), self.hidden, c.index_n_heads),
            c.index_topk,
            self.ropes["compress"],
        )

    def mlp(self, weights: Weights, by_token: bool) -> MoE:
        c, gate = self.config, weights / "gate"
        routing = ops.Routing(c.n_routed_experts, c.num_experts_per_tok, c.scoring_func, scale=c.routed_scaling_factor)
        table = gate.indices("tid2eid", c.vocab_size, routing.top_k, limit=routing.experts) if by_token else None
        gating = ops.Gating(activation_named(c.hidden_act), c.intermediate_size, c.swiglu_limit)
        return MoE(
            Router(gate, self.hidden, routing, "" if by_token else "e_score_correction_bias", table),
            load_experts(weights / "experts", routing.experts, self.hidden, gating),
            weights.sharding.mlp,
            MLP.gated(weights / "shared_experts", self.hidden, gating, c.mlp_bias),
        )


def _standard_name(name: str) -> str:
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


FAMILY = DeepSeekV4
