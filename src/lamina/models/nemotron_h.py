"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without RoPE, an MLP, or a mixture of experts."""

from dataclasses import replace
from functools import partial

from torch import Tensor, nn
from transformers import PreTrainedConfig

from lamina import ops
from lamina.cache import EmptySpec, LayerCache, LayerSpec
from lamina.errors import CheckpointError, UnsupportedModelError
from lamina.layers.attention import Attention, Heads
from lamina.layers.embedding import embedding_and_head
from lamina.layers.experts import load_plain_experts
from lamina.layers.linear import Linear, activation_named
from lamina.layers.mlp import MLP
from lamina.layers.moe import LatentMoE, MoE, Router
from lamina.layers.norm import Norm
from lamina.layers.recurrent import Mamba2, ShortConv, load_recurrence
from lamina.layers.sections import local_sections
from lamina.layers.weights import Weights
from lamina.models.base import Block, Decoder


class MixerBlock(Block):
    def __init__(self, norm: Norm, mixer: nn.Module) -> None:
        super().__init__(norm, mixer, None, None)

    def forward(self, x: Tensor, batch: ops.ForwardBatch, cache: LayerCache) -> Tensor:
        return self.attention(self.attention_norm(x), batch, cache, residual=batch.wanted_rows(x))

    def layers_for_wanted_tokens(self) -> set[nn.Module]:
        return set(self.attention.out.modules())


class MLPBlock(Block):
    def __init__(self, norm: Norm, mlp: nn.Module) -> None:
        super().__init__(None, None, norm, mlp)

    def forward(self, x: Tensor, batch: ops.ForwardBatch, cache: LayerCache) -> Tensor:
        x = batch.wanted_rows(x)
        return self.mlp(self.mlp_norm(x), batch, residual=x)

    @property
    def cache_spec(self) -> LayerSpec:
        return EmptySpec()

    def layers_for_wanted_tokens(self) -> set[nn.Module]:
        return set(self.modules())


class NemotronH:
    sizes = ("conv_kernel", "mamba_head_dim", "mamba_num_heads", "n_groups", "ssm_state_size", "moe_latent_size")

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.hidden_size = config.hidden_size
        if config.mamba_num_heads % config.n_groups:
            raise CheckpointError("the config's n_groups do not divide its mamba_num_heads")
        if config.sliding_window:
            raise UnsupportedModelError("sliding_window")

    def build(self, weights: Weights) -> Decoder:
        config = self.config
        base = weights.first_present("model", "backbone")
        table = base.first_present("embedding", "embeddings")
        embedding, head = embedding_and_head(
            table, weights / "lm_head", config.vocab_size, self.hidden_size, config.tie_word_embeddings
        )
        layers = base.layers("layers", config.num_hidden_layers, self.block)
        return Decoder(embedding, layers, self.norm(base / "norm_f"), head)

    def block(self, weights: Weights, index: int) -> Block:
        norm = self.norm(weights / "norm")
        mixer = weights / "mixer"
        match self.config.layers_block_type[index]:
            case "linear_attention":
                return MixerBlock(norm, self.mamba(mixer))
            case "full_attention":
                return MixerBlock(norm, self.attention(mixer))
            case "mlp":
                return MLPBlock(norm, self.mlp(mixer, self.config.intermediate_size))
            case "moe":
                return MLPBlock(norm, self.moe(mixer))
            case other:
                raise UnsupportedModelError(f"the layer type {other!r}")

    def norm(self, weights: Weights) -> Norm:
        return Norm.rms(weights, self.hidden_size, self.config.layer_norm_epsilon)

    def mamba(self, weights: Weights) -> Mamba2:
        config = self.config
        shard = weights.sharding.attention
        num_heads = config.mamba_num_heads
        local_groups = shard.split(config.n_groups, "Mamba groups")
        local_heads = shard.split(num_heads, "heads")
        value_size = num_heads * config.mamba_head_dim
        key_size = config.n_groups * config.ssm_state_size
        conv_sizes = [value_size, key_size, key_size]
        in_sizes = [value_size, *conv_sizes, num_heads]

        in_proj = Linear.load(
            weights / "in_proj",
            self.hidden_size,
            sum(in_sizes),
            config.use_bias,
            arrange=partial(local_sections, shard, in_sizes),
        )
        conv = ShortConv(
            weights / "conv1d",
            sum(conv_sizes),
            config.conv_kernel,
            config.use_conv_bias,
            config.mamba_hidden_act,
            partial(local_sections, shard, conv_sizes),
        )
        shortest, longest = config.time_step_limit
        recurrence = replace(
            load_recurrence(weights, num_heads, local_heads),
            skip=weights.register(weights.tensor("D", num_heads, mean=1.0)[local_heads]),
            min_time_step=shortest,
            max_time_step=min(longest, ops.Recurrence.max_time_step),
        )
        by_group = (weights / "norm").tensor("weight", value_size, mean=1.0).view(config.n_groups, -1)
        norm = Norm(weights.register(by_group[local_groups]), None, config.layer_norm_epsilon, subtract_mean=False)
        local_values = shard.split(value_size, "channels")
        out = Linear.row_parallel(
            weights / "out_proj", shard, local_values, value_size, self.hidden_size, config.use_bias
        )
        return Mamba2(in_proj, conv, recurrence, norm, out, config.ssm_state_size, config.mamba_head_dim)

    def attention(self, weights: Weights) -> Attention:
        config = self.config
        heads = Heads(
            weights.sharding.attention, config.num_attention_heads, config.num_key_value_heads, config.head_dim
        )
        qkv = heads.qkv_proj(weights, self.hidden_size, bias=False)
        out = heads.out_proj(weights / "o_proj", self.hidden_size, bias=False)
        return Attention(qkv, out, heads, ops.Scoring(config.head_dim**-0.5), rope=None)

    def mlp(self, weights: Weights, width: int) -> MLP:
        names = ("up_proj", "down_proj")
        return MLP.plain(weights, names, self.hidden_size, width, self.config.mlp_hidden_act, self.config.mlp_bias)

    def moe(self, weights: Weights) -> MoE:
        config = self.config
        hidden = self.hidden_size
        latent = config.moe_latent_size
        routing = ops.Routing(
            config.n_routed_experts,
            config.num_experts_per_tok,
            "sigmoid",
            renormalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            num_groups=config.n_group,
            top_groups=config.topk_group,
        )
        router = Router.load(weights / "gate", hidden, routing, "e_score_correction_bias")
        gating = ops.Gating(activation_named(config.mlp_hidden_act), config.moe_intermediate_size)
        experts = load_plain_experts(weights / "experts", routing.num_experts, latent or hidden, gating)
        shared = self.mlp(weights / "shared_experts", config.moe_shared_expert_intermediate_size)
        if not latent:
            return MoE(router, experts, weights.sharding.mlp, shared)
        to_latent = Linear.load(weights / "fc1_latent_proj", hidden, latent, config.mlp_bias)
        from_latent = Linear.load(weights / "fc2_latent_proj", latent, hidden, config.mlp_bias)
        return LatentMoE(router, experts, weights.sharding.mlp, shared, to_latent, from_latent)


FAMILY = NemotronH
