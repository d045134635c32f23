"""A checkpoint's tensors, across all its shards, checked against what the config implies."""

import bisect
import math
import re
from collections import Counter
from collections.abc import Callable

import torch

from lamina.checkpoint import fp8
from lamina.checkpoint.hub import Location
from lamina.checkpoint.lazy import LazyTensor
from lamina.checkpoint.readers import FLOAT_DTYPES, INTEGER_DTYPES, list_tensors
from lamina.checkpoint.source import Indices, MatrixView, Normal, StoredTensor, TensorSource
from lamina.errors import CheckpointError
from lamina.quant.fp8 import FP8

# The masks and frequencies that old checkpoints store, and the scales that are read with fp8 weights.
DERIVED_TENSORS = re.compile(r"\.(attn\.(masked_)?bias|inv_freq)$|(weight|proj)_scale(_inv)?$|\.scale$")


class Checkpoint(TensorSource):
    def __init__(self, location: Location, fp8_block: tuple[int, int] = fp8.DEFAULT_BLOCK) -> None:
        files = location.weight_files()
        if not files:
            raise CheckpointError(
                f"{location.name} has no model.safetensors or pytorch_model.bin; "
                "add its weights, or set weights to random"
            )
        self._name = location.name
        self._fp8_block = fp8_block
        self._fp8: dict[str, fp8.Fp8Tensor] = {}
        self._used: set[str] = set()
        self._set_tensors({name: stored for file in files for name, stored in list_tensors(file).items()})

    @property
    def dtype(self) -> torch.dtype:
        counts: Counter[torch.dtype] = Counter({torch.float32: 0})
        for stored in self._tensors.values():
            if stored.dtype in FLOAT_DTYPES.values():
                counts[stored.dtype] += math.prod(stored.shape)
        return counts.most_common(1)[0][0]

    def open(self, name: str, shape: tuple[int, ...], content: Normal | Indices) -> StoredTensor:
        self._used.add(name)
        stored = self._tensors.get(name)
        if stored is None:
            raise self._mismatch(f"lacks the tensor {name}")
        if stored.shape != shape:
            raise self._mismatch(f"has {name} as {list(stored.shape)}, but its config implies {list(shape)}")
        if isinstance(content, Indices):
            if not _holds_indices(stored, content.limit):
                raise self._mismatch(f"has values in {name} that are not integers from 0 to {content.limit - 1}")
        elif stored.dtype == FP8 and len(shape) > 1:
            return StoredTensor(shape, torch.float32, self._with_scales(name).dequantize)
        elif stored.dtype not in FLOAT_DTYPES.values():
            raise self._mismatch(f"has {name} as {stored.dtype}, not as 16- or 32-bit floats")
        return stored

    def open_matrix(self, name: str, view: MatrixView) -> LazyTensor:
        floats = super().open_matrix(name, view)
        return self._fp8[name].as_codes(floats, view) if name in self._fp8 else floats

    def has_prefix(self, prefix: str) -> bool:
        index = bisect.bisect_left(self._sorted_names, prefix)
        return index < len(self._sorted_names) and self._sorted_names[index].startswith(prefix)

    def rename(self, rename: Callable[[str], str]) -> None:
        self._set_tensors({rename(name): stored for name, stored in self._tensors.items()})

    def skip(self, is_skipped: Callable[[str], bool]) -> None:
        self._used.update(filter(is_skipped, self.names))

    def unused_names(self) -> list[str]:
        return [name for name in self._sorted_names if name not in self._used and not DERIVED_TENSORS.search(name)]

    def _set_tensors(self, tensors: dict[str, StoredTensor]) -> None:
        self._tensors = tensors
        self._sorted_names = sorted(tensors)
        self.names = tensors.keys()

    def _with_scales(self, name: str) -> fp8.Fp8Tensor:
        if name not in self._fp8:
            found = fp8.find_scales(name, self._tensors, self._fp8_block)
            if found is None:
                raise self._mismatch(f"has {name} in fp8, without scales that fit it")
            self._fp8[name] = found
        return self._fp8[name]

    def _mismatch(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._name} {problem}; check that config.json belongs to these weights")


def _holds_indices(stored: StoredTensor, limit: int) -> bool:
    if stored.dtype not in INTEGER_DTYPES.values():
        return False
    indices = stored.read(slice(None))
    return int(indices.min()) >= 0 and int(indices.max()) < limit
