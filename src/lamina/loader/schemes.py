"""Which quantization scheme each matrix gets, by its role and the `quant` setting."""

from collections.abc import Mapping

from lamina.backends import Backend
from lamina.checkpoint.lazy import LazyTensor, per_tensor_scale
from lamina.layers.weights import Role
from lamina.quant import FLOAT32, Scheme, Unquantized


class SchemesByRole:
    def __init__(self, backend: Backend, scheme_name: str | None = None, nvfp4_experts: bool = False) -> None:
        self._backend = backend
        schemes: dict[Role, Scheme | None] = {"float32": FLOAT32}
        if scheme_name:
            schemes["linear"] = backend.weight_scheme(scheme_name)
            schemes["expert"] = backend.weight_scheme(scheme_name)
            schemes["head"] = backend.head_scheme(scheme_name)
        if nvfp4_experts:
            schemes["expert"] = backend.weight_scheme("nvfp4")
        self._schemes: Mapping[Role, Scheme | None] = schemes

    def select(self, matrix: LazyTensor, role: Role) -> LazyTensor:
        scheme = self._schemes.get(role) or self._default_scheme(matrix)
        scale_range = scheme.global_scale_range
        if scale_range:
            return matrix.to(scheme, per_tensor_scale(lambda: matrix.amax() / scale_range))
        return matrix.to(scheme)

    def _default_scheme(self, matrix: LazyTensor) -> Scheme:
        """Floats get the model's dtype, and what the checkpoint has quantized stays so."""
        if isinstance(matrix.scheme, Unquantized):
            return Unquantized(dtype=self._backend.weight_dtype)
        return self._backend.weight_scheme(matrix.scheme.name)
