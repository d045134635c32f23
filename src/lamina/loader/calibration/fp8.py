"""The two runs of a QUANT_CONFIG: one measures a model's ranges, and the next quantises by them."""

import hashlib
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from lamina import ops
from lamina.cache import CacheLayout
from lamina.cache.layer import Calibration
from lamina.checkpoint.formats import Role, peak_of
from lamina.checkpoint.lazy import LazyTensor
from lamina.checkpoint.loader import Loader
from lamina.distributed.group import Group
from lamina.errors import FileError, notice
from lamina.loader.calibration.quant_config import QuantConfig
from lamina.loader.calibration.scales import activation_scale, weight_scales
from lamina.loader.calibration.statistics import MEASURE_FIRST, Statistics
from lamina.ops.kv_formats import FP8
from lamina.utils.files.writing import check_writable

FINGERPRINTED_TENSORS = 512


class Fp8Calibration:
    """It chooses formats while the model is built, as `Formats` does, and is then attached to the model."""

    def __init__(self, recipe: QuantConfig, name: str) -> None:
        self.recipe, self._name, self._measures = recipe, name, recipe.mode == "measure"
        self._digest, self._tensors = hashlib.sha256(), 0
        self._weights: dict[str, LazyTensor] = {}
        self._statistics: Statistics | None = None
        if self._measures:
            check_writable(recipe.statistics_path)
        elif recipe.scale_method != "unit_scale":
            self._statistics = Statistics.read(recipe.statistics_path)
        if recipe.dump_stats_xlsx_path:
            notice("dump_stats_xlsx_path has no effect: the statistics are saved as JSON")

    @property
    def summary(self) -> str:
        if self._measures:
            return f"measuring into {self.recipe.statistics_path}"
        return "the weights, their inputs and the cache are in fp8, as far as its lists allow"

    def assign(self, rows: LazyTensor, role: Role, stored_in_fp8: bool, stored_scales: LazyTensor | None) -> LazyTensor:
        if role == "linear" and self._tensors < FINGERPRINTED_TENSORS:
            self._tensors += 1
            self._digest.update(rows.read(0, 1).bfloat16().contiguous().view(torch.uint8).numpy().tobytes())
        if role == "precise":
            return replace(rows, format="float32")
        if stored_in_fp8:
            return replace(rows, format="fp8", scales=stored_scales)
        if self._measures and role == "linear":
            self._weights[rows.names[0]] = rows
        if self._measures or role == "table" or not self.recipe.selects(rows.names[0], "linear"):
            return rows
        if role == "head":
            return replace(rows, format="int8")
        return replace(rows, format="fp8", scales=weight_scales(self.recipe.scale_method, rows))

    def attach(self, model: nn.Module, loader: Loader, layout: CacheLayout, kv_dtype_is_free: bool) -> CacheLayout:
        """Makes the model measure or round its activations, and returns the layout that does so for its cache."""
        caches = [
            (f"model.layers.{i}.self_attn.k_cache", f"model.layers.{i}.self_attn.v_cache")
            for i in range(len(layout.specs))
        ]
        if self._measures:
            return replace(layout, calibrations=self._start_measuring(model, loader, caches))
        if self._statistics and self._statistics.fingerprint != self._digest.hexdigest():
            problem = f"{self.recipe.statistics_path} was measured on {self._statistics.model}"
            raise FileError(f"{problem}, whose weights or depth differ from these of {self._name}; {MEASURE_FIRST}")
        for matrix in loader.matrices:
            chosen = [self.recipe.selects(name, "linear") for name in matrix.names]
            if matrix.format == "fp8" and all(chosen) and not _is_inner(matrix):
                matrix.input_scale = self._scale(matrix.names[0])
                matrix.on_input = partial(ops.round_to_fp8, scale=matrix.input_scale)
            elif any(chosen) and not all(chosen):
                notice(
                    f"{' and '.join(name.split('.')[-1] for name in matrix.names[:3])} are one matrix, and stay whole"
                )
        in_fp8 = [kv_dtype_is_free and all(self.recipe.selects(name, "kvcache") for name in pair) for pair in caches]
        dtypes = [FP8 if chosen else dtype for chosen, dtype in zip(in_fp8, layout.dtypes, strict=True)]
        scales = [
            Calibration(self._scale(keys), self._scale(values)) if dtype == FP8 and spec.has_keys else Calibration()
            for (keys, values), dtype, spec in zip(caches, dtypes, layout.specs, strict=True)
        ]
        return replace(layout, dtypes=dtypes, calibrations=scales)

    def save(self, group: Group) -> None:
        """After each call: a measuring run that is killed keeps what it has seen."""
        if not (self._measures and self._statistics and self._statistics.nodes):
            return
        while self._weights:
            name, rows = self._weights.popitem()
            self._statistics.nodes.setdefault(name, {})["params"] = {"weight": float(peak_of(rows).nan_to_num())}
        for nodes in group.gather(self._statistics.nodes):
            self._statistics.merge(nodes)
        self._statistics.save(self.recipe.statistics_path)

    def _start_measuring(self, model: nn.Module, loader: Loader, caches: list[tuple[str, str]]) -> list[Calibration]:
        statistics = self._statistics = Statistics(self._name, self._digest.hexdigest())

        def watch(names: tuple[str, ...], side: str, x: Tensor) -> Tensor:
            ops.tap(x, partial(statistics.observe, names, side))
            return x

        for matrix in loader.matrices:  # Experts share their input, so the first stands for them all.
            matrix.on_input = partial(watch, matrix.names[:3], "inputs")
        for module in model.modules() if self.recipe.measure_exclude == "none" else ():
            if isinstance(weight := getattr(module, "weight", None), ops.PackedWeight):
                module.register_forward_hook(lambda _, __, y, names=weight.names: watch(names, "outputs", y))
        return [Calibration(observers=tuple(partial(watch, (name,), "inputs") for name in pair)) for pair in caches]

    def _scale(self, module: str) -> float:
        if self._statistics is None:
            return 1.0
        return activation_scale(
            self.recipe.scale_method, self._statistics.input_peak(module, self.recipe.statistics_path)
        )


def _is_inner(matrix: ops.PackedWeight) -> bool:
    """An expert's down projection, whose input never leaves the grouped op."""
    return ".experts." in matrix.names[0] and any(word in matrix.names[0] for word in ("down_proj", "w2"))
