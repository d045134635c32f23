"""The steps of `lamina quantize`, from opening the original model to measuring the saved one."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from lamina.checkpoint.hub import Location
from lamina.checkpoint.published import TransformersFolder, find_model
from lamina.checkpoint.source import TensorSource
from lamina.checkpoint.weight_files import DERIVED_TENSORS, Checkpoint
from lamina.config import Settings
from lamina.errors import UnsupportedModelError, UsageError
from lamina.layers.linear import GatedLinear, Linear
from lamina.layers.moe import MoE
from lamina.loader.open import open_model
from lamina.loader.quantize.calibrate import Calibration
from lamina.loader.quantize.editable import EditableTensors, Matrix
from lamina.loader.quantize.grids import Grid, Grids
from lamina.loader.quantize.layerwise import LayerwiseModel, weights_of
from lamina.loader.quantize.saving import CompressedTensorsWriter
from lamina.loader.quantize.sensitivity import choose_wide, measure_harm
from lamina.models.registry import FAMILIES
from lamina.quant import QuantizedTensor

Progress = Callable[[str, float], None]

UNSAVEABLE_FAMILIES = {
    "gpt2": "compressed-tensors cannot describe GPT-2's transposed matrices",
    "falcon": "transformers cannot load Falcon's matrices from compressed-tensors",
    "gpt_oss": "compressed-tensors cannot describe gpt-oss's interleaved experts",
    "deepseek_v4": "compressed-tensors cannot describe DeepSeek-V4's grouped projections",
}
IN_A_LAYER = re.compile(r"\.\d+\.")
AS_IT_IS = {"model_impl": "lamina", "quant": "none", "compress_weights": False}
WIDE_SHARE = 0.02  # Unless a size is given, wider matrices may add this share of the 4-bit ones' bytes.
SENSITIVITY_TOKENS = 512
KL_POSITIONS = 64  # whose logits are held at once


@dataclass(frozen=True)
class Report:
    nbytes: int  # of the saved tensors
    original_bytes: int
    formats: Counter[str]  # how many matrices have each
    widened: list[str]
    kl_divergence: float
    top1_agreement: float


class Quantizer:
    """Making one checks the model and the size, and reads no large tensor."""

    def __init__(self, model: str, quant: str, settings: Settings, max_bytes: float | None = None) -> None:
        published = _check_checkpoint(model, settings)
        self._location = published.location
        self._settings = settings.model_copy(update=AS_IT_IS)
        self.loaded = open_model(model, self._settings, check_memory=False, wrap_source=self._make_editable)
        self._model = LayerwiseModel(self.loaded)
        self._matrices = self._editable.matrices
        self._stored = Checkpoint(self._location, published.quantization).tensors

        decoder = self._model.model
        self._head_name = next(weights_of(decoder.head)).names[0]
        self._is_tied = decoder.embedding.table is next(weights_of(decoder.head))
        self._table_name = next(iter(self._matrices))  # Every family opens its embedding first.
        self._head = self._matrices[self._table_name if self._is_tied else self._head_name]

        grids = Grids.named(quant, self.loaded.backend.weight_dtype)
        self._wide = grids.wide
        self._grids = self._choose_grids(grids)
        self._extra_bytes = {
            name: extra
            for name, grid in self._grids.items()
            if grid is grids.usual and ".experts." not in name
            if (extra := self._size(name, grids.wide) - self._size(name, grid)) > 0
        }
        self._budget = self._choose_budget(max_bytes)

    def run(self, calibration: list[list[int]], held_out: list[list[int]], folder: Path, progress: Progress) -> Report:
        widened = self._widen_sensitive(calibration, partial(progress, "finding the sensitive matrices"))
        writer = CompressedTensorsWriter(folder)
        calibrate = Calibration(self._model, self._matrices, self._grids, partial(self._save, writer))
        calibrate.run(calibration, self._head, partial(progress, "quantizing"))
        for name in self._copied_names():
            writer.add_tensor(name, self._stored[name].read(...))
        writer.finish(self._location)
        kl, agreement = self._compare(folder, held_out, partial(progress, "checking the saved model"))
        original_bytes = sum(map(self._stored_size, self._stored))
        formats = Counter(grid.scheme.name for grid in self._grids.values())
        return Report(writer.nbytes, original_bytes, formats, widened, kl, agreement)

    def _make_editable(self, source: TensorSource) -> TensorSource:
        self._editable = EditableTensors(source)
        return self._editable

    def _choose_grids(self, grids: Grids) -> dict[str, Grid]:
        """Routers and gates, MLA's up projections, and what lies outside the layers but the head, stay as they are."""

        def fitting(grid: Grid, names: list[str]) -> dict[str, Grid]:
            size = grid.scheme.group_size or 1
            has_whole_groups = all(self._matrices[name].original.columns % size == 0 for name in names)
            return dict.fromkeys(names, grid if has_whole_groups else grids.wide)

        modules = list(self._model.model.layers.modules())
        chosen = {self._head.name: grids.wide}
        experts: list[str] = []
        for module in modules:
            if isinstance(module, Linear | GatedLinear) and not module.weight.spec.gives_logits:
                chosen |= fitting(grids.usual, [name for name in module.weight.names if IN_A_LAYER.search(name)])
            elif isinstance(module, MoE):
                experts += [*module.experts.gate_up.names, *module.experts.down.names]
        return chosen | fitting(grids.experts, experts)  # transformers takes one format for all the experts.

    def _choose_budget(self, max_bytes: float | None) -> int:
        if max_bytes is None:
            return round(WIDE_SHARE * sum(self._size(name, self._grids[name]) for name in self._extra_bytes))
        least = sum(self._size(name, grid) for name, grid in self._grids.items())
        least += sum(map(self._stored_size, self._copied_names()))
        least += self._head.original.rows * self._wide.scheme.scale_dtype.itemsize if self._is_tied else 0
        if max_bytes < least:
            raise UsageError(f"this model takes {least:,} bytes in that format; raise --max-size, or leave it out")
        return int(max_bytes) - least

    def _widen_sensitive(self, calibration: list[list[int]], progress: Callable[[float], None]) -> list[str]:
        candidates = {name for name, extra in self._extra_bytes.items() if extra <= self._budget}
        if not candidates:
            return []
        windows = [window[: SENSITIVITY_TOKENS // 4] for window in calibration[:4]]
        harm = measure_harm(self._model, self._matrices, candidates, windows, progress)
        widened = choose_wide(harm, self._extra_bytes, self._budget)
        self._grids |= dict.fromkeys(widened, self._wide)
        return widened

    def _save(self, writer: CompressedTensorsWriter, matrix: Matrix, rounded: QuantizedTensor) -> None:
        if matrix is self._head and self._is_tied:
            writer.add_tied_table(self._table_name, self._head_name, rounded)
        else:
            writer.add_matrix(matrix.name, rounded)

    def _copied_names(self) -> list[str]:
        replaced = {self._matrices[name].tensor_name for name in self._grids} | {f"{self._head_name}.weight"}
        return [name for name in self._stored if name not in replaced and not DERIVED_TENSORS.search(name)]

    def _size(self, name: str, grid: Grid) -> int:
        return grid.nbytes(self._matrices[name].original.rows, self._matrices[name].original.columns)

    def _stored_size(self, name: str) -> int:
        return math.prod(self._stored[name].shape) * self._stored[name].dtype.itemsize

    def _compare(self, folder: Path, windows: list[list[int]], show: Callable[[float], None]) -> tuple[float, float]:
        """The saved files' mean KL divergence from the original, and the share of tokens on which the two agree."""
        settings = self._settings.model_copy(update={"revision": None})
        saved = LayerwiseModel(open_model(folder, settings, check_memory=False))
        original_hidden = self._model.last_hidden(windows, lambda done: show(done / 2))
        saved_hidden = saved.last_hidden(windows, lambda done: show(0.5 + done / 2))
        kl = 0.0
        agreements = 0
        with self._model.loading(self._model.model.head), saved.loading(saved.model.head):
            for x, y in zip(original_hidden.split(KL_POSITIONS), saved_hidden.split(KL_POSITIONS), strict=True):
                expected = self._model.model.head(x).log_softmax(1)
                actual = saved.model.head(y).log_softmax(1)
                kl += float(torch.linalg.vecdot(expected.exp(), expected - actual).sum())
                agreements += int((expected.argmax(1) == actual.argmax(1)).sum())
        return kl / len(saved_hidden), agreements / len(saved_hidden)


def _check_checkpoint(model: str, settings: Settings) -> TransformersFolder:
    location = find_model(model, settings)
    if not isinstance(location, Location) or location.is_adapter:
        raise UsageError(f"{model} is a GGUF or an adapter; give an unquantized checkpoint saved by transformers")
    published = TransformersFolder(location)
    if published.quantization.method:
        raise UsageError(f"{model} is quantized already; give the checkpoint that it was made from")
    family = published.config.get_text_config().model_type
    problem = UNSAVEABLE_FAMILIES.get(family) if family in FAMILIES else f"Lamina has no definition of {family}"
    if problem:
        raise UnsupportedModelError(f"{model} cannot be saved quantized: {problem}; load it with quant instead")
    return published
