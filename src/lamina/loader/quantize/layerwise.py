"""Runs a model over many tokens with the weights of one layer in memory at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from lamina.cache import CacheShape, KVCache, LayerCache
from lamina.layers.embedding import Embedding
from lamina.layers.linear import LinearBase
from lamina.layers.moe import MoE
from lamina.loader.loaded_model import LoadedModel
from lamina.models.base import Decoder
from lamina.ops import ForwardBatch, PackedWeight


class LayerwiseModel:
    """It takes over the loading of a model that has been opened, and not yet run."""

    def __init__(self, loaded: LoadedModel) -> None:
        assert isinstance(loaded.model, Decoder)
        self.model = loaded.model
        self.num_layers = len(self.model.layers)
        self._backend = loaded.backend
        self._cache_layout = loaded.cache_layout
        self._sources = loaded.weight_store.pending_sources()

    @contextmanager
    def loading(self, *modules: nn.Module) -> Iterator[None]:
        weights = {weight for module in modules for weight in weights_of(module)}
        for weight in weights:
            self.reload(weight)
        with self._backend.dispatcher(immediate=True).running():
            yield
        for weight in weights:
            weight.unload()
        self._backend.release_scratch()

    def reload(self, weight: PackedWeight) -> None:
        weight.load(self._backend.allocate_weights(weight.nbytes), self._sources[weight].read)

    def embed(self, windows: list[list[int]]) -> Tensor:
        with self.loading(*(module for module in self.model.children() if isinstance(module, Embedding))):
            return self.model.embed(_batch_of(windows)).clone()

    def layers(self, windows: list[list[int]]) -> Iterator[tuple[nn.Module, Callable[[Tensor], Tensor]]]:
        """Each layer while it is loaded, and a function that runs it on the hidden states of all the windows."""
        batch = _batch_of(windows)
        shape = CacheShape(len(windows), batch.max_query_len)
        layout = self._cache_layout
        for layer, spec, dtype in zip(self.model.layers, layout.specs, layout.dtypes, strict=True):
            cache = KVCache.unshared(replace(layout, specs=[spec], dtypes=[dtype]), shape).layers[0]
            with self.loading(layer):
                yield layer, partial(_run_layer, layer, batch, cache)

    def last_hidden(self, windows: list[list[int]], progress: Callable[[float], None]) -> Tensor:
        """The head's input."""
        x = self.embed(windows)
        for index, (_, run) in enumerate(self.layers(windows)):
            progress(index / self.num_layers)
            x = run(x)
        return self.normalized(x)

    def normalized(self, hidden: Tensor) -> Tensor:
        """From the last layer's output to the head's input."""
        with self.loading(self.model.norm):
            return self.model.norm(hidden).clone()


def weights_of(module: nn.Module) -> Iterator[PackedWeight]:
    for part in module.modules():
        if isinstance(part, LinearBase):
            yield part.weight
        elif isinstance(part, Embedding):
            yield part.table
        elif isinstance(part, MoE):
            yield from (part.experts.gate_up, part.experts.down)


def _run_layer(layer: nn.Module, batch: ForwardBatch, cache: LayerCache, x: Tensor) -> Tensor:
    """The result is copied out of the back end's scratch memory, which is let go after each layer."""
    return layer(x, batch, cache).clone()


def _batch_of(windows: list[list[int]]) -> ForwardBatch:
    lengths = torch.tensor([len(window) for window in windows], dtype=torch.int32)
    return ForwardBatch(
        token_ids=torch.tensor([token for window in windows for token in window], dtype=torch.int32),
        slots=torch.arange(len(windows), dtype=torch.int32).repeat_interleave(lengths),
        positions=torch.cat([torch.arange(len(window), dtype=torch.int32) for window in windows]),
        rope_lengths=lengths.repeat_interleave(lengths),
        max_query_len=int(lengths.max()),
    )
