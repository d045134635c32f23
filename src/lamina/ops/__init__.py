"""The vocabulary that models are written in: a PyTorch reference for each op, and a native kernel where it pays."""

from lamina.ops.attention import Scoring, attention
from lamina.ops.kv import KV, Reach, Store, staging
from lamina.ops.linear import gated_linear, linear
from lamina.ops.lookup import embedding, select
from lamina.ops.matrix import Matrix
from lamina.ops.norm import norm
from lamina.ops.rope import Rotation, rope, rope_angles, rope_store
from lamina.ops.step import AttentionOptions, Step

__all__ = [
    "KV",
    "AttentionOptions",
    "Matrix",
    "Reach",
    "Rotation",
    "Scoring",
    "Step",
    "Store",
    "attention",
    "embedding",
    "gated_linear",
    "linear",
    "norm",
    "rope",
    "rope_angles",
    "rope_store",
    "select",
    "staging",
]
