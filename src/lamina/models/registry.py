"""Finds and builds the definition for a config."""

import importlib
import pkgutil
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedConfig

from lamina.checkpoint.model_config import text_config
from lamina.errors import CheckpointError, UnsupportedModelError
from lamina.layers.weights import Weights
from lamina.models.base import Model

_MODULES = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}
# Model types whose text is computed as another's is. With one position for each token, M-RoPE is plain RoPE.
ALIASES = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2"}
FAMILIES = frozenset(_MODULES - {"base", "registry"} | ALIASES.keys())
# Multimodal models that hand a prompt of plain text to their text model unchanged, by where they publish its tensors.
WRAPPERS = {
    **dict.fromkeys(["gemma3", "kimi_k25", "llama4", "llava", "mistral3"], "language_model.model"),
    **dict.fromkeys(["gemma4", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"], "model.language_model"),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl"], "model"),
}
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
        weights = _text_weights(weights, WRAPPERS[config.model_type])
        config = text_config(config)
    if config.model_type not in FAMILIES:
        raise UnsupportedModelError(f"the model type {config.model_type!r}")
    family = importlib.import_module(f"lamina.models.{ALIASES.get(config.model_type, config.model_type)}").FAMILY
    varying = getattr(config, "per_layer_attributes", None) or set()
    if varying - getattr(family, "per_layer_fields", set()):
        raise UnsupportedModelError("per_layer_config")
    if getattr(config, "is_causal", True) is False:
        raise UnsupportedModelError("is_causal=false")
    for name in (*SIZES, *getattr(family, "sizes", ())):
        size = None if name in varying else getattr(config, name, None)
        if isinstance(size, int) and size < 1:
            raise CheckpointError(f"the config's {name} is {size}; it must be at least 1")
    weights.source.skip(lambda name: name.startswith("mtp."))  # The layers that draft further tokens.
    return family(config).build(weights)


def _text_weights(weights: Weights, place: str) -> Weights:
    """The towers and projectors beside the text model are left out on purpose, so they do not count as unused."""
    if place == "model":
        weights.source.skip(lambda name: "visual" in name.split("."))
    else:
        weights.source.skip(lambda name: {"language_model", "lm_head"}.isdisjoint(name.split(".")))
    if place == "language_model.model":
        # transformers saves Kimi K2.5's layers under the name of its vision tower's.
        weights.source.rename(lambda name: name.replace("language_model.model.blocks.", "language_model.model.layers."))
        return weights.base_model("language_model")
    return replace(weights, nests_text_model=place == "model.language_model")
