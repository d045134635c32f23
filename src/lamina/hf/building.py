"""Loads a transformers model, and finds out by short trial runs how it may be driven."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from lamina.cache import CacheLayout, CacheShape, KVCache
from lamina.checkpoint.hub import Location
from lamina.checkpoint.weights import Weights
from lamina.config import Settings
from lamina.errors import CheckpointError, LaminaError, first_line, notice
from lamina.hf.cache import observed_specs
from lamina.hf.model import Abilities, TransformersModel
from lamina.hf.weights import replace_matrices
from lamina.ops import ForwardBatch
from lamina.ops.native import Kernels
from lamina.ops.tape import Tape
from lamina.utils import host

AGREEMENT = 1e-4  # of the largest logit, between two ways to the same result in float32
TRIAL_TOKENS = 6


def build(
    location: Location, config: Any, settings: Settings, weights: Weights, kernels: Kernels | None
) -> TransformersModel:
    if getattr(config, "quantization_config", None):
        raise CheckpointError(f"{location.name} is in fp8, which only Lamina's own definitions read; use the original")
    with _quiet(), torch.no_grad():
        try:
            wrapped = _load(location, config, settings, weights.loader.dtype)
            model = TransformersModel(wrapped, replace_matrices(wrapped))
            _pack(model, weights)
            with Tape(kernels).running() if kernels else nullcontext():
                _find_abilities(model, location.name)
        except LaminaError:
            raise
        except KeyError as error:
            raise CheckpointError(
                f"transformers does not know {error} in {location.name}; correct its config"
            ) from None
        except Exception as error:  # Whatever the family's own code raises.
            raise CheckpointError(f"transformers cannot run {location.name}: {first_line(error)}") from None
    return model


def _load(location: Location, config: Any, settings: Settings, dtype: torch.dtype) -> Any:
    auto, trust = transformers.AutoModelForCausalLM, {"trust_remote_code": settings.trust_remote_code}
    with torch.device("meta"):
        outline = auto.from_config(copy.deepcopy(config), **trust)
    needed = sum(parameter.numel() for parameter in outline.parameters()) * dtype.itemsize
    host.require_memory(location.name, needed, "try a 16-bit dtype, or fewer layers with num_layers")
    # The fused attention drops soft caps without a word, and only the plain loop over experts calls `linear`.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    how = {"dtype": dtype, "experts_implementation": "eager", "attn_implementation": "eager" if capped else None}
    if settings.weights == "random":
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return auto.from_config(config, **how, **trust).eval()
    how["generation_config"] = transformers.GenerationConfig()  # Lamina has read the checkpoint's, in any encoding.
    model, report = auto.from_pretrained(
        location.folder, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **how, **trust
    )
    problems = [f"lacks the tensor {name}" for name in sorted(report["missing_keys"])]
    problems += [
        f"has {name} as {list(found)}, not {list(wanted)}" for name, found, wanted in report["mismatched_keys"]
    ]
    if problems:
        raise CheckpointError(f"{location.name} {problems[0]}; check that config.json belongs to these weights")
    return model.eval()


def _pack(model: TransformersModel, weights: Weights) -> None:
    model.call(torch.ones(1, 1, dtype=torch.int64), None, 1)
    for holder in model.holders:
        holder.per_token = max(1, len(holder.hit))
    model.vocab_size = model.call(_trial_tokens(model)[:1], None, 1).shape[-1]
    for holder in model.holders:
        holder.pack(weights, is_head=holder is model.head)
    for parameter in model.wrapped.parameters():
        if not hasattr(parameter, "holder"):
            weights.keep(parameter)
    if not model.is_rotary and not hasattr(model.config, "rope_theta"):
        model.position_limit = _table_length(model)


def _table_length(model: TransformersModel) -> int | None:
    """The configured length is a hard limit where some table has about that many rows."""
    length = getattr(model.config, "max_position_embeddings", None)
    tables = [holder.shape for holder in model.holders if "lookup" in holder.uses]
    tables += [buffer.shape for buffer in model.wrapped.buffers() if buffer.dim() > 1]
    return length if length and any(length <= size <= length + 2 for shape in tables for size in shape) else None


def _find_abilities(model: TransformersModel, name: str) -> None:
    tokens = _trial_tokens(model)
    expected = torch.cat([model.call(row[None], None, TRIAL_TOKENS) for row in tokens])

    def works(abilities: Abilities, *steps: dict[int, int]) -> bool:
        model.abilities = abilities
        try:
            return bool(specs) and _agrees(model, tokens, expected, steps)
        except Exception:  # Code that is not written for a case fails in any way.
            return False

    try:
        specs = model.specs = observed_specs(
            model.config, lambda cache, count: model.call(tokens[:1, :count], cache, 1)
        )
    except Exception:
        specs = []
    can = Abilities(continues=False, batches=False, pads=False)
    if not works(can, {0: 3}, {1: 2}, {0: 1}, {0: 1}):
        notice(f"{name} cannot use Lamina's cache, so every step runs its whole row again; that is slow")
        model.abilities = replace(can, caches=False)
        return
    trials = {
        "continues": ({0: 3}, {0: 3}),
        "batches": ({0: 3, 1: 3}, {0: 1, 1: 1}, {1: 1}),
        "pads": ({0: 1}, {1: 4}, {0: 1, 1: 1}, {0: 1, 1: 1}),
    }
    grows = any(getattr(spec, "token_bytes", 0) for spec in specs)
    if grows or getattr(model.config, "attn_temperature_tuning", False):  # These go by a row's padded length.
        del trials["pads"]
    for ability, steps in trials.items():
        if works(tried := replace(can, **{ability: True}), *steps):
            can = tried
    model.abilities = can


def _agrees(model: TransformersModel, tokens: Tensor, expected: Tensor, steps: tuple[dict[int, int], ...]) -> bool:
    """Each step says how many tokens each row takes."""
    specs = model.cache_specs()
    layout = CacheLayout(specs, [torch.float32] * len(specs), torch.device("cpu"))
    cache, done = KVCache(layout, CacheShape(len(tokens), TRIAL_TOKENS)), [0] * len(tokens)
    for counts in steps:
        places = [(row, done[row] + offset) for row, count in counts.items() for offset in range(count)]
        rows, positions = torch.tensor(places, dtype=torch.int32).T
        step = ForwardBatch(tokens[rows, positions], rows, positions, positions + 1, max(counts.values()))
        error = (model.run(step, cache.layers, torch.arange(len(rows))) - expected[rows, positions]).abs().max()
        if error > AGREEMENT * expected.abs().max():
            return False
        for row, count in counts.items():
            done[row] += count
    return True


def _trial_tokens(model: TransformersModel) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(min(4, model.vocab_size - 1), model.vocab_size, (2, TRIAL_TOKENS), generator=generator)


@contextmanager
def _quiet() -> Iterator[None]:
    """Lamina reports what went wrong, once."""
    log = transformers.utils.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity(logging.ERROR)
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()
