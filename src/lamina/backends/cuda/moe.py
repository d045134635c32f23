"""MoE on a GPU: tokens are sorted by expert for a grouped GEMM, and the host never learns the routing."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina import ops
from lamina.backends.reference.weight import RowMajorWeight
from lamina.quant import Unquantized
from lamina.utils.numbers import ceil_div

if TYPE_CHECKING:
    from lamina.backends.cuda.backend import CudaBackend

GROUPED_MM_GENERATIONS = (9, 10)  # of compute capability. Elsewhere PyTorch loops over the experts on the host.


def grouped_experts(
    backend: "CudaBackend",
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    moe: ops.Experts,
    residual: Tensor | None = None,
) -> Tensor:
    tokens, top_k = topk_ids.shape
    num_local = len(moe.local)
    local_ids = topk_ids.flatten().long() - moe.local.start
    local_ids = torch.where((local_ids >= 0) & (local_ids < num_local), local_ids, num_local)
    sorted_ids, order = local_ids.sort(stable=True)  # The choices of other ranks' experts come last.
    ends = torch.searchsorted(sorted_ids, torch.arange(num_local, device=x.device), right=True)

    matmul: Callable[[Tensor, ops.PackedWeight], Tensor]
    if backend.gpu.capability[0] in GROUPED_MM_GENERATIONS and all(map(_fits_grouped_mm, (moe.gate_up, moe.down))):
        matmul = partial(_grouped_matmul, ends.int())
    else:
        matmul = _BlockedMatmul(sorted_ids, ends, backend.weight_dtype)
    matrices = sorted_ids.clamp(max=num_local - 1)
    y = moe.mlp(x[order // top_k], topk_weights.flatten()[order, None], matrices, matmul)
    y = torch.where(sorted_ids[:, None] < num_local, y, 0)
    # Unsorted and then summed, without atomics, so that runs repeat exactly.
    y = torch.empty_like(y).index_copy_(0, order, y).view(tokens, top_k, -1).sum(1)
    return y if residual is None else y + residual


def _fits_grouped_mm(weight: ops.PackedWeight) -> bool:
    return weight.scheme == Unquantized(dtype=torch.bfloat16) and weight.in_features % 8 == 0


def _grouped_matmul(ends: Tensor, rows: Tensor, weight: ops.PackedWeight) -> Tensor:
    matrices = weight.dequantize(dtype=torch.bfloat16).unflatten(0, (len(ends), -1))
    padded = pad(rows, (0, 0, 0, 1)).bfloat16()  # The last expert's rows must end before the tensor does.
    return torch.nn.functional.grouped_mm(padded, matrices.mT, offs=ends)[:-1].to(rows.dtype)


class _BlockedMatmul:
    """For any GPU and scheme. Each expert's rows are padded to whole blocks, for a batched matmul of fixed shape."""

    def __init__(self, sorted_ids: Tensor, ends: Tensor, dtype: torch.dtype) -> None:
        device = ends.device
        num_rows = len(sorted_ids)
        num_experts = len(ends)
        block_size = ceil_div(num_rows, num_experts)
        max_blocks = min(num_rows, num_rows // block_size + num_experts)
        starts = pad(ends[:-1], (1, 0))
        blocks_per_expert = (ends - starts + block_size - 1) // block_size
        block_ends = blocks_per_expert.cumsum(0)
        shifts = (block_ends - blocks_per_expert) * block_size - starts  # from a row's sorted index to its padded one

        blocks = torch.arange(max_blocks, device=device)
        padded_indices = blocks[:, None] * block_size + torch.arange(block_size, device=device)
        row_shifts = shifts[sorted_ids.clamp(max=num_experts - 1)]
        # The clamps send padding, and the rows of other ranks' experts, to valid places whose results are not used.
        self._block_experts = torch.searchsorted(block_ends, blocks, right=True).clamp(max=num_experts - 1)
        self._block_rows = (padded_indices - shifts[self._block_experts, None]).clamp(max=num_rows - 1)
        self._result_rows = (torch.arange(num_rows, device=device) + row_shifts).clamp(max=padded_indices.numel() - 1)
        self._dtype = dtype

    def __call__(self, rows: Tensor, weight: ops.PackedWeight) -> Tensor:
        assert isinstance(weight, RowMajorWeight)
        at_once = max(1, weight.block_elements // (weight.out_features * weight.in_features))  # Bounds the gather.
        blocks = rows.to(self._dtype)[self._block_rows]
        results = [
            x @ weight.gather_matrices(experts, self._dtype).mT
            for x, experts in zip(blocks.split(at_once), self._block_experts.split(at_once), strict=True)
        ]
        return torch.cat(results).flatten(0, 1)[self._result_rows].to(rows.dtype)
