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
from lamina.checkpoint import metadata
from lamina.checkpoint.location import Location, locate
from lamina.checkpoint.presets import find_preset
from lamina.checkpoint.sources import Checkpoint, RandomTensors, Source
from lamina.checkpoint.weights import Loader, Weights
from lamina.errors import CheckpointError, UnsupportedModelError, UsageError, notice
from lamina.memory import HeadStart
from lamina.models import registry
from lamina.models.base import Model
from lamina.ops import native
from lamina.ops.kv_formats import KV_DTYPES
from lamina.settings import Settings
from lamina.startup import without_collection

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DERIVED_TENSORS = re.compile(r"\.(attn\.(masked_)?bias|inv_freq)$")  # Old checkpoints store masks and frequencies.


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
    if method := getattr(config, "quantization_config", None):
        name = method.get("quant_method", "an unnamed method") if isinstance(method, dict) else method
        raise CheckpointError(f"{location.name} is quantised with {name}, which Lamina cannot read; use the original")
    if settings.num_layers:
        metadata.keep_first_layers(config, settings.num_layers)

    with host.torch_threads(threads):
        if settings.weights == "real" and location.on_hub and not location.has_weights:
            dtype = _choose_dtype(settings, config, torch.bfloat16)  # Refuse before a download, not after it.
            _build(location, config, settings, Loader(RandomTensors(dtype), dtype, packed=False))
            location.fetch_weights()
        source: Source
        if settings.weights == "real":
            source = Checkpoint(location)
            dtype = _choose_dtype(settings, config, source.dtype)
        else:
            dtype = DTYPES.get(settings.dtype, torch.bfloat16)
            source = RandomTensors(dtype)
        loader = Loader(source, dtype, packed=kernels is not None, head_start=head_start)
        built = _build(location, config, settings, loader)
    if not settings.num_layers:
        _notice_unused(location, loader)

    specs = built.cache_specs()
    layout = CacheLayout(specs, _cache_dtypes(settings, len(specs)), torch.device("cpu"))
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


def _build(location: Location, config: PreTrainedConfig, settings: Settings, loader: Loader) -> Model:
    try:
        model = registry.build(config, Weights(loader))
    except UnsupportedModelError as lacking:
        raise UnsupportedModelError(f"{location.name} needs {lacking}, which Lamina's definitions lack") from None
    host.require_memory(location.name, loader.nbytes, "try a 16-bit dtype, or fewer layers with num_layers")
    return model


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


def _cache_dtypes(settings: Settings, layers: int) -> list[torch.dtype]:
    names: dict[Any, str] = (
        {**settings.kv_dtype} if isinstance(settings.kv_dtype, dict) else {"default": settings.kv_dtype}
    )
    for index in names:
        if isinstance(index, int) and index >= layers:
            raise UsageError(f"kv_dtype names layer {index}, but the layers run from 0 to {layers - 1}")
    # float16 has three more bits than bfloat16, and the rare value beyond its range saturates.
    return [KV_DTYPES.get(names.get(index, names.get("default", "auto")), torch.float16) for index in range(layers)]


def _notice_unused(location: Location, loader: Loader) -> None:
    unused = sorted(
        name for name in loader.source.names if name not in loader.used and not DERIVED_TENSORS.search(name)
    )
    if unused:
        notice(f"{location.name} has {len(unused)} tensors that its config gives no use, such as {unused[0]}")
