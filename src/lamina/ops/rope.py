"""Rotary position embedding (RoPE), and the KV cache write that is fused with it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lamina.ops.batch import ForwardBatch
from lamina.ops.kv import KV
from lamina.ops.norm import norm
from lamina.ops.op import Op, composite_op


@dataclass(frozen=True)
class Rotation:
    cos_sin: Tensor  # [tokens, 2, pairs]
    interleaved: bool = False  # GPT-J's style: a pair is channels (2i, 2i + 1). NeoX's is (i, i + pairs).
    offset: int = 0  # The first channel that is rotated. Those outside the pairs pass through.

    def first_tokens(self, count: int) -> "Rotation":
        return replace(self, cos_sin=self.cos_sin[:count])


@dataclass(frozen=True)
class HeadNorms:
    """An RMSNorm of each query head and each key head."""

    q_weight: Tensor | None
    k_weight: Tensor | None
    eps: float

    def apply(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return norm(q, self.q_weight, None, self.eps, False), norm(k, self.k_weight, None, self.eps, False)


@Op
def rope_angles(positions: Tensor, inv_freq: Tensor, scale: float, inverse: bool = False) -> Tensor:
    """A rotation's `cos_sin`. `inv_freq` is [pairs], or [tokens, pairs] where it depends on the sequence's length."""
    angles = positions[:, None].float() * inv_freq
    sin = -angles.sin() if inverse else angles.sin()
    return torch.stack([angles.cos(), sin], dim=1) * scale


@Op
def rope(x: Tensor, rotation: Rotation | None) -> Tensor:  # x: [tokens, heads, dim]
    if rotation is None:
        return x
    cos, sin = rotation.cos_sin[:, None].unbind(2)
    start = rotation.offset
    end = start + 2 * cos.shape[-1]
    if rotation.interleaved:
        a, b = x[..., start:end].unflatten(-1, (-1, 2)).unbind(-1)
    else:
        a, b = x[..., start:end].chunk(2, dim=-1)
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if rotation.interleaved else -2)
    return torch.cat([x[..., :start], rotated.flatten(-2), x[..., end:]], dim=-1)


@Op
def rope_store(
    q: Tensor, k: Tensor, v: Tensor | None, rotation: Rotation | None, kv: KV, batch: ForwardBatch
) -> Tensor:
    """Caches the rotated keys and any values, and returns the rotated queries. Each is [tokens, heads, dim]."""
    k = rope(k, rotation)
    for span in batch.spans():
        slot = 0 if kv.is_staging else span.slot
        places = span.tokens if kv.is_staging else span.positions
        positions = torch.arange(places.start, places.stop, device=k.device)
        kv.keys.write(slot, positions, k[span.tokens].transpose(0, 1))
        if v is not None:
            kv.values.write(slot, positions, v[span.tokens].transpose(0, 1))
    return rope(q, rotation)


@composite_op
def norm_rope_store(
    q: Tensor, k: Tensor, v: Tensor | None, rotation: Rotation | None, kv: KV, batch: ForwardBatch, norms: HeadNorms
) -> Tensor:
    return rope_store(*norms.apply(q, k), v, rotation, kv, batch)
