"""Rotary position embedding, and the cache write that is fused with it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.kv import KV, describe_heads, describe_placement
from lamina.ops.step import ForwardBatch
from lamina.ops.tape import Tape


@dataclass(frozen=True)
class Rotation:
    angles: Tensor  # [tokens, 2, pairs]: cosines, then sines
    interleaved: bool = False  # A pair is channels (2i, 2i + 1), not (i, i + pairs).
    offset: int = 0  # The first channel that turns. Those outside the pairs pass through.

    def first_tokens(self, count: int) -> "Rotation":
        return replace(self, angles=self.angles[:count])


@Op
def rope_angles(positions: Tensor, frequencies: Tensor, scale: float, backwards: bool = False) -> Tensor:
    """`frequencies` is [pairs], or [tokens, pairs] where they depend on the sequence's length."""
    angles = positions[:, None].float() * frequencies
    return torch.stack([angles.cos(), -angles.sin() if backwards else angles.sin()], dim=1) * scale


@rope_angles.kernel
def _(tape: Tape, positions: Tensor, frequencies: Tensor, scale: float, backwards: bool = False) -> Tensor:
    tokens, pairs = len(positions), frequencies.shape[-1]
    shared = frequencies.dim() == 1
    out = tape.empty(tokens, 2, pairs)
    entry = native.lib.Angles(
        positions=tape.address(positions, tokens, dtype=torch.int32),
        frequencies=tape.address(frequencies, pairs) if shared else tape.address(frequencies, tokens, pairs),
        tokens=tokens,
        frequency_stride=0 if shared else pairs,
        pairs=pairs,
        scale=scale,
        backwards=backwards,
        out=out.data_ptr(),
    )
    tape.add(entry)
    return out


@Op
def rope(x: Tensor, rotation: Rotation | None) -> Tensor:  # x: [tokens, heads, dim]
    if rotation is None:
        return x
    cos, sin = rotation.angles[:, None].unbind(2)
    start, end = rotation.offset, rotation.offset + 2 * cos.shape[-1]
    turning = x[..., start:end]
    a, b = (turning[..., 0::2], turning[..., 1::2]) if rotation.interleaved else turning.chunk(2, dim=-1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if rotation.interleaved else -2)
    return torch.cat([x[..., :start], turned.flatten(-2), x[..., end:]], dim=-1)


@rope.kernel
def _(tape: Tape, x: Tensor, rotation: Rotation | None) -> Tensor:
    out = tape.empty(*x.shape)
    placement = native.lib.Placement(tokens=len(x))
    tape.add(native.lib.RopeStore(**_rotating(tape, x, rotation, out), placement=placement))
    return out


@Op
def rope_store(q: Tensor, k: Tensor, v: Tensor | None, rotation: Rotation | None, kv: KV, step: ForwardBatch) -> Tensor:
    """Stores the rotated keys and any values, and returns the rotated queries. Each is [tokens, heads, dim]."""
    k = rope(k, rotation)
    for run in step.runs():
        row, places = (0, range(len(k))[run.tokens]) if kv.staged else (run.row, run.positions)
        last = slice(-kv.keys.slots, None)  # A ring keeps only the end of a long run.
        slots = torch.arange(places[last].start, places.stop, device=k.device) % kv.keys.slots
        kv.keys.write(row, slots, k[run.tokens][last])
        if v is not None:
            kv.values.write(row, slots, v[run.tokens][last])
    return rope(q, rotation)


@rope_store.kernel
def _(
    tape: Tape, q: Tensor, k: Tensor, v: Tensor | None, rotation: Rotation | None, kv: KV, step: ForwardBatch
) -> Tensor | None:
    if not kv.fits_kernels:
        return None
    tokens, heads = len(step.rows), kv.keys.data.shape[1]
    kv.check_shapes(tokens)
    native.check(len(q) == tokens and q.shape[2] == kv.keys.data.shape[3], "queries shaped like the keys")
    out = tape.empty(*q.shape)
    entry = native.lib.RopeStore(
        **_rotating(tape, q, rotation, out),
        keys=describe_heads(tape, k, tokens, heads, q.shape[2]),
        placement=describe_placement(tape, step, kv),
        key_store=tape.described(kv.keys),
        value_store=tape.described(kv.values),
        staged=kv.staged,
    )
    if v is not None:
        entry.values = describe_heads(tape, v, tokens, heads, kv.values.data.shape[3])
    tape.add(entry)
    return out


def _rotating(tape: Tape, q: Tensor, rotation: Rotation | None, out: Tensor) -> dict[str, Any]:
    """The fields of a RopeStore entry that rotate `q` into `out`."""
    tokens, heads, dim = q.shape
    fields = {"queries": describe_heads(tape, q, tokens, heads, dim), "out": out.data_ptr()}
    if rotation is not None:
        pairs = rotation.angles.shape[-1]
        native.check(0 <= rotation.offset <= dim - 2 * pairs, "every rotated pair inside a head")
        fields["rotation"] = native.lib.Rotation(
            angles=tape.address(rotation.angles, tokens, 2, pairs),
            pairs=pairs,
            offset=rotation.offset,
            interleaved=rotation.interleaved,
        )
    return fields
