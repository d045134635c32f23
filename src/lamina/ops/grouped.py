"""Experts on a GPU: tokens are sorted by expert and multiplied in groups, and the host never learns the routing."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.ops.experts import Experts
from lamina.ops.matrix import PackedWeight

Product = Callable[[Tensor, PackedWeight], Tensor]  # from sorted rows to their own experts' outputs


def grouped_experts(
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
    bank: Experts,
    residual: Tensor | None = None,
    *,
    dtype: torch.dtype,
    has_grouped_mm: bool,
) -> Tensor:
    (tokens, hidden), top_k, count = x.shape, choices.shape[1], len(bank.held)
    own = choices.flatten().long() - bank.held.start
    owners, order = torch.where((own >= 0) & (own < count), own, count).sort(stable=True)  # Other ranks' come last.
    ends = torch.searchsorted(owners, torch.arange(count, device=x.device), right=True)
    fused = has_grouped_mm and all(m.dtype == torch.bfloat16 and m.inputs % 8 == 0 for m in (bank.up, bank.down))
    product: Product = partial(_fused, ends.int()) if fused else _Blocks(owners, ends, dtype)

    rows, gains = x[order // top_k], weights.flatten()[order, None]
    y = product(bank.gating(product(rows * gains if bank.weigh_input else rows, bank.up)), bank.down)[:, :hidden]
    y = torch.where(owners[:, None] < count, y if bank.weigh_input else y * gains, 0)
    y = torch.empty_like(y).index_copy_(0, order, y).view(tokens, top_k, hidden).sum(1)  # No atomics: runs repeat.
    return y if residual is None else y + residual


def _fused(ends: Tensor, rows: Tensor, matrix: PackedWeight) -> Tensor:
    spare = pad(rows, (0, 0, 0, 1)).to(matrix.dtype)  # The last group must end before the rows do.
    return torch.nn.functional.grouped_mm(spare, matrix.data.unflatten(0, (len(ends), -1)).mT, offs=ends)[:-1].float()


class _Blocks:
    """For any card and format: each expert's rows are padded to whole blocks, whose number has a fixed bound."""

    def __init__(self, owners: Tensor, ends: Tensor, dtype: torch.dtype) -> None:
        rows, self._experts, self._dtype = len(owners), len(ends), dtype
        size = -(-rows // self._experts)
        blocks = torch.arange(min(rows, rows // size + self._experts), device=ends.device)
        starts = pad(ends[:-1], (1, 0))
        counts = (ends - starts + size - 1) // size
        block_ends = counts.cumsum(0)
        shifts = (block_ends - counts) * size - starts  # by expert: from a row's sorted place to its padded one
        self._owners = torch.searchsorted(block_ends, blocks, right=True).clamp(max=self._experts - 1)
        padded = blocks[:, None] * size + torch.arange(size, device=ends.device)
        self._sources = (padded - shifts[self._owners, None]).clamp(max=rows - 1)
        places = torch.arange(rows, device=ends.device) + shifts[owners.clamp(max=self._experts - 1)]
        self._places = places.clamp(max=padded.numel() - 1)

    def __call__(self, rows: Tensor, matrix: PackedWeight) -> Tensor:
        at_once = max(1, matrix.block_weights * self._experts // (matrix.outputs * matrix.inputs))
        parts = zip(rows.to(self._dtype)[self._sources].split(at_once), self._owners.split(at_once), strict=True)
        results = [x @ matrix.groups(self._experts, owners).to(self._dtype).mT for x, owners in parts]
        return torch.cat(results).flatten(0, 1)[self._places].float()
