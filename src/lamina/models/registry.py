"""Finds and builds the definition for a config."""

import importlib
import pkgutil

from transformers import PreTrainedConfig

from lamina.checkpoint.weights import Weights
from lamina.errors import CheckpointError, UnsupportedModelError
from lamina.models import families
from lamina.models.base import Model

FAMILIES = frozenset(module.name for module in pkgutil.iter_modules(families.__path__))

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


def build(config: PreTrainedConfig, weights: Weights) -> Model:
    """Raises UnsupportedModelError, whose message names what is lacking, rather than ignore a part of the config."""
    if config.model_type not in FAMILIES:
        raise UnsupportedModelError(f"the model type {config.model_type!r}")
    if getattr(config, "is_heterogeneous", False):
        raise UnsupportedModelError("per_layer_config")
    if getattr(config, "is_causal", True) is False:
        raise UnsupportedModelError("is_causal=false")
    for name in SIZES:
        size = getattr(config, name, None)
        if isinstance(size, int) and size < 1:
            raise CheckpointError(f"the config's {name} is {size}; it must be at least 1")
    family = importlib.import_module(f"{families.__name__}.{config.model_type}").FAMILY
    return family(config).build(weights)
