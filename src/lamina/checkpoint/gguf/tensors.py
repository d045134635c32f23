"""A GGUF model's tensors, under transformers' names and with llama.cpp's rearrangements undone."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lamina.checkpoint.gguf import names
from lamina.checkpoint.gguf.blocks import BLOCK_TYPES
from lamina.checkpoint.gguf.config import ROPE_FACTORS
from lamina.checkpoint.gguf.files import GgufModel, Part
from lamina.checkpoint.gguf.header import TensorInfo
from lamina.checkpoint.lazy import LazyTensor, checked
from lamina.checkpoint.readers import FLOAT_DTYPES, map_tensor
from lamina.checkpoint.source import MatrixView, StoredTensor
from lamina.checkpoint.weight_files import NamedTensors
from lamina.errors import CheckpointError, notice
from lamina.quant import int8

PLAIN_TYPES = FLOAT_DTYPES | {"I32": torch.int32}
MB = 10**6


@dataclass(frozen=True)
class Rows:
    """A tensor in the file, or some of its rows. Each element of a vector counts as a row."""

    part: Part
    info: TensorInfo
    shape: tuple[int, ...]
    first: int = 0
    order: Callable[[Tensor], Tensor] | None = None  # from indices of rows to those in the file
    shift: float = 0.0  # that the file has added to every value

    @property
    def columns(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    def read_bytes(self, start: int, stop: int) -> Tensor:
        assert self.part.path
        row_bytes = self.info.row_bytes * self.columns // self.info.shape[-1]
        shape = (math.prod(self.shape) // self.columns, row_bytes)
        rows = map_tensor(self.part.path, self.info.offset + self.first * row_bytes, shape, torch.uint8)
        return rows.index_select(0, self.order(torch.arange(start, stop))) if self.order else rows[start:stop]

    def lazy(self, name: str) -> LazyTensor:
        rows = math.prod(self.shape) // self.columns
        kind = self.info.type
        if kind in BLOCK_TYPES:
            block_type = BLOCK_TYPES[kind]
            read = checked(lambda start, stop: block_type.read(self.read_bytes(start, stop), self.columns), [name])
            return LazyTensor(rows, self.columns, block_type.scheme, read, names=(name,))
        return LazyTensor.of_floats(
            rows, self.columns, PLAIN_TYPES.get(kind, torch.float32), self._read_values, (name,)
        )

    def stored(self, name: str) -> StoredTensor:
        dtype = PLAIN_TYPES.get(self.info.type, torch.float32)
        return StoredTensor(self.shape, dtype, lambda index: self.lazy(name).read_floats().reshape(self.shape)[index])

    def _read_values(self, start: int, stop: int) -> Tensor:
        data = self.read_bytes(start, stop)
        if self.info.type not in PLAIN_TYPES:
            return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[self.info.type]))
        values = data.view(PLAIN_TYPES[self.info.type])
        return values.float() - self.shift if self.shift else values


class GgufTensors(NamedTensors):
    keeps_dtypes = True

    def __init__(self, model: GgufModel, config: PreTrainedConfig, is_exact: bool) -> None:
        """A type that has no kernel becomes floats if `is_exact`, and otherwise int8."""
        self._is_exact = is_exact
        self._rows = dict(_named_rows(model, config))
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


def _named_rows(model: GgufModel, config: PreTrainedConfig) -> Iterator[tuple[str, Rows]]:
    table = names.BY_MODEL_TYPE.get(config.model_type, names.LLAMA)
    if "blk.0.attn_norm_2.weight" in model.tensors and table is names.FALCON:
        table = names.FALCON_WITH_TWO_NORMS
    for stored_name, (part, info) in model.tensors.items():
        layer = names.layer_of(stored_name)
        # Layers past the last are for predicting several tokens, or have been cut off with num_layers.
        if stored_name == ROPE_FACTORS or (layer is not None and layer >= config.num_hidden_layers):
            continue
        name = names.own_name(stored_name, table)
        if name is None or (len(info.shape) == 1 and info.type not in PLAIN_TYPES):
            raise CheckpointError(
                f"{model.name} has the tensor {stored_name:.80} in {info.type}, which Lamina's {config.model_type} "
                "has no use for; use the model's safetensors checkpoint"
            )
        rows = Rows(part, info, info.shape, order=_row_order(name, info.shape[0], config))
        if table is names.GEMMA and name.endswith("norm.weight"):
            rows = replace(rows, shift=1.0)
        if ".experts." in name and len(info.shape) == 3:
            yield from _each_expert(name, rows, getattr(config, "num_local_experts", 0))
        else:
            yield name, rows


def _each_expert(name: str, rows: Rows, num_experts: int) -> Iterator[tuple[str, Rows]]:
    prefix, _, suffix = name.partition(".experts.")
    suffixes = ["gate_proj.weight", "up_proj.weight"] if suffix == "gate_up_proj.weight" else [suffix]
    count, height, columns = rows.shape
    height //= len(suffixes)
    for index in range(min(count, num_experts) * len(suffixes)):
        expert, place = divmod(index, len(suffixes))
        yield (
            f"{prefix}.experts.{expert}.{suffixes[place]}",
            replace(rows, shape=(height, columns), first=index * height),
        )


def _row_order(name: str, count: int, config: PreTrainedConfig) -> Callable[[Tensor], Tensor] | None:
    if config.model_type in ("llama", "mixtral") and (".q_proj." in name or ".k_proj." in name):
        # llama.cpp rotates adjacent channels, where transformers rotates a head's first half with its second.
        dim = config.head_dim
        return lambda rows: rows // dim * dim + rows % (dim // 2) * 2 + rows % dim // (dim // 2)
    if ".query_key_value." in name:
        # The file has all the queries, then the keys, then the values. Falcon has them by KV head.
        kv_heads = config.num_kv_heads
        dim = config.hidden_size // config.num_attention_heads

        def by_kv_head(rows: Tensor) -> Tensor:
            parts = torch.arange(count).split([config.hidden_size, kv_heads * dim, kv_heads * dim])
            return torch.cat([part.view(kv_heads, -1) for part in parts], dim=1).flatten()[rows]

        return by_kv_head
    return None
