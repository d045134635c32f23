"""DeepSeek-V4's compressed KV: pooling tokens into entries, and the indexer that picks which ones a query sees."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lamina.ops.batch import ForwardBatch
from lamina.ops.kv import KVTensor
from lamina.ops.norm import norm
from lamina.ops.op import Op
from lamina.ops.rope import Rotation, rope, rope_angles


@dataclass(frozen=True)
class CompressedKV:
    """Entry i of a slot stands for the `ratio` tokens from i * ratio, and exists once the last of those has come."""

    ratio: int
    overlap: bool  # An entry also pools the previous entry's tokens, through the first half of each one's channels.
    entries: KVTensor  # of one head
    pending: Tensor  # [slots, capacity, 2 * spans * dim]: a ring of the tokens that are still to be pooled

    @property
    def spans_per_entry(self) -> int:
        """How many spans of `ratio` tokens an entry pools."""
        return 2 if self.overlap else 1


@dataclass(frozen=True)
class CompressorWeights:
    position_bias: Tensor  # [ratio, spans * dim], added to the gates
    norm_weight: Tensor
    eps: float
    inv_freq: Tensor  # An entry's last channels are rotated, by the position of its first token.
    rope_scale: float


@dataclass(frozen=True)
class CompressedView:
    """The entries that attention sees beside its sliding window."""

    kv: CompressedKV
    indices: Tensor | None = None  # int32 [tokens, top_k], where -1 is none. Without it, every entry is seen.

    def first_tokens(self, count: int) -> "CompressedView":
        if self.indices is None:
            return self
        return replace(self, indices=self.indices[:count])


@Op
def compress(x: Tensor, weights: CompressorWeights, kv: CompressedKV, batch: ForwardBatch) -> tuple[()]:
    """Takes each token's values and then gates, [tokens, 2 * spans * dim], and stores the entries they finish."""
    ratio = kv.ratio
    capacity = kv.pending.shape[1]
    for span in batch.spans():
        start = span.positions.start
        stop = span.positions.stop
        new = x[span.tokens].float()
        finished = torch.arange(start // ratio, stop // ratio, device=x.device)
        if len(finished):
            earlier = torch.arange((start // ratio - kv.overlap) * ratio, start, device=x.device)
            past = torch.where(earlier[:, None] >= 0, kv.pending[span.slot, earlier % capacity], 0)
            tokens = torch.cat([past, new])[: (len(finished) + kv.overlap) * ratio]
            by_entry = tokens.unfold(0, kv.spans_per_entry * ratio, ratio).mT
            kv.entries.write(span.slot, finished, pool_entries(by_entry, finished, weights, kv).transpose(0, 1))
        kept = torch.arange(max(start, stop - capacity), stop, device=x.device)
        kv.pending[span.slot, kept % capacity] = new[-len(kept) :]
    return ()


def pool_entries(tokens: Tensor, indices: Tensor, weights: CompressorWeights, kv: CompressedKV) -> Tensor:
    """From [entries, spans * ratio, 2 * spans * dim] to the entries with these indices, [entries, 1, dim]."""
    values, gates = tokens.chunk(2, dim=2)
    gates = gates + weights.position_bias.repeat(kv.spans_per_entry, 1)
    if kv.overlap:
        ratio = kv.ratio
        dim = kv.entries.dim
        previous_gates = gates[:, :ratio, :dim].masked_fill(indices[:, None, None] == 0, -torch.inf)
        gates = torch.cat([previous_gates, gates[:, ratio:, dim:]], dim=1)
        values = torch.cat([values[:, :ratio, :dim], values[:, ratio:, dim:]], dim=1)
    pooled = (values * gates.softmax(1)).sum(1, keepdim=True)
    entries = norm(pooled, weights.norm_weight, None, weights.eps, subtract_mean=False)
    cos_sin = rope_angles(indices * kv.ratio, weights.inv_freq, weights.rope_scale)
    return rope(entries, Rotation(cos_sin, interleaved=True, offset=entries.shape[2] - 2 * cos_sin.shape[2]))


@Op
def indexer_topk(
    q: Tensor, head_weights: Tensor, keys: KVTensor, ratio: int, top_k: int, batch: ForwardBatch
) -> Tensor:
    """For each token, the finished entries with the highest sum over heads of weight * relu(query . key).

    An entry stands for `ratio` tokens.
    """
    indices = torch.full((len(q), top_k), -1, dtype=torch.int32, device=q.device)
    for span in batch.spans():
        tokens = span.tokens
        entries = keys.read(span.slot, torch.arange(span.positions.stop // ratio, device=q.device))[0]
        best = best_entries(q[tokens], head_weights[tokens], entries, batch.positions[tokens], ratio, top_k)
        indices[tokens, : best.shape[1]] = best
    return indices


def best_entries(q: Tensor, head_weights: Tensor, entries: Tensor, positions: Tensor, ratio: int, top_k: int) -> Tensor:
    """`entries` is [count, dim], or [tokens, count, dim]. Of equal scores, the earlier entry wins."""
    scores = ((q.float() @ entries.mT).relu() * head_weights.float()[:, :, None]).sum(1)
    unfinished = torch.arange(scores.shape[1], device=q.device) >= (positions[:, None] + 1) // ratio
    best = scores.masked_fill(unfinished, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :top_k]
    return best.masked_fill(unfinished.gather(1, best), -1).int()
