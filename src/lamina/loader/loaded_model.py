"""An opened model, with all that is needed to run it."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedConfig

from lamina.cache import CacheLayout
from lamina.checkpoint.loader import Loader
from lamina.config import Settings
from lamina.loader.calibration.fp8 import Fp8Calibration
from lamina.models.base import Model
from lamina.ops import native
from lamina.ops.card import Card
from lamina.ops.kv_formats import KV_DTYPES
from lamina.runner import ModelRunner
from lamina.runner.captured import CardRunner
from lamina.runner.compiled import Compiler


@dataclass(frozen=True)
class LoadedModel:
    name: str
    settings: Settings  # as given
    config: PreTrainedConfig  # of the text model
    tokenizer: Any
    generation_settings: dict[str, Any]
    model: Model
    loader: Loader
    layout: CacheLayout
    kernels: native.Kernels | None  # None: PyTorch's ops
    threads: int
    compiler: Compiler | None
    flow: Fp8Calibration | None  # of a QUANT_CONFIG
    card: Card | None

    def new_runner(self) -> ModelRunner:
        if self.card:
            return CardRunner(self.model, self.card, self.compiler)
        return ModelRunner(self.model, self.kernels, self.compiler)

    def watchable(self) -> "LoadedModel":
        """The same model, in steps that show Python every op and only live tokens."""
        return replace(self, compiler=None, card=self.card and replace(self.card, captures=False))

    @property
    def trained_length(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    def dot_for(self, tokens: int) -> str:
        """How most of the products multiply, in a step of this size."""
        sizes = Counter[str]()
        for matrix in self.loader.matrices:
            if self.card:
                sizes[self.card.dot_for(matrix)] += matrix.outputs * matrix.inputs
            elif self.kernels:
                sizes[self.kernels.dot_for(matrix.format, tokens)] += matrix.outputs * matrix.inputs
        return max(sizes, key=sizes.__getitem__, default="float32")

    def describe(self) -> dict[str, Any]:
        """The settings as they took effect: no "auto" is left."""
        sharding, dot = self.loader.sharding, self.dot_for(2**30)
        has_own_ops = self.kernels or (self.card and not self.card.references)
        names = {dtype: name for name, dtype in KV_DTYPES.items()}
        cache = {str(index): names[dtype] for index, dtype in enumerate(self.layout.dtypes)}
        return {
            "model": self.name,
            "weights": self.settings.weights,
            "num_layers": self.config.num_hidden_layers,
            "device": str(self.layout.device),
            "mode": self.compiler.mode if self.compiler else "graph" if has_own_ops else "eager",
            "model_impl": "lamina" if self.model.written_in_ops else "transformers",
            "dtype": names[self.loader.dtype],
            "kv_dtype": cache if len({*cache.values()}) > 1 else cache["0"],
            "quant": self.settings.format_name or self.settings.recipe_path,
            "quantised_activations": dot == "fp8" or bool(self.flow and self.flow.recipe.mode == "quantize"),
            "enable_nvfp4": self.settings.enable_nvfp4,
            "threads": self.threads,
            "dot": dot,
            "max_cache_len": self.settings.max_cache_len,
            "ranks": sharding.mlp.size,
            "parallel": None if sharding.mlp.size == 1 else "ep" if sharding.whole_experts else "tp",
        } | ({"offload_cache": self.layout.offloaded} if self.card else {})
