"""Short trial runs that show which cache a transformers model needs, and how it may be batched."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from lamina.cache import AttentionSpec, CacheLayout, CacheShape, KVCache, LayerSpec
from lamina.errors import notice
from lamina.hf.layer_kinds import is_plain_attention
from lamina.hf.model import SupportedFeatures, TransformersModel
from lamina.hf.state import StateSpec
from lamina.ops import AttentionWindow, ForwardBatch
from lamina.utils.memory import tensors_in

TOLERANCE = 1e-4  # relative to the largest logit, between two ways to the same result in float32
TRIAL_LENGTH = 6

Schedule = Sequence[Mapping[int, int]]  # For each step, the number of tokens that each slot takes.
KV_CACHE_TRIAL: Schedule = ({0: 3}, {1: 2}, {0: 1}, {0: 1})
FEATURE_TRIALS: dict[str, Schedule] = {
    "chunked_prefill": ({0: 3}, {0: 3}),
    "batching": ({0: 3, 1: 3}, {0: 1, 1: 1}, {1: 1}),
    "padded_decode": ({0: 1}, {1: 4}, {0: 1, 1: 1}, {0: 1, 1: 1}),
}


def trial_tokens(model: TransformersModel) -> Tensor:
    """[2, TRIAL_LENGTH], without the first few ids, which are often special tokens."""
    generator = torch.Generator().manual_seed(0)
    size = model.vocab_size
    return torch.randint(min(4, size - 1), size, (2, TRIAL_LENGTH), generator=generator).to(model.device)


def probe_model(model: TransformersModel, name: str) -> None:
    """Sets the model's `layer_specs` and `features`."""
    tokens = trial_tokens(model)
    expected = torch.cat([model.call_wrapped(sequence[None], num_logits=TRIAL_LENGTH) for sequence in tokens])

    def passes(features: SupportedFeatures, schedule: Schedule) -> bool:
        model.features = features
        try:
            return _logits_match(model, tokens, expected, schedule)
        except Exception:  # Code that is not written for a case can fail in any way.
            return False

    model.layer_specs = infer_cache_specs(model)
    supported = SupportedFeatures(chunked_prefill=False, batching=False, padded_decode=False)
    if not (model.layer_specs and passes(supported, KV_CACHE_TRIAL)):
        notice(f"{name} cannot use Lamina's cache, so every step runs its whole sequence again; that is slow")
        model.features = replace(supported, kv_cache=False)
        return
    trials = dict(FEATURE_TRIALS)
    has_growing_state = any(isinstance(spec, StateSpec) and spec.token_bytes for spec in model.layer_specs)
    if has_growing_state or getattr(model.config, "attn_temperature_tuning", False):
        del trials["padded_decode"]  # Both depend on the padded length, which a trial this short may not reveal.
    for feature, schedule in trials.items():
        candidate = replace(supported, **{feature: True})
        if passes(candidate, schedule):
            supported = candidate
    model.features = supported


def infer_cache_specs(model: TransformersModel) -> list[LayerSpec]:
    """From what each layer stores in transformers' own cache, after two tokens and after four; or none."""
    tokens = trial_tokens(model)[:1]

    def layers_after(length: int) -> list[object]:
        cache = cache_utils.DynamicCache(config=model.config)
        model.call_wrapped(tokens[:, :length], cache)
        return list(cache.layers)

    try:
        layers = zip(layers_after(2), layers_after(4), strict=True)
        return [_attention_spec(after_four) or _state_spec(after_two, after_four) for after_two, after_four in layers]
    except Exception:  # Its code takes no such cache.
        return []


def _attention_spec(layer: Any) -> AttentionSpec | None:
    if not is_plain_attention(layer) or layer.keys is None or layer.values is None:
        return None
    num_heads = layer.keys.shape[1]
    if layer.values.shape[1] != num_heads:
        return None
    # A chunked layer counts as sliding: a chunk lies within a window of its size, and the model masks the rest.
    window = AttentionWindow(sliding=getattr(layer, "sliding_window", None))
    return AttentionSpec(num_heads, layer.keys.shape[3], layer.values.shape[3], window)


def _state_spec(after_two: object, after_four: object) -> StateSpec:
    growth = _nbytes(after_four) - _nbytes(after_two)
    return StateSpec(slot_bytes=max(0, _nbytes(after_two) - growth), token_bytes=growth // 2)


def _nbytes(state: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(state))


def _logits_match(model: TransformersModel, tokens: Tensor, expected: Tensor, schedule: Schedule) -> bool:
    specs = model.cache_specs()
    layout = CacheLayout(specs, [torch.float32] * len(specs), model.device)
    cache = KVCache.unshared(layout, CacheShape(len(tokens), TRIAL_LENGTH))
    num_computed = [0] * len(tokens)
    for step in schedule:
        places = [(slot, num_computed[slot] + offset) for slot, count in step.items() for offset in range(count)]
        slots, positions = torch.tensor(places, dtype=torch.int32, device=model.device).T
        batch = ForwardBatch(tokens[slots, positions], slots, positions, positions + 1, max(step.values()))
        logits = model.run(batch, cache.layers, torch.arange(len(places)))
        if (logits - expected[slots, positions]).abs().max() > TOLERANCE * expected.abs().max():
            return False
        for slot, count in step.items():
            num_computed[slot] += count
    return True
