"""From a model's name and the load settings to a checked, sized model whose weights are ready to be read."""

import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from lamina.cache import CacheLayout
from lamina.checkpoint import fp8, metadata
from lamina.checkpoint.formats import Formats
from lamina.checkpoint.hub import Location, locate
from lamina.checkpoint.loader import Loader
from lamina.checkpoint.presets import find_preset
from lamina.checkpoint.sources import Checkpoint, RandomTensors
from lamina.checkpoint.weights import Weights
from lamina.config import Settings
from lamina.distributed.group import join
from lamina.errors import UnsupportedModelError, UsageError, notice
from lamina.layers.placement import move_small_tensors
from lamina.loader.calibration.fp8 import Fp8Calibration
from lamina.loader.calibration.quant_config import QuantConfig
from lamina.loader.loaded_model import LoadedModel
from lamina.models import registry
from lamina.models.base import Model
from lamina.ops import native, probes
from lamina.ops.card import Card
from lamina.ops.collective import Sharding
from lamina.ops.kv_formats import dtypes_by_layer
from lamina.runner.compiled import Compiler
from lamina.utils import devices, host
from lamina.utils.memory import Prefaulter
from lamina.utils.startup import without_collection

COMPILED_MODES = ("inductor", "thunder", "thunderjit")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# The masks and frequencies that old checkpoints store, and the scales that are read with fp8 weights.
DERIVED_TENSORS = re.compile(r"\.(attn\.(masked_)?bias|inv_freq)$|(weight|proj)_scale(_inv)?$|\.scale$")


@dataclass(frozen=True)
class Purpose:
    """What a model is opened for, where that is not simply to run all of it."""

    loads_next: bool = False  # Its memory may be faulted in already.
    sized_by_caller: bool = False  # The caller refuses it if it does not fit, together with its cache.
    downloads: bool = True  # Off: weights that are not on disk are only imagined.
    sharding: Sharding | None = None  # in place of the one that the settings ask for
    only_layers: Sequence[int] | None = None
    edit_config: Callable[[PreTrainedConfig], None] | None = None
    recipe: QuantConfig | None = None  # in place of the settings' own


@without_collection()
def open_model(model: str | os.PathLike[str], settings: Settings, **purpose: Any) -> LoadedModel:
    """Everything that can be wrong with a model is found here, before any large tensor is read."""
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"a model is a hub id or a folder, not a {type(model).__name__}")
    return _Opening(model, settings, Purpose(**purpose)).finish()


class _Opening:
    def __init__(self, model: str | os.PathLike[str], settings: Settings, purpose: Purpose) -> None:
        self.started, self.settings, self.purpose = time.perf_counter(), settings, purpose
        self.threads = settings.threads or host.default_threads()
        self.sharding = purpose.sharding or Sharding.over(join(settings.parallel), settings.parallel == "ep")
        if settings.parallel in ("tp", "ep") and purpose.sharding is None and self.sharding.mlp.size == 1:
            notice(f"parallel {settings.parallel} has no effect: there is one process; start several with torchrun")
        self.device = devices.choose(settings.device)
        self.kernels = _choose_kernels(settings.mode, self.threads) if self.device == devices.CPU else None
        if self.kernels and "float32" in (settings.dtype, settings.kv_dtype):  # Whoever asks for it wants no rounding.
            self.kernels = replace(self.kernels, dot="float32")
        self.recipe = purpose.recipe or (QuantConfig.read(Path(settings.recipe_path)) if settings.recipe_path else None)
        self.compiler = Compiler(settings.mode) if settings.mode in COMPILED_MODES else None
        if self.compiler and (self.sharding.mlp.size > 1 or (self.recipe and self.recipe.mode == "measure")):
            raise UsageError(f"mode {settings.mode} cannot run on several ranks, or measure statistics; use mode auto")
        if settings.offload_cache and self.device == devices.CPU:
            notice("offload_cache has no effect: on the CPU the cache is in the host's memory already")
        elif settings.offload_cache and self.compiler:
            raise UsageError(f"mode {settings.mode} cannot offload the cache; use mode auto, or drop offload_cache")
        preset = find_preset(model) if settings.weights == "random" else None
        self.location = location = preset or locate(model, with_code=settings.trust_remote_code)
        self.head_start = self._head_start()
        self.config = config = metadata.read_config(location, settings.trust_remote_code)
        self.fp8_block = fp8.block_size(location.name, getattr(config, "quantization_config", None))
        if settings.num_layers:
            metadata.keep_first_layers(config, settings.num_layers)
        if purpose.edit_config:
            purpose.edit_config(metadata.text_config(config))

    def finish(self) -> LoadedModel:
        location, settings, config = self.location, self.settings, self.config
        with host.torch_threads(self.threads):
            model, loader = self._build()
        if settings.enable_nvfp4 and not any(matrix.format == "nvfp4" for matrix in loader.matrices):
            notice("enable_nvfp4 has no effect: there are no routed experts")
        model.group = self.sharding.mlp.group
        loader.head_start = self.head_start if loader.pending else None
        # float16 has three more bits than bfloat16, and the rare value beyond its range saturates.
        dtypes = dtypes_by_layer(settings.kv_dtype, metadata.text_config(config).num_hidden_layers, torch.float16)
        specs = model.cache_specs()
        dtypes = [dtypes[min(index, len(dtypes) - 1)] for index in self.purpose.only_layers or range(len(specs))]
        offloaded = settings.offload_cache and loader.card is not None
        layout, flow = CacheLayout(specs, dtypes, self.device, offloaded=offloaded), None
        if loader.card:
            move_small_tensors(model, self.device)
        if isinstance(loader.formats, Fp8Calibration):
            flow = loader.formats
            layout = flow.attach(model, loader, layout, kv_dtype_is_free=settings.kv_dtype == "auto")
            notice(f"{settings.recipe_path or 'calibrate'}: {flow.summary}")
        tokenizer = metadata.read_tokenizer(location, config, settings.trust_remote_code)
        generation, config = metadata.read_generation_settings(location, config), metadata.text_config(config)
        loader.seconds = time.perf_counter() - self.started
        return LoadedModel(
            location.name,
            settings,
            config,
            tokenizer,
            generation,
            model,
            loader,
            layout,
            self.kernels,
            self.threads,
            self.compiler,
            flow,
            loader.card,
        )

    def _head_start(self) -> Prefaulter | None:
        """Only for weights that will be as large as their files."""
        changed = self.settings.model_dump(exclude_defaults=True).keys() & {"dtype", "quant", "weights", "num_layers"}
        alone_on_cpu = self.sharding.mlp.size == 1 and self.device == devices.CPU
        if changed or self.recipe or not (self.purpose.loads_next and alone_on_cpu) or self.threads == 1:
            return None
        size = sum(file.stat().st_size for file in self.location.weight_files() if file.is_file())
        return Prefaulter(size) if 2**26 < size < host.free_memory() // 2 else None

    def _build(self) -> tuple[Model, Loader]:
        name, purpose = self.location.name, self.purpose
        if self.settings.model_impl != "transformers":
            try:
                return self._build_own()
            except UnsupportedModelError as lacking:
                problem = f"{name} needs {lacking}, which Lamina's definitions lack"
        else:
            problem = "model_impl is transformers"
        if purpose.only_layers or self.sharding.mlp.size > 1 or self.compiler or not purpose.downloads:
            raise UnsupportedModelError(
                f"{problem}, and transformers' definitions cannot be planned, sliced, compiled or split among ranks"
            )
        if self.device != devices.CPU:
            raise UnsupportedModelError(
                f"{problem}, and transformers' definitions run on the CPU alone; use device cpu"
            )
        if self.settings.model_impl == "lamina":
            raise UnsupportedModelError(f"{problem}; set model_impl to auto or transformers")
        if self.settings.model_impl == "auto":
            notice(f"{problem}, so transformers' definition runs, more slowly")
        from lamina.hf.building import build  # transformers' modelling code takes a second to import.

        loader = self._loader(real=self.settings.weights == "real")
        return build(self.location, self.config, self.settings, Weights(loader), self.kernels), loader

    def _build_own(self) -> tuple[Model, Loader]:
        location, real = self.location, self.settings.weights == "real"
        if real and location.on_hub and not location.has_weights:  # Whatever can be refused is, before a download.
            loader = self._loader(real=False)
            model = registry.build(self.config, Weights(loader))
            if not self.purpose.downloads:
                return model, loader
            self._require_memory(loader)
        loader = self._loader(real)
        model = registry.build(self.config, Weights(loader))
        if not self.purpose.sized_by_caller:
            self._require_memory(loader)
        if not (self.settings.num_layers or self.purpose.only_layers):
            _notice_unused(location, loader)
        return model, loader

    def _loader(self, real: bool) -> Loader:
        settings, source = self.settings, None
        if real:
            self.location.fetch_weights()
            source = Checkpoint(self.location, self.fp8_block)
        own = getattr(metadata.text_config(self.config), "dtype", None) if settings.weights == "real" else None
        choices = (DTYPES.get(settings.dtype), own, source.dtype if source else torch.bfloat16, torch.float32)
        dtype = next(dtype for dtype in choices if dtype is not None and dtype in DTYPES.values())
        formats = (
            Fp8Calibration(self.recipe, self.location.name)
            if self.recipe
            else Formats.named(settings.format_name, settings.enable_nvfp4)
        )
        packed, layers, card = self.kernels is not None, self.purpose.only_layers, self._card(dtype)
        if card and card.has_fp8 and isinstance(formats, Formats) and formats.linear == "fp8":
            formats = replace(formats, head=None)  # Widening an int8 head would take longer than the layers.
        return Loader(source or RandomTensors(dtype), dtype, packed, formats, self.sharding, layers, card)

    def _card(self, dtype: torch.dtype) -> Card | None:
        if self.device == devices.CPU:
            return None
        references, measures = self.settings.mode == "eager", self.recipe and self.recipe.mode == "measure"
        captures = not (references or measures or self.settings.offload_cache)
        return Card(self.device, torch.cuda.get_device_capability(self.device), dtype, references, captures)

    def _require_memory(self, loader: Loader) -> None:
        devices.require_memory(self.device, self.location.name, loader.nbytes, host.SMALLER_MODEL)


def _choose_kernels(mode: str, threads: int) -> native.Kernels | None:
    if mode in ("eager", *COMPILED_MODES):
        return None
    if native.lib:
        kernels = native.choose_kernels(threads)
        if kernels.dot == "amx" and not probes.multiplies_rightly(kernels):
            notice("a trial product on AMX came out wrong, so products use 16-bit integers; please report this")
            return replace(kernels, dot="int16")
        return kernels
    if mode == "graph":
        raise UsageError(f"mode graph needs the native kernels, but {native.missing_reason}")
    notice(f"running on the slower PyTorch ops, without the native kernels: {native.missing_reason}")
    return None


def _notice_unused(location: Location, loader: Loader) -> None:
    unused = sorted(
        name for name in loader.source.names if name not in loader.used and not DERIVED_TENSORS.search(name)
    )
    if unused:
        notice(f"{location.name} has {len(unused)} tensors that its config gives no use, such as {unused[0]}")
