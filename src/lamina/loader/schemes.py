"""Which quantization scheme each matrix gets, by its role and the `quant` setting."""

from dataclasses import dataclass

from lamina.backends import Backend
from lamina.checkpoint.lazy import LazyTensor, per_tensor_scale
from lamina.layers.weights import Role
from lamina.quant import FLOAT32, Scheme, Unquantized
from lamina.utils.records import changed


@dataclass(frozen=True)
class SchemesByRole:
    backend: Backend
    scheme_name: str | None = None
    nvfp4_experts: bool = False
    keeps_dtypes: bool = False  # Off: floats get the model's dtype.
    draws_codes: bool = False  # in place of converting a random matrix, where that is slow

    def select(self, matrix: LazyTensor, role: Role) -> LazyTensor:
        dtype = self.backend.weight_dtype
        matrix = changed(matrix, float_dtype=dtype)
        scheme = self._scheme_for(role)
        if scheme is None:  # What the checkpoint has quantized stays so.
            is_kept = not isinstance(matrix.scheme, Unquantized) or (self.keeps_dtypes and not matrix.is_widened)
            return matrix if is_kept else matrix.to(Unquantized(dtype=dtype))
        is_slow_to_convert = scheme.codes_per_element > 1 or not isinstance(matrix.stored, Unquantized)
        if self.draws_codes and matrix.draw and is_slow_to_convert:
            matrix = matrix.draw(scheme) or matrix
        scale_range = scheme.global_scale_range
        if scale_range:
            return matrix.to(scheme, per_tensor_scale(lambda: matrix.amax() / scale_range))
        return matrix.to(scheme)

    def _scheme_for(self, role: Role) -> Scheme | None:
        if role == "float32":
            return FLOAT32
        if role == "expert" and self.nvfp4_experts:
            return self.backend.weight_scheme("nvfp4")
        if role == "embedding" or not self.scheme_name:
            return None
        if role == "head":
            return self.backend.head_scheme(self.scheme_name)
        return self.backend.weight_scheme(self.scheme_name)
