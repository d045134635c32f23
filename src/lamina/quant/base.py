"""What a quantization scheme is, and the form in which weights travel from a checkpoint to a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.utils.numbers import ceil_div

MIN_AMAX = 1e-18  # A smaller amax is raised to this, so that no scale is zero.
SUPER_GROUP_SIZE = 128  # adjacent columns that share a super scale
GROUP_COMPONENTS = ("scales", "zeros", "mins")
SUPER_GROUP_COMPONENTS = ("super_scales", "super_mins")
COMPONENTS = ("codes", *GROUP_COMPONENTS, *SUPER_GROUP_COMPONENTS, "global_scales")


@dataclass(frozen=True)
class Scheme(ABC):
    """weight = (decode(code) - zero) * scale * global scale + min, of which a scheme has the terms that it needs."""

    group_size: int | None = None  # adjacent columns that share a scale and a zero point; None is a whole row

    code_dtype: ClassVar[torch.dtype] = torch.uint8  # fp8 is kept as bytes too, which every indexing op takes.
    # For a scheme with a second, per-tensor scale: that scale is the tensor's amax divided by this.
    global_scale_range: ClassVar[float | None] = None

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def codes_per_element(self) -> int:
        return 1

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float32

    def quantize(self, x: Tensor, scale: Tensor | None = None) -> "QuantizedTensor":
        """From floats [rows, columns]. `scale` [rows, 1] is the global scale, or else replaces those of the groups."""
        raise NotImplementedError(f"this variant of {self.name} is only read from checkpoints")

    def decode(self, codes: Tensor) -> Tensor:
        """The float32 values of the codes, before any zero point or scale."""
        return codes.float()

    def decode_scales(self, scales: Tensor) -> Tensor:
        return scales.float()

    def num_groups(self, columns: int) -> int:
        return ceil_div(columns, self.group_size or columns)

    def split_groups(self, x: Tensor) -> Tensor:
        """From [..., columns] to [..., groups, group size]. Zeros fill a partial last group."""
        size = self.group_size or x.shape[-1]
        if x.shape[-1] % size:
            x = pad(x, (0, -x.shape[-1] % size))
        return x.unflatten(-1, (-1, size))

    def row_layout(self, columns: int) -> dict[str, tuple[int, torch.dtype]]:
        """The length and dtype of each component that one row of a `QuantizedTensor` has."""
        return {
            "codes": (ceil_div(columns, self.codes_per_element), self.code_dtype),
            "scales": (self.num_groups(columns), self.scale_dtype),
        }


@dataclass(frozen=True, kw_only=True)
class Unquantized(Scheme):
    """Plain floats, so that all weights take one path: the codes are the values, and there are no scales."""

    dtype: torch.dtype

    @property
    def name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def quantize(self, x: Tensor, scale: Tensor | None = None) -> "QuantizedTensor":
        return QuantizedTensor(self, x.shape[-1], x.to(self.dtype))

    def row_layout(self, columns: int) -> dict[str, tuple[int, torch.dtype]]:
        return {"codes": (columns, self.dtype)}


FLOAT32 = Unquantized(dtype=torch.float32)


@dataclass(frozen=True)
class QuantizedTensor:
    """A row-major matrix in some scheme. Every component has one row for each of the matrix's."""

    scheme: Scheme
    columns: int
    codes: Tensor  # [rows, columns / codes_per_element], with the first of a byte's codes in its low bits
    scales: Tensor | None = None  # [rows, groups]
    zeros: Tensor | None = None  # [rows, groups]
    global_scales: Tensor | None = None  # [rows, 1]: a fused matrix has rows of several tensors
    mins: Tensor | None = None  # [rows, groups]
    super_scales: Tensor | None = None  # [rows, columns / SUPER_GROUP_SIZE]: they multiply the scales
    super_mins: Tensor | None = None  # the same for the mins

    @property
    def components(self) -> dict[str, Tensor]:
        return {name: part for name in COMPONENTS if (part := getattr(self, name)) is not None}

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        """Selects, pads or regroups the rows, by doing the same to each component."""
        return self._with_components({name: function(part) for name, part in self.components.items()})

    def slice_rows(self, start: int, stop: int) -> "QuantizedTensor":
        return self.map_rows(lambda part: part[start:stop])

    def split_rows(self, sizes: list[int]) -> list["QuantizedTensor"]:
        parts = {name: part.split(sizes) for name, part in self.components.items()}
        return [self._with_components({name: own[i] for name, own in parts.items()}) for i in range(len(sizes))]

    @staticmethod
    def combine_rows(
        tensors: Sequence["QuantizedTensor"], function: Callable[[list[Tensor]], Tensor] = torch.cat
    ) -> "QuantizedTensor":
        """Joins tensors of one scheme and width, component by component."""
        first = tensors[0]
        parts = {name: function([getattr(tensor, name) for tensor in tensors]) for name in first.components}
        return first._with_components(parts)

    def slice_columns(self, kept: range) -> "QuantizedTensor":
        """`kept` must start on the edge of a group, and of a super group if it has those."""
        scheme = self.scheme
        per_element = scheme.codes_per_element
        parts = {"codes": self.codes[..., kept.start // per_element : ceil_div(kept.stop, per_element)]}
        for name, part in self.components.items():
            size = SUPER_GROUP_SIZE if name in SUPER_GROUP_COMPONENTS else scheme.group_size
            if size and name not in ("codes", "global_scales"):
                parts[name] = part[..., kept.start // size : ceil_div(kept.stop, size)]
        return replace(self._with_components(parts), columns=len(kept))

    def dequantize(self) -> Tensor:
        """[..., rows, columns], in float32. Unquantized values keep their own dtype."""
        if self.scales is None:
            return self.codes
        scales, mins = self.scales_and_mins()
        values = self.scheme.split_groups(self.scheme.decode(self.codes)[..., : self.columns])
        if self.zeros is not None:
            values = values - self.zeros[..., None]
        values = values * scales[..., None]
        if mins is not None:
            values = values + mins[..., None]
        return values.flatten(-2)[..., : self.columns]

    def scales_and_mins(self) -> tuple[Tensor, Tensor | None]:
        """Each float32 [..., rows, groups], with the super scales and the global scale multiplied in."""
        assert self.scales is not None
        scales = self._decode_per_group(self.scales, self.super_scales)
        if self.global_scales is not None:
            scales = scales * self.global_scales
        return scales, None if self.mins is None else self._decode_per_group(self.mins, self.super_mins)

    def _decode_per_group(self, stored: Tensor, super_scales: Tensor | None) -> Tensor:
        values = self.scheme.decode_scales(stored)
        if super_scales is None:
            return values
        assert self.scheme.group_size
        repeated = super_scales.float().repeat_interleave(SUPER_GROUP_SIZE // self.scheme.group_size, dim=-1)
        return values * repeated[..., : values.shape[-1]]

    def _with_components(self, parts: dict[str, Tensor]) -> "QuantizedTensor":
        return QuantizedTensor(self.scheme, self.columns, **self.components | parts)


def absmax_scales(groups: Tensor, max_code: float, given: Tensor | None) -> Tensor:
    """[rows, groups]: the scales that map each group's amax to `max_code`, unless each row's is given."""
    if given is not None:
        return given.expand(groups.shape[:2]).contiguous()
    return groups.abs().amax(-1).clamp(min=MIN_AMAX) / max_code
