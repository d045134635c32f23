"""The vocabulary that models are written in: a PyTorch reference for each op, and a native kernel where it pays."""

from lamina.ops.attention import KeyBias, Scoring, attention
from lamina.ops.compression import Pool, Pooled, Pooling, compress, pick_entries
from lamina.ops.experts import Experts, Routing, experts, route
from lamina.ops.kv import KV, AttentionWindow, KVTensor, staging
from lamina.ops.linear import Gating, gated_linear, grouped_linear, linear
from lamina.ops.lookup import embedding, select
from lamina.ops.matrix import PackedWeight
from lamina.ops.norm import norm
from lamina.ops.pointwise import concat, grow_by_position, round_to_fp8, soft_cap, tap
from lamina.ops.rope import Rotation, rope, rope_angles, rope_store
from lamina.ops.step import AttentionOptions, ForwardBatch
from lamina.ops.streams import mix_streams, stream_weights
