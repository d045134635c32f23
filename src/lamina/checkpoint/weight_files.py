"""A checkpoint's tensors, across all its shards, checked against what the config implies."""

import bisect
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping

import torch

from lamina.checkpoint.hub import Location
from lamina.checkpoint.lazy import LazyTensor
from lamina.checkpoint.quantized import PACKED_NAMES, open_quantized
from lamina.checkpoint.quantized.config import QuantizationConfig
from lamina.checkpoint.quantized.module import StoredModule
from lamina.checkpoint.readers import FLOAT_DTYPES, INTEGER_DTYPES, list_tensors
from lamina.checkpoint.source import Indices, MatrixView, Normal, StoredTensor, TensorSource
from lamina.errors import CheckpointError

# The masks and frequencies that old checkpoints store; what is read with a quantized weight; and the scales of
# activations and of the cache, which Lamina does not use.
DERIVED_TENSORS = re.compile(
    r"\.(attn\.(masked_)?bias|inv_freq|qweight|qzeros|scales?|g_idx|weight_(packed|shape|g_idx))$"
    r"|(weight|proj|input|output|\.[qkv])(_global)?_(scale(_inv|_2|_ub)?|zero_point)$|_proj_(blocks|scales)$"
)


class NamedTensors(TensorSource):
    """Tensors in files, which remember whether the model has asked for them."""

    def __init__(self, name: str, tensors: dict[str, StoredTensor]) -> None:
        self.name = name
        self._used: set[str] = set()
        self._set_tensors(tensors)

    @property
    def tensors(self) -> Mapping[str, StoredTensor]:
        return self._tensors

    def find(self, name: str) -> StoredTensor:
        self._used.add(name)
        if name not in self._tensors:
            raise self.mismatch(f"lacks the tensor {name}")
        return self._tensors[name]

    def open(self, name: str, shape: tuple[int, ...], content: Normal | Indices) -> StoredTensor:
        stored = self.find(name)
        if stored.shape != shape:
            raise self.mismatch(f"has {name} as {list(stored.shape)}, but its config implies {list(shape)}")
        if isinstance(content, Indices):
            if not _holds_indices(stored, content.limit):
                raise self.mismatch(f"has values in {name} that are not integers from 0 to {content.limit - 1}")
        elif stored.dtype not in FLOAT_DTYPES.values():
            raise self.mismatch(f"has {name} as {stored.dtype}, not as 16- or 32-bit floats")
        return stored

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self._tensors[name].shape if name in self._tensors else None

    def has_prefix(self, prefix: str) -> bool:
        index = bisect.bisect_left(self._sorted_names, prefix)
        return index < len(self._sorted_names) and self._sorted_names[index].startswith(prefix)

    def rename(self, rename: Callable[[str], str]) -> None:
        self._set_tensors({rename(name): stored for name, stored in self._tensors.items()})

    def skip(self, is_skipped: Callable[[str], bool]) -> None:
        self._used.update(filter(is_skipped, self.names))

    def unused_names(self) -> list[str]:
        return [name for name in self._sorted_names if name not in self._used and not DERIVED_TENSORS.search(name)]

    def mismatch(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.name} {problem}; check that config.json belongs to these weights")

    def _set_tensors(self, tensors: dict[str, StoredTensor]) -> None:
        self._tensors = tensors
        self._sorted_names = sorted(tensors)
        self.names = {
            *tensors,
            *(f"{name.rpartition('.')[0]}.weight" for name in tensors if name.endswith(PACKED_NAMES)),
        }


class Checkpoint(NamedTensors):
    def __init__(self, location: Location, quantization: QuantizationConfig) -> None:
        files = location.weight_files()
        if not files:
            raise CheckpointError(
                f"{location.name} has no model.safetensors or pytorch_model.bin; "
                "add its weights, or set weights to random"
            )
        super().__init__(location.name, {name: stored for file in files for name, stored in list_tensors(file).items()})
        self._quantization = quantization
        if scaled := next((name for name in self._tensors if name.endswith(".act.scales")), None):
            raise CheckpointError(
                f"{self.name} has {scaled}, by which AWQ divides an activation, and Lamina cannot apply it; "
                "use a GPTQ or GGUF checkpoint of this model"
            )

    @property
    def dtype(self) -> torch.dtype:
        counts: Counter[torch.dtype] = Counter({torch.float32: 0})
        for name, stored in self._tensors.items():
            if stored.dtype in FLOAT_DTYPES.values() and not DERIVED_TENSORS.search(name):
                counts[stored.dtype] += math.prod(stored.shape)
        return counts.most_common(1)[0][0]

    def open_matrix(self, name: str, view: MatrixView) -> LazyTensor:
        module = StoredModule(name, view, self._tensors, self._quantization, self.mismatch)
        quantized = open_quantized(module)
        if quantized is None:
            return super().open_matrix(name, view)
        self._used.add(name)
        if module.has("qweight") and module.has("bias") and not self._tensors[module.full_name("bias")].read(...).any():
            self._used.add(module.full_name("bias"))  # AutoGPTQ wrote one for every module.
        return quantized


def _holds_indices(stored: StoredTensor, limit: int) -> bool:
    if stored.dtype not in INTEGER_DTYPES.values():
        return False
    indices = stored.read(slice(None))
    return int(indices.min()) >= 0 and int(indices.max()) < limit
