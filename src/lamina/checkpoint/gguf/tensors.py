"""A GGUF model's tensors, under transformers' names."""

import math
from collections import Counter
from collections.abc import Callable

import gguf
import torch
from transformers import PreTrainedConfig

from lamina.checkpoint.gguf.blocks import BLOCK_TYPES
from lamina.checkpoint.gguf.files import GgufModel
from lamina.checkpoint.gguf.rows import PLAIN_TYPES, named_rows
from lamina.checkpoint.lazy import LazyTensor
from lamina.checkpoint.source import MatrixView
from lamina.checkpoint.weight_files import NamedTensors
from lamina.errors import CheckpointError, notice
from lamina.quant import int8

MB = 10**6


class GgufTensors(NamedTensors):
    keeps_dtypes = True

    def __init__(self, model: GgufModel, config: PreTrainedConfig, is_exact: bool) -> None:
        """A type that has no kernel becomes floats if `is_exact`, and otherwise int8."""
        self._is_exact = is_exact
        self._rows = dict(named_rows(model, config))
        super().__init__(model.name, {name: rows.stored(name) for name, rows in self._rows.items()})
        self._types = {info.type for _, info in model.tensors.values()}

    @property
    def dtype(self) -> torch.dtype:
        types = self._types
        if types <= {"F32", "I32"}:
            return torch.float32
        return torch.float16 if "F16" in types and "BF16" not in types else torch.bfloat16

    def open_matrix(self, name: str, view: MatrixView) -> LazyTensor:
        # GPT-2's matrices are not transposed here. And a matrix for each head may be stored as one tensor.
        stored = self.find(name)
        if stored.shape[-1] != view.columns or math.prod(stored.shape[:-1]) != view.rows or stored.dtype == torch.int32:
            raise self.mismatch(
                f"has {name} as {list(stored.shape)}, but its config implies {[view.rows, view.columns]}"
            )
        rows = self._rows[name]
        matrix = rows.lazy(name.removesuffix(".weight"))
        return matrix if self._is_exact or _has_kernel(rows.info.type) else matrix.to(int8.SCHEME)

    def rename(self, rename: Callable[[str], str]) -> None:
        super().rename(rename)
        self._rows = {rename(name): rows for name, rows in self._rows.items()}

    def mismatch(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.name} {problem}; convert the model to GGUF again, or download it again")


def check_other_types(model: GgufModel, is_exact: bool) -> None:
    """Those without a kernel get a notice, or an error if the gguf package cannot read them either."""
    others = [info for _, info in model.tensors.values() if not _has_kernel(info.type)]
    counts = Counter(info.type for info in others)
    for kind in counts:
        block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
        try:
            gguf.dequantize(torch.zeros(1, block_bytes, dtype=torch.uint8).numpy(), gguf.GGMLQuantizationType[kind])
        except NotImplementedError:
            raise CheckpointError(f"{model.name} has tensors in {kind}, which cannot be read; use Q4_K_M") from None
    if others:
        wider, size = ("float32", 4) if is_exact else ("int8", 1 + 4 / 128)
        widened_bytes = size * sum(math.prod(info.shape) for info in others)
        notice(
            f"{model.name} has {len(others)} tensors in {', '.join(counts)}, for which there is no kernel. "
            f"They load slowly, by default as {wider}: {widened_bytes / MB:,.1f} MB "
            f"in place of {sum(info.nbytes for info in others) / MB:,.1f} MB"
        )


def _has_kernel(kind: str) -> bool:
    return kind in BLOCK_TYPES or kind in PLAIN_TYPES
