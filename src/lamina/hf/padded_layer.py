"""One attention layer's cache for a padded batch, whose rows all have one length: what transformers' models expect."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lamina.errors import UsageError
from lamina.ops.kv_formats import SCALE_DTYPE, decode, encode, indexable, is_scaled

OUTLIER = 8  # times the median channel


@dataclass(frozen=True)
class BatchSettings:
    capacity: int | None  # None: it grows
    max_rows: int | None = None
    dtype: torch.dtype | None = None  # of the storage; None is the model's
    device: torch.device | None = None


class BatchLayer:
    """`keys` and `values` are [rows, heads, slots, dim], with position p in slot p % slots.

    It hands out only the live entries. Once its shapes are fixed, as a compiled graph needs, it hands out every
    position instead, and the model's mask hides the rest.
    """

    TENSORS = ("keys", "values", "key_scales", "value_scales", "key_centre", "key_spread", "cumulative_length")
    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None  # These four are for the 8-bit formats.
    value_scales: Tensor | None = None
    key_centre: Tensor | None = None
    key_spread: Tensor | None = None

    def __init__(self, settings: BatchSettings, window: int | None, fixed_shapes: bool) -> None:
        self.settings, self.window, self.fixed_shapes = settings, window, fixed_shapes
        self.is_initialized = False
        self.cumulative_length = torch.zeros((), dtype=torch.int64)  # A tensor, so that a graph can advance it.
        self.batch_size = 0
        self._empty = True
        self._ring = window if window and window < (settings.capacity or window + 1) else None
        self._oldest = 0  # A crop cannot bring back the positions before this.

    @property
    def length(self) -> int:
        return int(self.cumulative_length)

    @property
    def has_fixed_shapes(self) -> bool:
        return is_compiling() or self.fixed_shapes

    @property
    def is_ring(self) -> bool:
        return self._ring is not None

    def span(self, new_tokens: int) -> tuple[int, int]:
        """How many entries `append` will return, and the position of the first."""
        if self.has_fixed_shapes:
            if self.settings.capacity is None:
                raise UsageError("a compiled step needs a cache of fixed size; give max_cache_len")
            return self.settings.capacity, 0
        first = max(0, self.length + 1 - self.window) if self.window else 0
        return self.length + new_tokens - first, first

    def allocate(self, keys: Tensor, values: Tensor) -> None:
        """For entries like these. Storage that already suits them is kept."""
        settings, rows = self.settings, len(keys)
        if rows > (settings.max_rows or rows):
            raise UsageError(f"a batch of {rows} rows, beams included, is over the cache's max_batch_size; raise that")
        dtype, device = settings.dtype or keys.dtype, settings.device or keys.device
        if self.is_initialized and rows <= len(self.keys) and (settings.device or self.keys.device == device):
            held = self.keys.dtype, self.keys.shape[1::2], self.values.shape[1::2]
            if held == (dtype, keys.shape[1::2], values.shape[1::2]):
                return
        slots = self._ring or settings.capacity or 0

        def zeros(like: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(settings.max_rows or rows, like.shape[1], slots, dim, dtype=dtype, device=device)

        self.keys, self.values = zeros(keys, keys.shape[3], dtype), zeros(values, values.shape[3], dtype)
        if is_scaled(dtype):
            self.key_scales, self.value_scales = zeros(keys, 1, SCALE_DTYPE), zeros(values, 1, SCALE_DTYPE)
            self.key_centre = torch.zeros(keys.shape[1], 1, keys.shape[3], device=device)
            self.key_spread = torch.ones_like(self.key_centre)
        self.cumulative_length = self.cumulative_length.to(device)
        self.is_initialized, self.batch_size = True, rows
        if device.type != "cpu" and not is_compiling():
            for tensor in self.tensors():
                torch._dynamo.mark_static_address(tensor)  # CUDA graphs then use it in place.

    def tensors(self) -> list[Tensor]:
        return [tensor for name in self.TENSORS if (tensor := getattr(self, name, None)) is not None]

    def adopt(self, tensors: list[Tensor], is_ring: bool, rows: int) -> None:
        """Becomes the layer whose `tensors` these are."""
        names = self.TENSORS if len(tensors) == len(self.TENSORS) else ("keys", "values", "cumulative_length")
        vars(self).update(zip(names, tensors, strict=True))
        self.is_initialized, self.batch_size, self._empty, self._ring = (
            True,
            rows,
            False,
            self._ring if is_ring else None,
        )

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Adds [rows, heads, tokens, dim] of each, and returns the entries of `span`."""
        if self._empty:
            self.allocate(keys, values)
            self._fit_key_channels(keys)
            self._empty, self.batch_size = False, len(keys)
        if len(keys) != self.batch_size:
            raise UsageError(f"the cache holds {self.batch_size} rows, but got {len(keys)}; reset it for a new batch")
        if not is_compiling() and (self.keys.is_cpu or not self.fixed_shapes):
            self._make_room(self.length + keys.shape[2])
        if (
            not (self.has_fixed_shapes or self._ring)
            and keys.is_cpu
            and self.keys.is_cpu
            and self.keys.dtype == keys.dtype == values.dtype
        ):
            return self._append_in_place(keys, values)
        span, stored_keys = self.span(keys.shape[2]), keys.to(self.keys.device)
        if self.key_centre is not None and self.key_spread is not None:
            stored_keys = (stored_keys - self.key_centre) / self.key_spread
        positions = torch.arange(keys.shape[2], device=self.keys.device) + self.cumulative_length
        all_keys = self._append(self.keys, self.key_scales, stored_keys, positions, span)
        all_values = self._append(self.values, self.value_scales, values.to(self.keys.device), positions, span)
        if self.key_centre is not None and self.key_spread is not None:
            all_keys = all_keys * self.key_spread + self.key_centre
        self.cumulative_length.copy_(positions[-1] + 1)  # torch.export would really run an `add_` of a constant.
        # A GPU is where `generate` compiles by itself, and where asking for the length would stall.
        if is_compiling() or (self.settings.capacity and not self.keys.is_cpu):
            self.fixed_shapes = True
        return all_keys.to(keys), all_values.to(values)

    def clear(self) -> None:
        for tensor in self.tensors():
            indexable(tensor).zero_()  # With fixed shapes, hidden slots are still multiplied by a zero weight.
        self._empty, self._oldest = True, 0

    def shorten(self, length: int) -> None:
        self._oldest = max(self._oldest, self.length - (self._ring or self.length))
        if length and max(0, length + 1 - (self.window or 1)) < self._oldest:
            raise UsageError(
                f"a sliding layer has overwritten what it needs to go back to {length} tokens; "
                "call activate_past_recording() before the tokens that may be cropped"
            )
        self.cumulative_length.fill_(length)
        if not length:
            self.clear()

    def unwind(self) -> None:
        """Gives a ring a slot for every position, so that whatever comes next can be cropped."""
        if self._ring and self.is_initialized:
            self._oldest = max(self._oldest, self.length - self._ring)
            self._resize(len(self.keys), self.settings.capacity or max(self.length, self._ring))
        self._ring = None

    def select(self, rows: Tensor) -> None:
        """Row i becomes what row `rows[i]` was."""
        if self._empty:
            return
        rows = torch.arange(self.batch_size, device=self.keys.device)[torch.as_tensor(rows).to(self.keys.device)]
        if len(rows) > len(self.keys):
            if self.settings.max_rows:
                raise UsageError(f"{len(rows)} rows are over the cache's max_batch_size; raise that")
            self._resize(len(rows), self.keys.shape[2])
        for tensor in self.tensors():
            if tensor.dim() == 4:
                live = indexable(tensor)[:, :, : self.length]
                live[: len(rows)] = live[rows]
        self.batch_size = len(rows)

    def _append_in_place(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The usual case, in a third of the calls."""
        (count, first), added = self.span(keys.shape[2]), keys.shape[2]
        all_keys, all_values = (tensor[: len(keys), :, first : first + count] for tensor in (self.keys, self.values))
        all_keys[:, :, -added:], all_values[:, :, -added:] = keys, values
        self.cumulative_length.fill_(first + count)
        return all_keys, all_values

    def _append(
        self, codes: Tensor, scales: Tensor | None, new: Tensor, positions: Tensor, span: tuple[int, int]
    ) -> Tensor:
        new_codes, new_scales = (new, None) if new.dtype == codes.dtype else encode(new, codes.dtype)
        seen = self._exchange(indexable(codes), indexable(new_codes), positions, *span).view(codes.dtype)
        if scales is None or new_scales is None:
            return seen
        return decode(seen, self._exchange(scales, new_scales, positions, *span))

    def _exchange(self, storage: Tensor, new: Tensor, positions: Tensor, count: int, first: int) -> Tensor:
        storage, slots, device = storage[: len(new)], storage.shape[2], storage.device
        if not self._ring or first + count <= slots:
            storage.index_copy_(2, positions, new)
            return storage[:, :, first : first + count]
        # The mask wants entries in order of position, so the model gets a copy. The ring itself never moves.
        seen = storage.index_select(2, torch.arange(first, first + count, device=device) % slots)
        storage.index_copy_(2, positions[-slots:] % slots, new[:, :, -slots:])
        return seen.index_copy_(2, positions - first, new)

    def _make_room(self, length: int) -> None:
        if length > (self.settings.capacity or length):
            raise UsageError(f"{length} tokens do not fit max_cache_len {self.settings.capacity}; raise it, or reset()")
        if not self._ring and length > self.keys.shape[2]:
            self._resize(len(self.keys), 2 * length)

    def _resize(self, rows: int, slots: int) -> None:
        for name in self.TENSORS:
            if (old := getattr(self, name)) is not None and old.dim() == 4:
                new = old.new_zeros(rows, old.shape[1], slots, old.shape[3])
                positions = torch.arange(max(0, self.length - old.shape[2]), self.length, device=old.device)
                indexable(new)[: len(old), :, positions % slots] = indexable(old)[
                    :, :, positions % max(1, old.shape[2])
                ]
                setattr(self, name, new)

    def _fit_key_channels(self, keys: Tensor) -> None:
        """A few huge channels, such as Qwen2's biases make, would leave an entry's others no precision."""
        if self.key_centre is None or self.key_spread is None:
            return
        entries = keys.detach().to(self.key_centre).transpose(0, 1).flatten(1, 2).nan_to_num()  # [heads, entries, dim]
        usual = OUTLIER * entries.abs().mean(1, keepdim=True).median(2, keepdim=True).values + 1e-20
        mean = entries.mean(1, keepdim=True)
        self.key_centre.copy_(torch.where(mean.abs() > usual, mean, 0))
        peak = (entries - self.key_centre).abs().amax(1, keepdim=True)
        self.key_spread.copy_(torch.where(peak > usual, 2 * peak / usual, 1))
