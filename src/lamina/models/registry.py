"""Finds and builds the definition for a config."""

import importlib
import pkgutil
from pathlib import Path

from transformers import PreTrainedConfig

from lamina.checkpoint.model_config import text_config
from lamina.errors import CheckpointError, UnsupportedModelError
from lamina.layers.weights import Weights
from lamina.models.base import Model

_MODULES = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}
FAMILIES = frozenset(_MODULES - {"base", "registry"})

# Multimodal models that hand a prompt of plain text to their text model unchanged.
WRAPPERS = frozenset({"gemma3", "llama4", "llava", "mistral3"})

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "n_inner",
    "ffn_hidden_size",
    "moe_intermediate_size",
    "kv_lora_rank",
    "q_lora_rank",
    "decoder_sparse_step",
    "query_pre_attn_scalar",
)


def build(config: PreTrainedConfig, weights: Weights) -> Model:
    """Raises UnsupportedModelError, whose message names what is lacking, rather than ignore a part of the config."""
    if config.model_type in WRAPPERS:
        config = text_config(config)
        weights = _text_weights(weights)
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
    family = importlib.import_module(f"lamina.models.{config.model_type}").FAMILY
    return family(config).build(weights)


def _text_weights(weights: Weights) -> Weights:
    """The towers and projectors beside the text model are left out on purpose, so they do not count as unused."""
    weights.source.skip(lambda name: {"language_model", "lm_head"}.isdisjoint(name.split(".")))
    return weights.base_model("language_model")
