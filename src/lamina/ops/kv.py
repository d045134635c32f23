"""Keys and values as the ops see them: in pages or in a ring for each sequence; and how far back a query looks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from lamina.errors import CheckpointError
from lamina.ops.kv_formats import SCALE_DTYPE, dequantize_kv, indexable, is_quantized, quantize_kv
from lamina.ops.op import Op

Position = TypeVar("Position", int, Tensor)


@dataclass(frozen=True)
class AttentionWindow:
    """Which tokens a query sees: all up to itself, the last `sliding` of those, or those of its own `chunk`."""

    sliding: int | None = None
    chunk: int | None = None

    def __post_init__(self) -> None:
        if any(size is not None and size < 1 for size in (self.sliding, self.chunk)):
            raise CheckpointError("the config has a sliding window or an attention chunk below 1; correct it")

    @property
    def max_keys(self) -> int | None:
        return self.sliding or self.chunk

    def first_visible(self, position: Position) -> Position:
        if self.chunk:
            return position - position % self.chunk
        if not self.sliding:
            return position * 0
        first = position + 1 - self.sliding
        return first * (first > 0)  # max(first, 0), for an int or a tensor

    def count_pairs(self, positions: range) -> int:
        """How many query-key pairs the queries at these positions have."""
        return self._pairs_before(positions.stop) - self._pairs_before(positions.start)

    def _pairs_before(self, length: int) -> int:
        if self.chunk:
            return length // self.chunk * _triangle(self.chunk) + _triangle(length % self.chunk)
        if self.sliding:
            return _triangle(length) - _triangle(max(0, length - self.sliding))
        return _triangle(length)


def _triangle(side: int) -> int:
    return side * (side + 1) // 2


@dataclass(frozen=True, eq=False)
class KVTensor:
    """The keys or the values of one layer. Each slot is a ring: position p lives at offset p % capacity."""

    data: Tensor  # [slots, heads, capacity, dim]
    scales: Tensor | None = None  # [slots, heads, capacity, 1], in the 8-bit formats
    static_scale: float | None = None  # A calibrated scale, for every entry.

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, zero: bool = False) -> "KVTensor":
        allocate = torch.zeros if zero else torch.empty
        scales = allocate(*shape[:3], 1, dtype=SCALE_DTYPE, device=device) if is_quantized(dtype) else None
        return cls(allocate(shape, dtype=dtype, device=device), scales)

    @property
    def num_slots(self) -> int:
        return self.data.shape[0]

    @property
    def num_heads(self) -> int:
        return self.data.shape[1]

    @property
    def capacity(self) -> int:
        return self.data.shape[2]

    @property
    def dim(self) -> int:
        return self.data.shape[3]

    def tensors(self) -> list[Tensor]:
        """All that it holds, each as [slots, heads, capacity, ...]."""
        return [self.data] if self.scales is None else [self.data, self.scales]

    def locate(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The indices of these positions into the first and the third dimension of `data`."""
        return slots.long(), positions.long() % self.capacity

    def first_channels(self, count: int) -> "KVTensor":
        return replace(self, data=self.data[..., :count])

    def view(self, index: Any) -> "KVTensor":
        """The same memory under a basic index, such as some slots. The last dimension must stay whole."""
        return KVTensor(self.data[index], None if self.scales is None else self.scales[index], self.static_scale)

    def write(self, slot: int, positions: Tensor, x: Tensor) -> None:
        """x is [heads, positions, dim]. A ring keeps the last that fit."""
        self.view(slot).scatter(positions[-self.capacity :], self.encode(x[..., -self.capacity :, :]))

    def read(self, slot: int, positions: Tensor) -> Tensor:
        """float32, shaped as for `write`."""
        return self.view(slot).gather(positions).decode().float()

    def encode(self, x: Tensor) -> "KVTensor":
        """The entries x, in this tensor's format."""
        if self.scales is None and x.dtype == self.data.dtype:
            return KVTensor(x)
        return KVTensor(*quantize_kv(x, self.data.dtype, self.static_scale))

    def decode(self) -> Tensor:
        """Its values: float32 from an 8-bit format, and otherwise `data` itself."""
        return self.data if self.scales is None else dequantize_kv(self.data, self.scales)

    def gather(self, positions: Tensor) -> "KVTensor":
        """A copy of every slot's entries at these positions, still encoded."""
        offsets = positions % self.data.shape[-2]
        if self.scales is None:
            return KVTensor(self.data.index_select(-2, offsets))
        codes = indexable(self.data).index_select(-2, offsets).view(self.data.dtype)
        return KVTensor(codes, self.scales.index_select(-2, offsets))

    def scatter(self, positions: Tensor, entries: "KVTensor", wrap: bool = True) -> None:
        """Stores encoded entries in every slot. Without `wrap`, a position beyond the capacity is an error."""
        offsets = positions
        if wrap:
            capacity = self.data.shape[-2]
            if positions.shape[0] > capacity:
                positions = positions[-capacity:]
                entries = entries.view((..., slice(-capacity, None), slice(None)))
            offsets = positions % capacity
        if self.scales is None or entries.scales is None:
            self.data.index_copy_(-2, offsets, entries.data)
        else:
            indexable(self.data).index_copy_(-2, offsets, indexable(entries.data))
            self.scales.index_copy_(-2, offsets, entries.scales)


@dataclass(frozen=True, eq=False, kw_only=True)
class PagedKVTensor(KVTensor):
    """Its `data` is [pages, heads, page size, dim]. A slot's positions lie in the pages that the table lists for it."""

    page_table: Tensor  # int32 [slots, pages per slot], shared by all the layers

    @property
    def num_slots(self) -> int:
        return self.page_table.shape[0]

    @property
    def page_size(self) -> int:
        return self.data.shape[2]

    @property
    def capacity(self) -> int:
        return self.page_table.shape[1] * self.page_size

    def locate(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        positions = positions.long()
        return self.page_table[slots.long(), positions // self.page_size].long(), positions % self.page_size

    def write(self, slot: int, positions: Tensor, x: Tensor) -> None:
        pages, offsets = self.locate(torch.full_like(positions, slot), positions)
        entries = self.encode(x.transpose(0, 1))
        for stored, new in zip(self.tensors(), entries.tensors(), strict=True):
            indexable(stored)[pages, :, offsets] = indexable(new)

    def read(self, slot: int, positions: Tensor) -> Tensor:
        pages, offsets = self.locate(torch.full_like(positions, slot), positions)
        codes = indexable(self.data)[pages, :, offsets].view(self.data.dtype)
        scales = None if self.scales is None else self.scales[pages, :, offsets]
        return dequantize_kv(codes, scales).transpose(0, 1)


@dataclass(frozen=True)
class KV:
    keys: KVTensor
    values: KVTensor
    is_staging: bool = False  # It holds only one batch's entries: token t is at offset t of slot 0.
    values_in_keys: bool = False  # The values are the keys' first channels, as in MLA.

    @classmethod
    def from_keys(cls, keys: KVTensor, value_dim: int) -> "KV":
        return cls(keys, keys.first_channels(value_dim), values_in_keys=True)

    def tensors(self) -> list[Tensor]:
        if self.values_in_keys:
            return self.keys.tensors()
        return self.keys.tensors() + self.values.tensors()

    def staging_buffer(self, tokens: int, empty: Callable[..., Tensor]) -> "KV":
        """Room for one batch's entries in the same format, from `empty(shape, dtype=...)`."""

        def like(cached: KVTensor) -> KVTensor:
            data = empty((1, cached.num_heads, tokens, cached.dim), dtype=cached.data.dtype)
            scales = None if cached.scales is None else empty((1, cached.num_heads, tokens, 1), dtype=SCALE_DTYPE)
            return KVTensor(data, scales, cached.static_scale)

        keys = like(self.keys)
        values = keys.first_channels(self.values.dim) if self.values_in_keys else like(self.values)
        return replace(self, keys=keys, values=values, is_staging=True)


@Op
def staging(like: KV, tokens: int) -> KV:
    """A buffer for a batch's entries, where writing them to the ring would evict some that the batch still needs."""
    return like.staging_buffer(tokens, like.keys.data.new_empty)
