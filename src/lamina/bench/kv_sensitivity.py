"""`lamina eval --per-layer`: which layers' caches can be quantized within a budget of KL divergence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lamina.bench.quality import Progress, Quality, compare, without_rounding
from lamina.errors import UsageError
from lamina.loader.loaded_model import LoadedModel


@dataclass(frozen=True)
class LayerChoice:
    sensitivities: list[float]  # the KL that quantizing each layer's cache causes alone
    layers: list[int]  # those to quantize
    quality: Quality  # measured with all of those quantized


def choose_layers(
    reference: LoadedModel,
    loaded: LoadedModel,
    dtype: torch.dtype,
    budget: float,
    windows: list[list[int]],
    progress: Progress,
) -> LayerChoice:
    """The layers that are not chosen keep the cache dtype that `loaded` has."""
    num_layers = len(loaded.cache_layout.specs)
    exact = without_rounding(loaded)
    one_layer_each = [_with_cache_dtype(exact, [layer], dtype) for layer in range(num_layers)]
    qualities = compare(exact, one_layer_each, windows, lambda done: progress(0.8 * done))
    sensitivities = [quality.kl for quality in qualities]
    least_sensitive_first = sorted(range(num_layers), key=sensitivities.__getitem__)

    # Errors add up only roughly, so a binary search measures how many layers stay within the budget.
    best = None
    low = 0
    high = num_layers
    while low <= high:
        count = (low + high) // 2
        layers = sorted(least_sensitive_first[:count])
        [quality] = compare(reference, [_with_cache_dtype(loaded, layers, dtype)], windows, lambda _: progress(0.9))
        if quality.kl <= budget:
            best = LayerChoice(sensitivities, layers, quality)
            low = count + 1
        else:
            high = count - 1
    if best is None:
        raise UsageError(f"the KL is {quality.kl:.2g} with no layer's cache quantized; give a --kl-budget above that")
    return best


def _with_cache_dtype(loaded: LoadedModel, layers: Sequence[int], dtype: torch.dtype) -> LoadedModel:
    dtypes = list(loaded.cache_layout.dtypes)
    for layer in layers:
        dtypes[layer] = dtype
    return replace(loaded, cache_layout=replace(loaded.cache_layout, dtypes=dtypes))
