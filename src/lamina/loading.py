"""From a model's name and the load settings to a checked, sized model whose weights are ready to be read."""

import os
import re
import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from lamina import host
from lamina.cache import CacheLayout
from lamina.checkpoint import fp8, metadata
from lamina.checkpoint.formats import Formats
from lamina.checkpoint.loader import Loader
from lamina.checkpoint.location import Location, locate
from lamina.checkpoint.presets import find_preset
from lamina.checkpoint.sources import Checkpoint, RandomTensors
from lamina.checkpoint.weights import Weights
from lamina.errors import UnsupportedModelError, UsageError, notice
from lamina.memory import HeadStart
from lamina.models import registry
from lamina.models.base import Model
from lamina.ops import native
from lamina.ops.kv_formats import KV_DTYPES, dtypes_by_layer
from lamina.settings import Settings
from lamina.startup import without_collection

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# The masks and frequencies that old checkpoints store, and the scales that are read with fp8 weights.
DERIVED_TENSORS = re.compile(r"\.(attn\.(masked_)?bias|inv_freq)$|(weight|proj)_scale(_inv)?$|\.scale$")


@dataclass(frozen=True)
class Loaded:
    name: str
    settings: Settings  # as given
    config: PreTrainedConfig  # of the text model
    tokenizer: Any
    generation_settings: dict[str, Any]
    model: Model
    loader: Loader
    layout: CacheLayout
    kernels: native.Kernels | None  # None: the PyTorch references
    threads: int

    @property
    def trained_length(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    def describe(self) -> dict[str, Any]:
        """The settings as they took effect: no "auto" is left."""
        names = {dtype: name for name, dtype in KV_DTYPES.items()}
        cache = {str(index): names[dtype] for index, dtype in enumerate(self.layout.dtypes)}
        return {
            "model": self.name,
            "weights": self.settings.weights,
            "num_layers": self.config.num_hidden_layers,
            "device": str(self.layout.device),
            "mode": "graph" if self.kernels else "eager",
            "model_impl": "lamina" if self.model.written_in_ops else "transformers",
            "dtype": names[self.loader.dtype],
            "kv_dtype": cache if len({*cache.values()}) > 1 else cache["0"],
            "quant": self.settings.quant,
            "threads": self.threads,
            "max_cache_len": self.settings.max_cache_len,
        }


@without_collection()
def open_model(model: str | os.PathLike[str], settings: Settings, loads_next: bool = False) -> Loaded:
    """Everything that can be wrong with a model is found here, before any large tensor is read."""
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"a model is a hub id or a folder, not a {type(model).__name__}")
    started, threads = time.perf_counter(), settings.threads or host.usable_cpus()
    kernels = _choose_kernels(settings.mode, threads)
    preset = find_preset(model) if settings.weights == "random" else None
    location = preset or locate(model, with_code=settings.trust_remote_code)
    head_start = _head_start(location, settings) if loads_next and threads > 1 else None
    config = metadata.read_config(location, settings.trust_remote_code)
    fp8.block_size(location.name, getattr(config, "quantization_config", None))  # Refuses before a download.
    if settings.num_layers:
        metadata.keep_first_layers(config, settings.num_layers)

    with host.torch_threads(threads):
        built, loader = _build(location, config, settings, kernels)
    loader.head_start = head_start if loader.pending else None

    specs = built.cache_specs()
    # float16 has three more bits than bfloat16, and the rare value beyond its range saturates.
    layout = CacheLayout(specs, dtypes_by_layer(settings.kv_dtype, len(specs), torch.float16), torch.device("cpu"))
    tokenizer = metadata.read_tokenizer(location, config, settings.trust_remote_code)
    generation = metadata.read_generation_settings(location, config)
    config = metadata.text_config(config)
    loader.seconds = time.perf_counter() - started
    return Loaded(location.name, settings, config, tokenizer, generation, built, loader, layout, kernels, threads)


def _head_start(location: Location, settings: Settings) -> HeadStart | None:
    """Only for weights that will be as large as their files."""
    if not {"dtype", "quant", "weights", "num_layers", "parallel"} & settings.model_dump(exclude_defaults=True).keys():
        size = sum(file.stat().st_size for file in location.weight_files() if file.is_file())
        return HeadStart(size) if 2**26 < size < host.free_memory() // 2 else None
    return None


def _build(
    location: Location, config: PreTrainedConfig, settings: Settings, kernels: native.Kernels | None
) -> tuple[Model, Loader]:
    if settings.model_impl != "transformers":
        try:
            return _build_own(location, config, settings, kernels)
        except UnsupportedModelError as lacking:
            problem = f"{location.name} needs {lacking}, which Lamina's definitions lack"
        if settings.model_impl == "lamina":
            raise UnsupportedModelError(f"{problem}; set model_impl to auto or transformers")
        notice(f"{problem}, so transformers' definition runs, more slowly")
    from lamina.models.foreign.building import build  # transformers' modelling code takes a second to import.

    loader = _loader(location, config, settings, kernels)
    return build(location, config, settings, Weights(loader), kernels), loader


def _build_own(
    location: Location, config: PreTrainedConfig, settings: Settings, kernels: native.Kernels | None
) -> tuple[Model, Loader]:
    if settings.weights == "real" and location.on_hub and not location.has_weights:  # Refuse before a download.
        _build_own(location, config, settings.model_copy(update={"weights": "random"}), kernels)
    loader = _loader(location, config, settings, kernels)
    model = registry.build(config, Weights(loader))
    host.require_memory(location.name, loader.nbytes, "try a 16-bit dtype, or fewer layers with num_layers")
    if not settings.num_layers:
        _notice_unused(location, loader)
    return model, loader


def _loader(location: Location, config: PreTrainedConfig, settings: Settings, kernels: native.Kernels | None) -> Loader:
    formats = Formats.named("nvfp4", experts_only=True) if settings.enable_nvfp4 else Formats.named(settings.quant)
    if settings.weights == "random":
        dtype = DTYPES.get(settings.dtype, torch.bfloat16)
        return Loader(RandomTensors(dtype), dtype, kernels is not None, formats)
    location.fetch_weights()
    source = Checkpoint(location, fp8.block_size(location.name, getattr(config, "quantization_config", None)))
    return Loader(source, _choose_dtype(settings, config, source.dtype), kernels is not None, formats)


def _choose_kernels(mode: str, threads: int) -> native.Kernels | None:
    if mode == "eager":
        return None
    if native.lib:
        return native.choose_kernels(threads)
    if mode == "graph":
        raise UsageError(f"mode graph needs the native kernels, but {native.missing_reason}")
    notice(f"running on the slower PyTorch ops, without the native kernels: {native.missing_reason}")
    return None


def _choose_dtype(settings: Settings, config: PreTrainedConfig, stored: torch.dtype) -> torch.dtype:
    choices = (DTYPES.get(settings.dtype), getattr(metadata.text_config(config), "dtype", None), stored, torch.float32)
    return next(dtype for dtype in choices if dtype is not None and dtype in DTYPES.values())


def _notice_unused(location: Location, loader: Loader) -> None:
    unused = sorted(
        name for name in loader.source.names if name not in loader.used and not DERIVED_TENSORS.search(name)
    )
    if unused:
        notice(f"{location.name} has {len(unused)} tensors that its config gives no use, such as {unused[0]}")
