"""Loads a transformers model, and packs its weights for Lamina's kernels."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig

from lamina.checkpoint.hub import Location
from lamina.config import Settings
from lamina.errors import CheckpointError, LaminaError, first_line
from lamina.hf.model import TransformersModel
from lamina.hf.probe import probe_model, trial_tokens
from lamina.hf.weights import WeightProxy, install_proxies
from lamina.layers.weights import Weights
from lamina.utils import host


def build(location: Location, config: PreTrainedConfig, settings: Settings, weights: Weights) -> TransformersModel:
    if getattr(config, "quantization_config", None):
        raise CheckpointError(f"{location.name} is in fp8, which only Lamina's own definitions read; use the original")
    backend = weights.store.backend
    with _silence_transformers(), torch.no_grad():
        try:
            wrapped = _load(location, config, settings, backend.weight_dtype)
            model = TransformersModel(wrapped, install_proxies(wrapped))
            _pack_weights(model, weights)
            model.position_limit = _position_limit(model)
            with backend.dispatcher(immediate=True).running():
                probe_model(model, location.name)
        except LaminaError:
            raise
        except KeyError as error:
            raise CheckpointError(
                f"transformers does not know {error} in {location.name}; correct its config"
            ) from None
        except Exception as error:  # Whatever the family's own code raises.
            raise CheckpointError(f"transformers cannot run {location.name}: {first_line(error)}") from None
    return model


def _load(location: Location, config: PreTrainedConfig, settings: Settings, dtype: torch.dtype) -> Any:
    auto_model: Any = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        meta_model = auto_model.from_config(copy.deepcopy(config), trust_remote_code=settings.trust_remote_code)
    needed = sum(parameter.numel() for parameter in meta_model.parameters()) * dtype.itemsize
    host.require_memory(location.name, needed, "try a 16-bit dtype, or fewer layers with num_layers")
    has_soft_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    options = {
        "dtype": dtype,
        "trust_remote_code": settings.trust_remote_code,
        "attn_implementation": "eager" if has_soft_cap else None,  # SDPA silently ignores the cap.
        "experts_implementation": "eager",  # Only the plain loop over the experts calls `linear`.
    }
    if settings.weights == "random":
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return auto_model.from_config(config, **options).eval()
    model, report = auto_model.from_pretrained(
        location.folder,
        config=config,
        generation_config=transformers.GenerationConfig(),  # Lamina reads the checkpoint's itself, in any encoding.
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    problems = [f"lacks the tensor {name}" for name in sorted(report["missing_keys"])]
    for name, found, wanted in report["mismatched_keys"]:
        problems.append(f"has {name} as {list(found)}, not {list(wanted)}")
    if problems:
        raise CheckpointError(f"{location.name} {problems[0]}; check that config.json belongs to these weights")
    return model.eval()


def _pack_weights(model: TransformersModel, weights: Weights) -> None:
    # One token shows how many experts a token uses. A longer run adds the uses that only a prefill has.
    model.call_wrapped(torch.ones(1, 1, dtype=torch.int64))
    for weight in model.weights:
        weight.matrices_per_token = max(1, len(weight.used_matrices))
    logits = model.call_wrapped(trial_tokens(model.vocab_size)[:1])
    model.vocab_size = logits.shape[-1]  # It may differ from the config's.
    for weight in model.weights:
        weight.pack(weights, is_head=weight is model.head_weight)
    for parameter in model.wrapped.parameters():
        if not isinstance(parameter, WeightProxy):
            weights.register(parameter)


def _position_limit(model: TransformersModel) -> int | None:
    """Without RoPE, the configured length is a hard limit if some table has that size, or up to two more as in OPT."""
    length = getattr(model.config, "max_position_embeddings", None)
    if not length or model.has_rope or hasattr(model.config, "rope_theta"):
        return None
    table_shapes = [weight.shape for weight in model.weights if "embedding" in weight.uses]
    table_shapes += [buffer.shape for buffer in model.wrapped.buffers() if buffer.dim() > 1]
    has_position_table = any(length <= size <= length + 2 for shape in table_shapes for size in shape)
    return length if has_position_table else None


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Lamina reports what went wrong itself."""
    log = transformers.utils.logging
    verbosity = log.get_verbosity()
    had_progress_bars = log.is_progress_bar_enabled()
    log.set_verbosity(logging.ERROR)
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if had_progress_bars:
            log.enable_progress_bar()
