"""Checks a generation's logits against those of the PyTorch references, which get all its tokens as one prefill."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lamina.bench.same_routing import Choices, following
from lamina.engine.completion import Completion
from lamina.engine.core import EngineCore
from lamina.engine.planning import LOGIT_BYTES
from lamina.loader.loaded_model import LoadedModel

MAX_LOGITS_BYTES = 2**27  # The check covers every step, or as many as have logits of this size.

# Tolerances are fractions of the largest logit. Two correct computations can round a cache entry to neighbouring
# codes, so the cache's dtype sets a floor.
DTYPE_TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2, torch.int8: 6e-2}
FP8_CACHE_TOLERANCE = 0.15
MIN_ROUTING_TOLERANCE = 0.05  # a share of the choices of experts, of which a short run has few
FP8_ACTIVATION_TOLERANCE = 0.5
COMPUTE_TYPE_TOLERANCES = {
    "float32": 0,
    "int16": 1e-2,
    "amx": 1e-2,
    "int8": 0.3,  # On random tokens, SmolLM2-135M's worst step is 0.02 to 0.16 off.
    "float16": 2e-2,
    "bfloat16": 0.1,
    "fp8": FP8_ACTIVATION_TOLERANCE,
}


@dataclass(frozen=True)
class Check:
    passed: bool
    reason: str | None  # for a failure
    error: float | None = None  # the largest difference at any step, relative to that step's largest logit
    tolerance: float | None = None
    steps: int = 0


def checkable_steps(num_sequences: int, vocab_size: int, output_length: int) -> int:
    step_bytes = LOGIT_BYTES * num_sequences * vocab_size
    return min(output_length, max(2, MAX_LOGITS_BYTES // step_bytes))


def check_generation(
    loaded: LoadedModel, prompts: Sequence[list[int]], completions: Sequence[Completion], choices: Choices | None
) -> Check:
    """Every sequence's logits must be finite. The first sequence and the last are also computed again.

    `choices` are a mixture's, in a run of the same generation.
    """
    all_logits = [completion.logits for completion in completions if completion.logits is not None]
    if not all(logits.isfinite().all() for logits in all_logits):
        return Check(False, "the logits hold NaN or infinity")
    if any((logits.amax(-1) == logits.amin(-1)).any() for logits in all_logits):
        return Check(False, "every token has the same logit")
    tolerance = _tolerance(loaded, all_logits[0].dtype)
    errors_by_sequence = []
    for index in {0, len(completions) - 1}:
        prompt = prompts[index * len(prompts) // len(completions)]
        new_tokens = completions[index].token_ids
        if choices:
            with following(loaded.model, choices) as agreed:
                expected = reference_logits(loaded, prompt, new_tokens)
            disputed = 1 - float(torch.cat(agreed).float().mean())
            if disputed > max(tolerance, MIN_ROUTING_TOLERANCE):
                return Check(False, f"{disputed:.0%} of the chosen experts differ from the reference's")
        else:
            expected = reference_logits(loaded, prompt, new_tokens)
        errors_by_sequence.append((all_logits[index].float() - expected).abs().amax(-1) / expected.abs().amax(-1))
    errors = torch.cat(errors_by_sequence)
    if not errors.isfinite().all():
        return Check(False, "the reference logits hold NaN or infinity")
    # The run that gave the choices has no padding and skips no token, so it may still break a tie its own way.
    error = float(errors.median() if choices else errors.max())
    reason = f"the logits differ from the reference by {error:.2g}, over {tolerance:g}" if error > tolerance else None
    return Check(reason is None, reason, error, tolerance, steps=max(map(len, all_logits)))


def reference_logits(loaded: LoadedModel, prompt: list[int], new_tokens: list[int]) -> Tensor:
    """[new tokens, vocab]: those from which each was chosen."""
    core = EngineCore.for_prefill(loaded.with_backend(loaded.backend.on_references()))
    chunks = core.prefill(
        prompt + new_tokens[:-1], lambda logits, _: logits.cpu(), first_logit=len(prompt) - 1, prompt_length=len(prompt)
    )
    return torch.cat(list(chunks))


def _tolerance(loaded: LoadedModel, logits_dtype: torch.dtype) -> float:
    if any(weight.input_hook for weight in loaded.weight_store.packed):
        return FP8_ACTIVATION_TOLERANCE
    dtypes = [*loaded.cache_layout.dtypes, logits_dtype]
    for_dtypes = max(DTYPE_TOLERANCES.get(dtype, FP8_CACHE_TOLERANCE) for dtype in dtypes)
    compute_types = {loaded.backend.compute_type(weight) for weight in loaded.weight_store.packed}
    return max([for_dtypes, *(COMPUTE_TYPE_TOLERANCES[name] for name in compute_types)])
