"""RoPE, the KV cache write, and attention."""

from typing import Any

import torch
from torch import Tensor

from lamina import ops
from lamina.backends.cpu import native
from lamina.backends.cpu.kernels.structs import batch_struct, heads_struct, kv_struct
from lamina.backends.cpu.tape import KERNELS, Tape

MAX_SPLIT_KV_TOKENS = 16  # A batch of more tokens has work for every thread without splitting along the keys.
ANY_SLOT = 2**31


@KERNELS.register(ops.rope_angles)
def rope_angles(tape: Tape, positions: Tensor, inv_freq: Tensor, scale: float, inverse: bool = False) -> Tensor:
    tokens = len(positions)
    pairs = inv_freq.shape[-1]
    is_shared = inv_freq.dim() == 1
    out = tape.empty(tokens, 2, pairs)
    call = native.lib.RopeAngles(
        positions=tape.address(positions, tokens, dtype=torch.int32),
        frequencies=tape.address(inv_freq, pairs) if is_shared else tape.address(inv_freq, tokens, pairs),
        tokens=tokens,
        frequency_stride=0 if is_shared else pairs,
        pairs=pairs,
        scale=scale,
        inverse=inverse,
        out=out.data_ptr(),
    )
    tape.add(call)
    return out


@KERNELS.register(ops.rope)
def rope(tape: Tape, x: Tensor, rotation: ops.Rotation | None) -> Tensor:
    out = tape.empty(*x.shape)
    tape.add(native.lib.RopeStore(**_rotate_into(tape, x, rotation, out), batch=native.lib.Batch(tokens=len(x))))
    return out


@KERNELS.register(ops.rope_store)
def rope_store(
    tape: Tape,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    rotation: ops.Rotation | None,
    kv: ops.KV,
    batch: ops.ForwardBatch,
) -> Tensor:
    _, kv_heads, _, key_dim = kv.keys.data.shape
    value_dim = kv.values.dim
    if max(key_dim, value_dim) > native.lib.MAX_HEAD_DIM:
        return NotImplemented
    tokens = len(batch.slots)
    _check_kv(kv, tokens)
    native.check(len(q) == tokens and q.shape[2] == key_dim, "queries shaped like the keys")
    out = tape.empty(*q.shape)
    call = native.lib.RopeStore(
        **_rotate_into(tape, q, rotation, out),
        keys=heads_struct(tape, k, tokens, kv_heads, key_dim),
        batch=batch_struct(tape, batch, ANY_SLOT if kv.is_staging else kv.keys.num_slots),
        key_cache=kv_struct(tape, kv.keys),
        value_cache=kv_struct(tape, kv.values),
        is_staging=kv.is_staging,
    )
    if v is not None:
        call.values = heads_struct(tape, v, tokens, kv_heads, value_dim)
    tape.add(call)
    return out


@KERNELS.register(ops.staging)
def staging(tape: Tape, like: ops.KV, tokens: int) -> ops.KV:
    return like.staging_buffer(tokens, lambda shape, dtype: tape.empty(*shape, dtype=dtype))


@KERNELS.register(ops.attention)
def attention(
    tape: Tape,
    q: Tensor,
    kv: ops.KV,
    window: ops.AttentionWindow,
    scoring: ops.Scoring,
    batch: ops.ForwardBatch,
    staged: ops.KV | None = None,
    compressed: ops.CompressedView | None = None,
) -> Tensor:
    num_slots = kv.keys.num_slots
    _, kv_heads, _, key_dim = kv.keys.data.shape
    value_dim = kv.values.dim
    if not (batch.options.fused and batch.options.implicit_mask) or max(key_dim, value_dim) > native.lib.MAX_HEAD_DIM:
        return NotImplemented
    tokens = len(batch.slots)
    heads = q.shape[1]
    call, out = _attention_call(tape, q, kv, scoring.scale, batch)
    call.window = window.sliding or 0
    call.chunk = window.chunk or 0
    call.softcap = scoring.softcap or 0.0
    call.alibi_slopes = tape.address(scoring.alibi_slopes, heads)
    call.sinks = tape.address(scoring.sinks, heads)
    # For split-KV: each thread's partial output, with its running maximum and sum.
    workspace = tape.empty(min(tokens, MAX_SPLIT_KV_TOKENS) * heads * tape.config.threads * (value_dim + 2))
    call.workspace = workspace.data_ptr()
    call.workspace_floats = len(workspace)
    if staged:
        _check_kv(staged, tokens)
        is_alike = _same_entries(staged.keys, kv.keys) and _same_entries(staged.values, kv.values)
        native.check(staged.is_staging and is_alike, "staged entries like the cache's")
        call.staged_keys = kv_struct(tape, staged.keys)
        call.staged_values = kv_struct(tape, staged.values)
    if compressed:
        entries = compressed.kv.entries
        is_alike = kv_heads == 1 and key_dim == value_dim == entries.dim and len(entries.data) == num_slots
        native.check(
            is_alike and compressed.kv.ratio >= 1 and not scoring.key_bias, "compressed entries like the cache's"
        )
        call.compressed = kv_struct(tape, entries)
        call.compress_ratio = compressed.kv.ratio
        if compressed.indices is not None:
            call.top_k = compressed.indices.shape[1]
            call.indices = tape.address(compressed.indices, tokens, call.top_k, dtype=torch.int32)
    if scoring.key_bias:
        call.key_bias = tape.address(scoring.key_bias.values, kv_heads, key_dim)
        call.frequencies = tape.address(scoring.key_bias.inv_freq, key_dim // 2)
    tape.add(call)
    return out


@KERNELS.register(ops.sparse_attention)
def sparse_attention(
    tape: Tape, q: Tensor, kv: ops.KV, indices: Tensor, scale: float, batch: ops.ForwardBatch
) -> Tensor:
    if kv.keys.dim > native.lib.MAX_HEAD_DIM:
        return NotImplemented
    native.check(kv.values_in_keys and kv.keys.num_heads == 1, "one KV head, with its values in its keys")
    call, out = _attention_call(tape, q, kv, scale, batch)
    call.compressed = kv_struct(tape, kv.keys)
    call.compress_ratio = 1
    call.only_compressed = True
    call.top_k = indices.shape[1]
    call.indices = tape.address(indices, len(q), call.top_k, dtype=torch.int32)
    tape.add(call)
    return out


def _attention_call(tape: Tape, q: Tensor, kv: ops.KV, scale: float, batch: ops.ForwardBatch) -> tuple[Any, Tensor]:
    """Plain causal attention, and its output."""
    tokens = len(batch.slots)
    heads = q.shape[1]
    _check_kv(kv, tokens)
    native.check(heads % kv.keys.num_heads == 0, "the same number of queries for each KV head")
    out = tape.empty(tokens, heads, kv.values.dim)
    call = native.lib.Attention(
        queries=heads_struct(tape, q, tokens, heads, kv.keys.dim),
        batch=batch_struct(tape, batch, kv.keys.num_slots),
        keys=kv_struct(tape, kv.keys),
        values=kv_struct(tape, kv.values),
        scale=scale,
        compute_type=native.lib.ComputeType[tape.config.compute_type],
        fast_exp=batch.options.fast_exp,
        batch_invariant=tape.config.batch_invariant,
        out=out.data_ptr(),
    )
    if batch.wanted is not None:
        call.wanted = tape.address(batch.wanted, len(batch.wanted), dtype=torch.int32)
        call.num_wanted = len(batch.wanted)
    return call, out


def _rotate_into(tape: Tape, q: Tensor, rotation: ops.Rotation | None, out: Tensor) -> dict[str, Any]:
    """The arguments of the RoPE kernel that rotate `q` into `out`."""
    tokens, heads, dim = q.shape
    arguments = {"queries": heads_struct(tape, q, tokens, heads, dim), "out": out.data_ptr()}
    if rotation is not None:
        pairs = rotation.cos_sin.shape[-1]
        native.check(0 <= rotation.offset <= dim - 2 * pairs, "every rotated pair inside a head")
        arguments["rotation"] = native.lib.Rotation(
            cos_sin=tape.address(rotation.cos_sin, tokens, 2, pairs),
            pairs=pairs,
            offset=rotation.offset,
            interleaved=rotation.interleaved,
        )
    return arguments


def _check_kv(kv: ops.KV, tokens: int) -> None:
    keys = kv.keys.data
    values = kv.values.data
    native.check(keys.shape[:3] == values.shape[:3] and keys.dtype == values.dtype, "keys and values alike")
    native.check((kv.keys.num_slots, kv.keys.capacity) == (kv.values.num_slots, kv.values.capacity), "one page table")
    native.check(not kv.is_staging or tokens <= kv.keys.capacity, "a staging entry for every token")


def _same_entries(a: ops.KVTensor, b: ops.KVTensor) -> bool:
    return (a.num_heads, a.dim, a.data.dtype) == (b.num_heads, b.dim, b.data.dtype)
