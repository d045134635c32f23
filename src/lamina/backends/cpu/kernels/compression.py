"""DeepSeek-V4's KV compressor, and its indexer."""

import torch
from torch import Tensor

from lamina import ops
from lamina.backends.cpu import native
from lamina.backends.cpu.kernels.structs import batch_struct, heads_struct, kv_struct
from lamina.backends.cpu.tape import KERNELS, Tape


@KERNELS.register(ops.compress)
def compress(
    tape: Tape, x: Tensor, weights: ops.CompressorWeights, kv: ops.CompressedKV, batch: ops.ForwardBatch
) -> tuple[()]:
    num_slots, _, _, dim = kv.entries.data.shape
    if dim > native.lib.MAX_HEAD_DIM:
        return NotImplemented
    pairs = len(weights.inv_freq)
    pending_capacity = kv.pending.shape[1]
    native.check(2 * pairs <= dim and kv.ratio >= 1, "every rotated pair inside an entry")
    call = native.lib.Compress(
        x=tape.address(x, len(batch.slots), 2 * kv.spans_per_entry * dim, strided=1),
        x_stride=x.stride(0),
        batch=batch_struct(tape, batch, num_slots),
        ratio=kv.ratio,
        overlap=kv.overlap,
        position_bias=tape.address(weights.position_bias, kv.ratio, kv.spans_per_entry * dim),
        norm_weight=tape.address(weights.norm_weight, dim),
        eps=weights.eps,
        frequencies=tape.address(weights.inv_freq, pairs),
        pairs=pairs,
        rope_scale=weights.rope_scale,
        pending=tape.address(kv.pending, num_slots, pending_capacity, x.shape[1]),
        pending_capacity=pending_capacity,
        entries=kv_struct(tape, kv.entries),
    )
    tape.add(call)
    return ()


@KERNELS.register(ops.indexer_topk)
def indexer_topk(
    tape: Tape, q: Tensor, head_weights: Tensor, keys: ops.KVTensor, ratio: int, top_k: int, batch: ops.ForwardBatch
) -> Tensor:
    dim = keys.dim
    if dim > native.lib.MAX_HEAD_DIM:
        return NotImplemented
    tokens = len(batch.slots)
    heads = q.shape[1]
    native.check(top_k >= 1 and ratio >= 1, "an entry to pick")
    out = tape.empty(tokens, top_k, dtype=torch.int32)
    scores = tape.empty(tape.config.threads, keys.capacity)
    call = native.lib.IndexerTopK(
        queries=heads_struct(tape, q, tokens, heads, dim),
        weights=tape.address(head_weights, tokens, heads, strided=1),
        weight_stride=head_weights.stride(0),
        batch=batch_struct(tape, batch, keys.num_slots),
        entries=kv_struct(tape, keys),
        ratio=ratio,
        top_k=top_k,
        scores=scores.data_ptr(),
        out=out.data_ptr(),
    )
    tape.add(call)
    return out
