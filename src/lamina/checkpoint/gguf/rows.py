"""Where each of a model's tensors lies in a GGUF, and how to undo llama.cpp's rearrangements of it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lamina.checkpoint.gguf import names
from lamina.checkpoint.gguf.blocks import BLOCK_TYPES
from lamina.checkpoint.gguf.files import GgufModel, Part
from lamina.checkpoint.gguf.header import TensorInfo
from lamina.checkpoint.gguf.metadata import LONG_FACTORS, ROPE_FACTORS, SHORT_FACTORS
from lamina.checkpoint.lazy import LazyTensor, checked
from lamina.checkpoint.readers import FLOAT_DTYPES, map_tensor
from lamina.checkpoint.source import StoredTensor
from lamina.errors import CheckpointError

PLAIN_TYPES = FLOAT_DTYPES | {"I32": torch.int32}
EXPERT_COUNTS = ("num_local_experts", "num_experts")


@dataclass(frozen=True)
class Rows:
    """A tensor in the file, or some of its rows. Each element of a vector counts as a row."""

    part: Part
    info: TensorInfo
    shape: tuple[int, ...]
    first: int = 0
    order: Callable[[Tensor], Tensor] | None = None  # from indices of rows to those in the file
    column_order: Tensor | None = None  # which column each one in the file is
    convert: Callable[[Tensor], Tensor] | None = None  # from the file's values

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
            order = None if self.column_order is None else self.column_order[None]
            return LazyTensor(rows, self.columns, block_type.scheme, read, names=(name,), column_order=order)
        return LazyTensor.of_floats(
            rows, self.columns, PLAIN_TYPES.get(kind, torch.float32), self._read_values, (name,)
        )

    def stored(self, name: str) -> StoredTensor:
        dtype = PLAIN_TYPES.get(self.info.type, torch.float32)
        return StoredTensor(self.shape, dtype, lambda index: self.lazy(name).read_floats().reshape(self.shape)[index])

    def _read_values(self, start: int, stop: int) -> Tensor:
        data = self.read_bytes(start, stop)
        if self.info.type in PLAIN_TYPES:
            values = data.view(PLAIN_TYPES[self.info.type])
        else:
            values = torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[self.info.type]))
        if self.column_order is not None:
            values = values[:, self.column_order.argsort()]
        return self.convert(values.float()) if self.convert else values


def named_rows(model: GgufModel, config: PreTrainedConfig) -> Iterator[tuple[str, Rows]]:
    table = names.BY_MODEL_TYPE.get(config.model_type, names.LLAMA)
    if "blk.0.attn_norm_2.weight" in model.tensors and table is names.FALCON:
        table = names.FALCON_WITH_TWO_NORMS
    for stored_name, (part, info) in model.tensors.items():
        layer = names.layer_of(stored_name)
        # Layers past the last are for predicting several tokens, or have been cut off with num_layers.
        if stored_name in (ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS) or (layer or 0) >= config.num_hidden_layers:
            continue
        name = names.own_name(stored_name, table)
        if name is None or (len(info.shape) == 1 and info.type not in PLAIN_TYPES):
            raise CheckpointError(
                f"{model.name} has the tensor {stored_name:.80} in {info.type}, which Lamina's {config.model_type} "
                "has no use for; use the model's safetensors checkpoint"
            )
        rows = Rows(part, info, _shape(name, info), order=_row_order(name, info.shape[0], config))
        if table in (names.GEMMA, names.QWEN35) and name.endswith("norm.weight") and ".linear_attn." not in name:
            rows = replace(rows, convert=lambda weight: weight - 1)
        if name.endswith(".A_log"):
            rows = replace(rows, convert=lambda negative_rate: (-negative_rate).log())
        if ".experts." in name and len(info.shape) == 3:
            count = next((getattr(config, field) for field in EXPERT_COUNTS if hasattr(config, field)), 0)
            yield from _each_expert(name, rows, count)
        elif ".linear_attn." in name and config.model_type != "qwen3_next":
            yield from _delta_net_rows(name, rows, config)
        else:
            yield name, rows


def _shape(name: str, info: TensorInfo) -> tuple[int, ...]:
    """llama.cpp adds dimensions to some small tensors, and drops some."""
    if info.type not in PLAIN_TYPES:
        return info.shape
    if name.endswith(("conv1d.weight", ".conv.conv.weight")):
        return math.prod(info.shape[:-1]), 1, info.shape[-1]
    if name.endswith((".A_log", ".D", ".mixer.norm.weight")):
        return (math.prod(info.shape),)
    return (1, math.prod(info.shape)) if name.endswith("shared_expert_gate.weight") else info.shape


def _delta_net_rows(name: str, rows: Rows, config: PreTrainedConfig) -> Iterator[tuple[str, Rows]]:
    """In Qwen3.5 adjacent value heads share a key head. The file has each key head's first, then its second..."""
    key_heads = config.linear_num_key_heads
    heads = config.linear_num_value_heads
    dim = config.linear_value_head_dim
    layer, _, tensor = name.partition(".linear_attn.")
    module = tensor.partition(".")[0]
    qkv_size = 2 * key_heads * config.linear_key_head_dim + heads * dim
    # For each: its rows, and how many each value head has at the end of those.
    sizes = {"in_proj_qkv": (qkv_size, dim), "conv1d": (qkv_size, dim), "in_proj_z": (heads * dim, dim)}
    sizes |= dict.fromkeys(["in_proj_b", "in_proj_a", "A_log", "dt_bias"], (heads, 1))

    def places_in_file(count: int, size: int) -> Tensor:
        first = count - heads * size
        tiled = torch.arange(first, count).view(-1, key_heads, size)
        return torch.cat([torch.arange(first), tiled.transpose(0, 1).flatten()])

    if "+" in module:
        above, _, suffix = module.partition("+")
        split = min(sizes[above][0], rows.shape[0])
        below = replace(rows, shape=(rows.shape[0] - split, rows.columns), first=split)
        yield from _delta_net_rows(
            f"{layer}.linear_attn.{above}.weight", replace(rows, shape=(split, rows.columns)), config
        )
        yield from _delta_net_rows(f"{layer}.linear_attn.in_proj_{suffix}.weight", below, config)
    elif heads == key_heads or heads % key_heads:  # The model refuses the second, as it does a wrong shape.
        yield name, rows
    elif module == "out_proj" and rows.columns == heads * dim:
        yield name, replace(rows, column_order=places_in_file(rows.columns, dim).argsort())
    elif module in sizes and rows.shape[0] == sizes[module][0]:
        yield name, replace(rows, order=places_in_file(*sizes[module]).__getitem__)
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
    if config.model_type in ("llama", "mixtral", "smollm3") and (".q_proj." in name or ".k_proj." in name):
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
