"""DeepSeek-V4: hyper-connections, compressed attention, and experts chosen by score or by token id."""

import re
from dataclasses import replace

from torch import Tensor, nn
from transformers import PreTrainedConfig

from lamina import ops
from lamina.cache import AttentionSpec, CompressedSpec, LayerCache
from lamina.errors import CheckpointError, UnsupportedModelError
from lamina.layers.compressed_attention import CompressedAttention, Compressor, Indexer
from lamina.layers.embedding import embedding_and_head
from lamina.layers.experts import load_experts
from lamina.layers.hyper_connections import HyperConnection
from lamina.layers.linear import GroupedLinear, Linear, activation_named
from lamina.layers.mlp import MLP
from lamina.layers.moe import MoE, Router
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.weights import Weights
from lamina.models.base import Block, Decoder
from lamina.ops.moe import SCORING_FUNCTIONS

# From the names that DeepSeek publishes, and transformers saves, to those of transformers' modules. Applied in order.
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


class HyperBlock(Block):
    def __init__(self, inner: Block, attention_hc: HyperConnection, mlp_hc: HyperConnection) -> None:
        super().__init__(inner.attention_norm, inner.attention, inner.mlp_norm, inner.mlp)
        self.attention_hc = attention_hc
        self.mlp_hc = mlp_hc

    def forward(self, x: Tensor, batch: ops.ForwardBatch, cache: LayerCache) -> Tensor:  # x: [tokens, streams, hidden]
        every_token = replace(batch, wanted=None)  # The hyper-connection mixes all that it has handed to attention.
        x = self.attention_hc(x, lambda merged: self.attention(self.attention_norm(merged), every_token, cache))
        return self.mlp_hc(batch.wanted_rows(x), lambda merged: self.mlp(self.mlp_norm(merged), batch))

    def layers_for_wanted_tokens(self) -> set[nn.Module]:
        return {*self.mlp_hc.modules(), *self.mlp.modules()}

    def residual_shape(self, hidden_size: int) -> tuple[int, ...]:
        return self.mlp_hc.streams, hidden_size


class HyperDecoder(Decoder):
    def embed(self, batch: ops.ForwardBatch) -> Tensor:
        """Every residual stream starts as the token's embedding."""
        x = self.embedding(batch.token_ids)
        streams, hidden_size = self.blocks[0].residual_shape(x.shape[1])
        copies = [x] * streams
        return ops.concat(*copies).view(len(x), streams, hidden_size)


class DeepSeekV4:
    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.hidden_size = config.hidden_size
        self.head_dim = config.head_dim
        self.ropes = {
            name: Rope(parameters, self.head_dim, config.max_position_embeddings, interleaved=True)
            for name, parameters in config.rope_parameters.items()
        }
        if self.ropes["compress"].frequencies.max_fixed_length:
            raise UnsupportedModelError("compressed attention with a RoPE that depends on the length")
        if config.scoring_func not in SCORING_FUNCTIONS:
            raise UnsupportedModelError(f"scoring_func={config.scoring_func!r}")
        counts = [config.hc_mult, config.o_groups, config.index_topk, config.sliding_window]
        counts += config.compress_rates.values()
        if min(counts) < 1 or config.num_attention_heads * self.head_dim % config.o_groups:
            raise CheckpointError("the config has a count or a rate below 1, or o_groups that do not divide its heads")

    def build(self, weights: Weights) -> Decoder:
        config = self.config
        weights.source.rename(_standard_name)
        embedding, head = embedding_and_head(
            weights / "embed_tokens",
            weights / "lm_head",
            config.vocab_size,
            self.hidden_size,
            config.tie_word_embeddings,
        )
        layers = weights.layers("layers", config.num_hidden_layers, self.block)
        merge = self.hyper_connection(weights / "hc_head", final=True)
        return HyperDecoder(embedding, layers, nn.Sequential(merge, self.norm(weights / "norm")), head)

    def block(self, weights: Weights, index: int) -> HyperBlock:
        inner = Block(
            self.norm(weights / "input_layernorm"),
            self.attention(weights / "self_attn", self.config.layer_types[index]),
            self.norm(weights / "post_attention_layernorm"),
            self.mlp(weights / "mlp", is_hashed=self.config.mlp_layer_types[index] == "hash_moe"),
        )
        return HyperBlock(inner, self.hyper_connection(weights / "attn_hc"), self.hyper_connection(weights / "ffn_hc"))

    def norm(self, weights: Weights, size: int | None = None) -> Norm:
        return Norm.rms(weights, size or self.hidden_size, self.config.rms_norm_eps)

    def hyper_connection(self, weights: Weights, final: bool = False) -> HyperConnection:
        config = self.config
        return HyperConnection(
            weights,
            self.hidden_size,
            config.hc_mult,
            config.hc_sinkhorn_iters,
            config.hc_eps,
            config.rms_norm_eps,
            final,
        )

    def attention(self, weights: Weights, layer_type: str) -> CompressedAttention:
        config = self.config
        head_dim = self.head_dim
        window = ops.AttentionWindow(sliding=config.sliding_window)
        sliding_spec = AttentionSpec(1, head_dim, head_dim, window, values_in_keys=True)
        cache_spec: AttentionSpec | CompressedSpec = sliding_spec
        compressor = None
        indexer = None
        if layer_type != "sliding_attention":
            ratio = config.compress_rates[layer_type]
            is_sparse = layer_type == "compressed_sparse_attention"
            compressor = self.compressor(weights / "compressor", head_dim, ratio, overlap=is_sparse)
            cache_spec = CompressedSpec(sliding_spec, ratio)
            if is_sparse:
                indexer = self.indexer(weights / "compressor" / "indexer", ratio)
                cache_spec = CompressedSpec(sliding_spec, ratio, config.index_head_dim, config.index_topk)

        q_size = config.num_attention_heads * head_dim
        o_rank = config.o_lora_rank
        o_a_proj = (weights / "o_a_proj").matrix("weight", config.o_groups * o_rank, q_size // config.o_groups)
        shard = weights.sharding.attention
        local_groups = shard.split(config.o_groups, "o_groups")
        local_heads = shard.split(config.num_attention_heads, "heads")
        local_features = range(local_groups.start * o_rank, local_groups.stop * o_rank)
        sinks = weights.register(weights.tensor("sinks", config.num_attention_heads)[local_heads])
        return CompressedAttention(
            cache_spec,
            q_a_proj=self.linear_and_norm(weights / "q_a_proj", weights / "q_a_norm", config.q_lora_rank),
            q_b_proj=Linear.load(
                weights / "q_b_proj",
                config.q_lora_rank,
                q_size,
                arrange=lambda matrix: matrix.slice_rows(local_heads, head_dim),
            ),
            q_norm=Norm.unweighted_rms(config.rms_norm_eps),
            kv_proj=self.linear_and_norm(weights / "kv_proj", weights / "kv_norm", head_dim),
            o_a_proj=GroupedLinear(
                weights, o_a_proj.split_rows(config.o_groups)[local_groups.start : local_groups.stop]
            ),
            out=Linear.row_parallel(weights / "o_b_proj", shard, local_features, o_a_proj.rows, self.hidden_size),
            scoring=ops.Scoring(head_dim**-0.5, sinks=sinks),
            rope=self.ropes["compress" if compressor else "main"],
            compressor=compressor,
            indexer=indexer,
        )

    def linear_and_norm(self, linear: Weights, norm: Weights, size: int) -> nn.Module:
        return nn.Sequential(Linear.load(linear, self.hidden_size, size), self.norm(norm, size))

    def compressor(self, weights: Weights, dim: int, ratio: int, overlap: bool) -> Compressor:
        size = 2 * dim if overlap else dim
        rope = self.ropes["compress"]
        rope.check_fits(dim)
        learned = ops.CompressorWeights(
            weights.register(weights.tensor("position_bias", ratio, size)),
            weights.register((weights / "kv_norm").tensor("weight", dim, mean=1.0)),
            self.config.rms_norm_eps,
            rope.frequencies.inv_freq,
            rope.frequencies.attention_factor,
        )
        return Compressor(Linear.fused(weights, self.hidden_size, {"kv_proj": size, "gate_proj": size}), learned)

    def indexer(self, weights: Weights, ratio: int) -> Indexer:
        config = self.config
        weights_proj = (weights / "scorer" / "weights_proj").with_role("float32")
        return Indexer(
            self.compressor(weights, config.index_head_dim, ratio, overlap=True),
            Linear.load(weights / "q_b_proj", config.q_lora_rank, config.index_n_heads * config.index_head_dim),
            Linear.load(weights_proj, self.hidden_size, config.index_n_heads),
            config.index_topk,
            self.ropes["compress"],
        )

    def mlp(self, weights: Weights, is_hashed: bool) -> MoE:
        config = self.config
        gate = weights / "gate"
        routing = ops.Routing(
            config.n_routed_experts, config.num_experts_per_tok, config.scoring_func, scale=config.routed_scaling_factor
        )
        gating = ops.Gating(activation_named(config.hidden_act), config.intermediate_size, config.swiglu_limit)
        if is_hashed:
            table = gate.index_table("tid2eid", config.vocab_size, routing.top_k, limit=routing.num_experts)
            router = Router.load(gate, self.hidden_size, routing, hash_table=table)
        else:
            router = Router.load(gate, self.hidden_size, routing, "e_score_correction_bias")
        experts = load_experts(weights / "experts", routing.num_experts, self.hidden_size, gating)
        shared = MLP.gated(weights / "shared_experts", self.hidden_size, gating, config.mlp_bias)
        return MoE(router, experts, weights.sharding.mlp, shared)


def _standard_name(name: str) -> str:
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


FAMILY = DeepSeekV4
