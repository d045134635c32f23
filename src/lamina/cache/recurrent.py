"""The cache of a recurrent layer: a convolution's last inputs, and the state of linear attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lamina.cache.base import CacheShape, LayerCache, LayerSpec


@dataclass(frozen=True)
class RecurrentSpec(LayerSpec):
    """It is float32 whatever `kv_dtype` says, since rounding a state at every token would add up."""

    conv_size: int
    conv_channels: int
    state_shape: tuple[int, int, int] | None = None  # heads, key dim and value dim

    has_keys = False
    is_recurrent = True

    @property
    def kind(self) -> str:
        return "recurrent" if self.state_shape else "convolution"

    def allocate(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> "RecurrentCache":
        def ring(capacity: int, *entry: int) -> Tensor:
            return torch.empty(shape.num_slots, capacity, *entry, dtype=torch.float32, device=device)

        drafts = shape.max_draft_tokens
        states = ring(1 + drafts, *self.state_shape) if self.state_shape else None
        return RecurrentCache(ring(self.conv_size + drafts, self.conv_channels), states, drafts)

    def bytes_touched(self, positions: range, dtype: torch.dtype) -> int:
        """Once, as for other kinds, although a state is both read and written."""
        return self.nbytes(CacheShape(1, 1), dtype)


@dataclass(frozen=True)
class RecurrentCache(LayerCache):
    """`ops.recurrent` describes the rings."""

    history: Tensor
    states: Tensor | None
    max_draft_tokens: int

    def tensors(self) -> list[Tensor]:
        return [self.history] if self.states is None else [self.history, self.states]

    def copy_slot(self, slot: int, source: LayerCache, source_slot: int, written: int) -> None:
        for target, origin in zip(self.tensors(), source.tensors(), strict=True):
            target[slot] = origin[source_slot]

    def can_resume(self, length: int, written: int) -> bool:
        return written - length <= self.max_draft_tokens
