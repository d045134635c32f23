"""Keys and values as the ops see them: rings of slots, and how far back a query looks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from lamina.errors import CheckpointError
from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.kv_formats import SCALE_DTYPE, decode, encode, indexable, is_scaled
from lamina.ops.step import ForwardBatch
from lamina.ops.tape import Tape

Position = TypeVar("Position", int, Tensor)


@dataclass(frozen=True)
class AttentionWindow:
    """Which earlier tokens a query sees: all, the last `window` with itself, or those of its own `chunk`."""

    window: int | None = None
    chunk: int | None = None

    def __post_init__(self) -> None:
        if any(size is not None and size < 1 for size in (self.window, self.chunk)):
            raise CheckpointError("the config has a sliding window or an attention chunk below 1; correct it")

    @property
    def limit(self) -> int | None:
        return self.window or self.chunk

    def first_visible(self, position: Position) -> Position:
        if self.chunk:
            return position - position % self.chunk
        first = position + 1 - self.window if self.window else position * 0
        return first * (first > 0)

    def pairs(self, positions: range) -> int:
        """How many keys the queries at these positions see, in all."""
        return self._pairs_before(positions.stop) - self._pairs_before(positions.start)

    def _pairs_before(self, length: int) -> int:
        if self.chunk:
            return length // self.chunk * _triangle(self.chunk) + _triangle(length % self.chunk)
        return _triangle(length) - _triangle(max(0, length - (self.window or length)))


def _triangle(side: int) -> int:
    return side * (side + 1) // 2


@dataclass(frozen=True, eq=False)
class KVTensor:
    """The keys or the values of one layer. Position p lives in slot p % slots."""

    data: Tensor  # [rows, heads, slots, dim]
    scales: Tensor | None = None  # [rows, heads, slots, 1], in the 8-bit formats
    fixed_scale: float | None = None  # A measured scale, for every entry.

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "KVTensor":
        scales = torch.empty(*shape[:3], 1, dtype=SCALE_DTYPE, device=device) if is_scaled(dtype) else None
        return cls(torch.empty(shape, dtype=dtype, device=device), scales)

    @property
    def slots(self) -> int:
        return self.data.shape[2]

    def tensors(self) -> list[Tensor]:
        """All that it holds, each as [rows, heads, slots, ...]."""
        return [self.data] if self.scales is None else [self.data, self.scales]

    def first_channels(self, count: int) -> "KVTensor":
        return replace(self, data=self.data[..., :count])

    def write(self, row: int, slots: Tensor, x: Tensor) -> None:  # x: [len(slots), heads, dim]
        codes, scales = encode(x.transpose(0, 1), self.data.dtype, self.fixed_scale)
        indexable(self.data[row]).index_copy_(1, slots, indexable(codes))
        if self.scales is not None and scales is not None:
            self.scales[row].index_copy_(1, slots, scales)

    def read(self, row: int, slots: Tensor) -> Tensor:  # float32 [heads, len(slots), dim]
        codes = indexable(self.data[row]).index_select(1, slots).view(self.data.dtype)
        return decode(codes, None if self.scales is None else self.scales[row].index_select(1, slots))

    def describe(self, tape: Tape) -> Any:
        rows, heads, slots, dim = self.data.shape
        stride = self.data.stride(2)  # More than `dim` where the values are a part of the keys.
        dense = self.data.stride()[:2] == (heads * slots * stride, slots * stride)
        native.check(dense, "cache entries at even distances")
        native.check(is_scaled(self.data.dtype) == (self.scales is not None), "scales for 8-bit entries alone")
        return native.lib.Store(
            data=tape.address(self.data, rows, heads, slots, dim, dtype=self.data.dtype, strided=3),
            scales=tape.address(self.scales, rows, heads, slots, 1, dtype=SCALE_DTYPE),
            fixed_scale=self.fixed_scale or 0.0,
            format=native.format_of(self.data.dtype),
            heads=heads,
            slots=slots,
            dim=dim,
            stride=stride,
        )


@dataclass(frozen=True)
class KV:
    keys: KVTensor
    values: KVTensor
    staged: bool = False  # It holds one step and no more: token t is in slot t of row 0.
    shared: bool = False  # The values are the keys' first channels, as in latent attention.

    @classmethod
    def sharing(cls, keys: KVTensor, value_dim: int) -> "KV":
        return cls(keys, keys.first_channels(value_dim), shared=True)

    def tensors(self) -> list[Tensor]:
        return self.keys.tensors() + ([] if self.shared else self.values.tensors())

    def check_shapes(self, tokens: int) -> None:
        keys, values = self.keys.data, self.values.data
        native.check(keys.shape[:3] == values.shape[:3] and keys.dtype == values.dtype, "keys and values alike")
        native.check(not self.staged or tokens <= self.keys.slots, "a staging slot for every token")

    @property
    def fits_kernels(self) -> bool:
        return max(self.keys.data.shape[3], self.values.data.shape[3]) <= native.lib.MAX_HEAD_DIM


def describe_placement(tape: Tape, step: ForwardBatch, kv: KV) -> Any:
    tokens = len(step.rows)
    return native.lib.Placement(
        rows=tape.indices(step.rows, tokens, 2**31 if kv.staged else len(kv.keys.data)),
        positions=tape.indices(step.positions, tokens, 2**30),
        tokens=tokens,
    )


def describe_heads(tape: Tape, x: Tensor, tokens: int, heads: int, dim: int) -> Any:
    data = tape.address(x, tokens, heads, dim, strided=2)
    return native.lib.Heads(data=data, count=heads, dim=dim, token_stride=x.stride(0), head_stride=x.stride(1))


@Op
def staging(like: KV, tokens: int) -> KV:
    """Room for one step's entries, in a cache's format."""
    return _staging(like, tokens, like.keys.data.new_empty)


@staging.kernel
def _(tape: Tape, like: KV, tokens: int) -> KV:
    return _staging(like, tokens, lambda shape, dtype: tape.empty(*shape, dtype=dtype))


def _staging(like: KV, tokens: int, empty: Callable[..., Tensor]) -> KV:
    def store(model: KVTensor) -> KVTensor:
        data, *scales = (empty((1, t.shape[1], tokens, t.shape[3]), dtype=t.dtype) for t in model.tensors())
        return replace(model, data=data, scales=scales[0] if scales else None)

    keys = store(like.keys)
    values = keys.first_channels(like.values.data.shape[3]) if like.shared else store(like.values)
    return replace(like, keys=keys, values=values, staged=True)
