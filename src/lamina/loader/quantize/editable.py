"""A checkpoint whose matrices can be replaced while a model that was built from it is running."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lamina.checkpoint.joining import concat_rows
from lamina.checkpoint.lazy import LazyTensor
from lamina.checkpoint.source import MatrixView, SourceWrapper, TensorSource
from lamina.errors import UsageError
from lamina.quant import QuantizedTensor, Unquantized


@dataclass
class Matrix:
    name: str  # of its module, which for a stack of experts the checkpoint lacks
    tensor_name: str
    original: LazyTensor
    replacement: QuantizedTensor | None = None

    def read(self, start: int, stop: int) -> Tensor:
        if self.replacement is None:
            return self.original.read_floats(start, stop).float()
        return self.replacement.slice_rows(start, stop).dequantize()

    def read_original(self) -> Tensor:
        return self.original.read_floats().to(torch.float32, copy=True, memory_format=torch.contiguous_format)


class EditableTensors(SourceWrapper):
    def __init__(self, source: TensorSource) -> None:
        super().__init__(source)
        self.matrices: dict[str, Matrix] = {}  # that the model has asked for, by name

    def open_matrix(self, name: str, view: MatrixView) -> LazyTensor:
        original = self.source.open_matrix(name, view)
        if not isinstance(original.stored, Unquantized):
            raise UsageError(f"{name} is quantized already; give the checkpoint that it was made from")
        if not view.stack:
            return self._editable(name.removesuffix(".weight"), name, original)
        experts, _, projection = name.rpartition(".")
        prefix = f"{experts}.{view.stack[0]}"
        if projection != "gate_up_proj":
            return self._editable(f"{prefix}.{projection}", name, original)
        gate, up = original.split_rows(2)
        return concat_rows(
            self._editable(f"{prefix}.gate_proj", name, gate), self._editable(f"{prefix}.up_proj", name, up)
        )

    def _editable(self, name: str, tensor_name: str, original: LazyTensor) -> LazyTensor:
        matrix = self.matrices.setdefault(name, Matrix(name, tensor_name, original))
        return LazyTensor.of_floats(original.rows, original.columns, torch.float32, matrix.read, (name,))
