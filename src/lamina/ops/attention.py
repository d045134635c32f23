"""Causal attention over the KV cache, reading only the entries that each query can see."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lamina.ops.batch import ForwardBatch, SequenceSpan
from lamina.ops.compression import CompressedView
from lamina.ops.kv import KV, AttentionWindow
from lamina.ops.op import Op
from lamina.ops.pointwise import soft_cap
from lamina.ops.rope import Rotation, rope, rope_angles

SPARSE_QUERY_BLOCK = 64  # bounds the scores that the reference holds


@dataclass(frozen=True)
class KeyBias:
    """A bias that was left out of the cached keys, and that RoPE would have rotated with them."""

    values: Tensor  # [kv heads, dim]
    inv_freq: Tensor  # [dim / 2]

    def at(self, positions: Tensor) -> Tensor:  # [kv heads, positions, dim]
        rotation = Rotation(rope_angles(positions, self.inv_freq, 1.0))
        return rope(self.values.expand(len(positions), -1, -1), rotation).transpose(0, 1)


@dataclass(frozen=True)
class Scoring:
    """What turns q . k into attention weights."""

    scale: float
    softcap: float | None = None
    alibi_slopes: Tensor | None = None  # [heads]; the bias is rounded to bfloat16 as in training, and precedes `scale`
    sinks: Tensor | None = None  # [heads]: one more score each, with no value
    key_bias: KeyBias | None = None

    @property
    def fits_sdpa(self) -> bool:
        """Whether PyTorch's fused attention can compute it."""
        return self.softcap is None and self.alibi_slopes is None and self.sinks is None


@Op
def attention(
    q: Tensor,
    kv: KV,
    window: AttentionWindow,
    scoring: Scoring,
    batch: ForwardBatch,
    staged: KV | None = None,
    compressed: CompressedView | None = None,
) -> Tensor:
    """[tokens, heads, dim] in and out. The batch's own entries are in `kv` already, or else in `staged`."""
    return attention_by_sequence(q, kv, window, scoring, batch, staged, compressed)


@Op
def sparse_attention(q: Tensor, kv: KV, indices: Tensor, scale: float, batch: ForwardBatch) -> Tensor:
    """Each token sees only its positions in `indices`, [tokens, top_k], which are padded with -1 at the end.

    There is one KV head, whose values are its keys' first channels.
    """
    outputs = []
    for span in batch.spans():
        positions = torch.arange(span.positions.stop, device=q.device)
        keys = kv.keys.read(span.slot, positions)
        for block in span.split(SPARSE_QUERY_BLOCK):
            queries = q[block.tokens].transpose(0, 1).float()
            mask = _mask_of(indices[block.tokens], len(positions))
            attended = unfused_attention(queries, keys, keys[..., : kv.values.dim], mask, positions, Scoring(scale))
            outputs.append(attended.transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


def attention_by_sequence(
    q: Tensor,
    kv: KV,
    window: AttentionWindow,
    scoring: Scoring,
    batch: ForwardBatch,
    staged: KV | None = None,
    compressed: CompressedView | None = None,
    *,
    sdpa_dtype: torch.dtype = torch.float32,
    repeat_kv_with_mask: bool = False,  # for a device whose fused kernels may refuse a mask together with GQA
) -> Tensor:
    options = batch.options
    uses_sdpa = options.fused and scoring.fits_sdpa
    may_omit_mask = uses_sdpa and options.implicit_mask and not compressed

    def attend(span: SequenceSpan, keys: Tensor, values: Tensor, first_key: int) -> Tensor:
        """[heads, queries, dim]"""
        queries = q[span.tokens].transpose(0, 1).float()
        seen = range(first_key, span.positions.stop)
        keys = keys[:, : len(seen)]
        values = values[:, : len(seen)]
        if may_omit_mask and _is_causal(span.positions, seen, window):
            return _sdpa(queries, keys, values, None, scoring.scale, sdpa_dtype, repeat_kv_with_mask)
        key_positions = torch.arange(seen.start, seen.stop, device=q.device)
        mask = _visibility(span.positions, key_positions, window)
        if compressed:
            entries, visible = _read_compressed(compressed, span)
            keys = torch.cat([keys, entries], dim=1)
            values = torch.cat([values, entries], dim=1)
            mask = torch.cat([mask, visible], dim=1)
        if uses_sdpa:
            return _sdpa(queries, keys, values, mask, scoring.scale, sdpa_dtype, repeat_kv_with_mask)
        return unfused_attention(queries, keys, values, mask, key_positions, scoring)

    outputs = []
    for span in batch.spans():
        first_key = window.first_visible(span.positions.start)
        keys, values = _read_visible(kv, staged, span, first_key)
        if scoring.key_bias:
            keys = keys + scoring.key_bias.at(torch.arange(first_key, span.positions.stop, device=q.device))
        for block in span.split(options.query_block or len(span.positions)):
            outputs.append(attend(block, keys, values, first_key).transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


def unfused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, key_positions: Tensor, scoring: Scoring) -> Tensor:
    """Materializes the scores, and so takes any scoring.

    q and the result are [..., heads, queries, dim], and k and v [..., kv heads, keys, dim]. `mask`, true where
    visible, and `key_positions` broadcast to [..., heads, queries, keys].
    """
    *leading, heads, queries, _ = q.shape
    by_kv_head = (*k.shape[:-2], heads // k.shape[-3] * queries, -1)  # A KV head's queries are rows of one matmul.
    scores = (q.reshape(by_kv_head) @ k.mT).view(*leading, heads, queries, -1)
    if scoring.alibi_slopes is not None:
        scores = scores + scoring.alibi_slopes.bfloat16()[:, None, None] * key_positions.bfloat16()
    scores = scores * scoring.scale
    if scoring.softcap:
        scores = soft_cap(scores, scoring.softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks[:, None, None].expand(*leading, heads, queries, 1)], dim=-1)
    weights = scores.softmax(-1)[..., : k.shape[-2]]
    return (weights.reshape(by_kv_head) @ v).view(*leading, heads, queries, -1)


def _sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dtype: torch.dtype, repeat_kv_with_mask: bool
) -> Tensor:
    """[heads, queries, dim]. Without a mask it is causal."""
    q, k, v = (part.to(dtype) for part in (q, k, v))
    if mask is not None and repeat_kv_with_mask:
        k, v = (part[:, None].repeat(1, len(q) // len(part), 1, 1).flatten(0, 1) for part in (k, v))
    is_causal = mask is None and q.shape[1] > 1
    return scaled_dot_product_attention(
        q[None], k[None], v[None], mask, is_causal=is_causal, scale=scale, enable_gqa=len(q) != len(k)
    )[0]


def _read_visible(kv: KV, staged: KV | None, span: SequenceSpan, first: int) -> tuple[Tensor, Tensor]:
    """Keys and values from position `first` to the span's end, each [kv heads, length, dim]."""
    device = kv.keys.data.device
    positions = torch.arange(first, span.positions.start if staged else span.positions.stop, device=device)
    keys = kv.keys.read(span.slot, positions)
    values = kv.values.read(span.slot, positions)
    if staged:
        tokens = torch.arange(span.tokens.start, span.tokens.stop, device=device)
        keys = torch.cat([keys, staged.keys.read(0, tokens)], dim=1)
        values = torch.cat([values, staged.values.read(0, tokens)], dim=1)
    return keys, values


def _read_compressed(compressed: CompressedView, span: SequenceSpan) -> tuple[Tensor, Tensor]:
    """The slot's finished entries, [1, count, dim], and which of them each query sees, [queries, count]."""
    kv = compressed.kv
    positions = span.positions
    device = kv.pending.device
    finished = torch.arange(positions.stop // kv.ratio, device=device)
    if compressed.indices is None:
        lengths = torch.arange(positions.start + 1, positions.stop + 1, device=device)
        visible = finished < lengths[:, None] // kv.ratio
    else:
        visible = _mask_of(compressed.indices[span.tokens], len(finished))
    return kv.entries.read(span.slot, finished), visible


def _mask_of(indices: Tensor, num_keys: int) -> Tensor:
    """[queries, keys]. It is built shifted by one, so that column 0 takes the indices of -1."""
    picked = torch.zeros(len(indices), 1 + num_keys, dtype=torch.bool, device=indices.device)
    return picked.scatter_(1, 1 + indices.long(), True)[:, 1:]


def _is_causal(queries: range, keys: range, window: AttentionWindow) -> bool:
    """Whether SDPA needs no mask: one query that sees every key, or a square lower triangle."""
    return window.first_visible(queries[-1]) == keys.start and len(queries) in (1, len(keys))


def _visibility(queries: range, key_positions: Tensor, window: AttentionWindow) -> Tensor:
    """[queries, keys]"""
    query_positions = torch.arange(queries.start, queries.stop, device=key_positions.device)[:, None]
    return (key_positions <= query_positions) & (key_positions >= window.first_visible(query_positions))
