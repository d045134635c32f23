"""A weight matrix as the ops see it. How it lies in memory is the business of the back end that packed it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lamina.quant import QuantizedTensor, Scheme
from lamina.utils.numbers import round_up

ReadRows = Callable[[int, int], QuantizedTensor]  # rows [start, stop)
BLOCK_ELEMENTS = 1 << 20  # A matrix is converted about this many weights at a time, which stay in the CPU's cache.


@dataclass(frozen=True)
class WeightSpec:
    """`num_matrices` matrices of [out_features, in_features], one below another: one, or one per expert or head."""

    scheme: Scheme
    out_features: int
    in_features: int
    num_matrices: int = 1
    gated: bool = False  # Each matrix is a gate projection above an up projection.
    # int32 [num_matrices, columns]: the input that each stored column multiplies, or -1 for one that is only padding.
    input_order: Tensor | None = field(default=None, compare=False)
    gives_logits: bool = False  # Its products choose among tokens or experts, and so are not rounded to 16 bits.

    @property
    def columns(self) -> int:
        """As they are stored."""
        return self.in_features if self.input_order is None else self.input_order.shape[1]

    @property
    def num_rows(self) -> int:
        return self.num_matrices * self.out_features


def places_of(order: Tensor, count: int) -> Tensor:
    """The inverse of an order with padding: where each of its `count` indices is, along the last dimension."""
    return order.argsort(dim=-1)[..., -count:]


class PackedWeight(ABC):
    """It knows its size from the start, and has no memory until it is loaded."""

    def __init__(self, spec: WeightSpec, block_elements: int = BLOCK_ELEMENTS) -> None:
        self.spec = spec
        self.scheme = spec.scheme
        self.out_features = spec.out_features
        self.in_features = spec.in_features
        self.block_elements = block_elements
        self.input_places = None if spec.input_order is None else places_of(spec.input_order, spec.in_features)
        self.names: tuple[str, ...] = ()  # of the checkpoint's modules that it holds
        # Set by fp8 calibration: an op that observes or rounds the activations, and the scale that it rounds with.
        self.input_hook: Callable[[Tensor], Tensor] | None = None
        self.input_scale: float | None = None

    @property
    def short_names(self) -> str:
        """For a message, such as "gate_proj and up_proj"."""
        return " and ".join(dict.fromkeys(name.rpartition(".")[2] for name in self.names[:3]))

    @property
    def is_compressed(self) -> bool:
        """Whether it takes less room than its scheme does, without loss."""
        return False

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def load(self, memory: Tensor, read: ReadRows) -> None:
        """Packs all the rows into `memory`, which is `nbytes` bytes, reading a block at a time."""

    @abstractmethod
    def unload(self) -> None:
        """Lets go of its memory, until it is loaded again."""

    @abstractmethod
    def unpack(self, rows: Tensor | slice) -> QuantizedTensor:
        """Some rows, counted through all the matrices, with their columns as they are stored."""

    def dequantize(self, rows: Tensor | slice = slice(None), dtype: torch.dtype = torch.float32) -> Tensor:
        values = self.unpack(rows).dequantize().to(dtype)
        if self.input_places is None:
            return values
        if isinstance(rows, slice):
            rows = torch.arange(*rows.indices(self.spec.num_rows), device=values.device)
        return values.gather(1, self.input_places[rows // self.out_features])

    def prepare_input(self, x: Tensor) -> Tensor:
        return self.input_hook(x) if self.input_hook else x

    def matmul(self, x: Tensor, matrix: int = 0) -> Tensor:
        """x @ matrix.T in the dtype of x, dequantizing a block of rows at a time."""
        first = matrix * self.out_features
        blocks = self.row_blocks(range(first, first + self.out_features))
        return torch.cat([x @ self.dequantize(rows, x.dtype).T for rows in blocks], dim=1)

    def row_blocks(self, rows: range) -> Iterator[slice]:
        size = round_up(max(1, self.block_elements // self.in_features), 32)  # Whole tiles of any GEMM.
        for start in rows[::size]:
            yield slice(start, min(start + size, rows.stop))
