"""Was the model right? Holds a generation's logits against the PyTorch references, run in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lamina.bench.routing import routers_of
from lamina.cache import CacheShape, KVCache
from lamina.engine.scheduler import prefill_steps
from lamina.engine.sequence import Completion
from lamina.loader.loaded_model import LoadedModel
from lamina.ops import AttentionOptions
from lamina.runner import GraphKey, ModelRunner, ScheduledSequence
from lamina.utils import host

LOGITS_BYTES = 2**27  # The check covers every step, or as many as have logits of this size.

# Of the largest logit. Two right computations can round an entry to neighbouring codes, so the cache sets the floor.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2, torch.int8: 6e-2}
COARSEST_TOLERANCE, ROUNDED_INPUTS_TOLERANCE = 0.15, 0.5
DOT_TOLERANCES = {
    "float32": 0,
    "int16": 1e-2,
    "amx": 1e-2,
    "float16": 2e-2,
    "bfloat16": 0.1,
    "fp8": ROUNDED_INPUTS_TOLERANCE,
}


@dataclass(frozen=True)
class Check:
    passed: bool
    reason: str | None  # for a failure
    error: float | None = None  # the largest difference at any step, relative to that step's largest logit
    tolerance: float | None = None
    steps: int = 0


def checkable_steps(rows: int, vocab_size: int, output_length: int) -> int:
    return min(output_length, max(2, LOGITS_BYTES // (4 * rows * vocab_size)))


def check_generation(loaded: LoadedModel, prompts: Sequence[list[int]], completions: Sequence[Completion]) -> Check:
    """Every row must be finite. The first and the last are also computed again."""
    logits = [done.logits for done in completions if done.logits is not None]
    if not all(row.isfinite().all() for row in logits):
        return Check(False, "the logits hold NaN or infinity")
    if any((row.amax(-1) == row.amin(-1)).any() for row in logits):
        return Check(False, "every token has the same logit")
    errors = []
    for index in {0, len(completions) - 1}:
        prompt = prompts[index * len(prompts) // len(completions)]
        expected = reference_logits(loaded, prompt, completions[index].token_ids)
        errors.append((logits[index].float() - expected).abs().amax(-1) / expected.abs().amax(-1))
    if not torch.cat(errors).isfinite().all():
        return Check(False, "the reference logits hold NaN or infinity")
    # A close call between two experts may rightly go either way, and change that step a lot.
    error = float(torch.cat(errors).median() if routers_of(loaded.model) else torch.cat(errors).max())
    tolerance = max(TOLERANCES.get(dtype, COARSEST_TOLERANCE) for dtype in (*loaded.layout.dtypes, logits[0].dtype))
    tolerance = max(tolerance, DOT_TOLERANCES[loaded.dot_for(2**30)])
    if any(matrix.on_input for matrix in loaded.loader.matrices):
        tolerance = ROUNDED_INPUTS_TOLERANCE
    reason = f"the logits differ from the reference by {error:.2g}, over {tolerance:g}" if error > tolerance else None
    return Check(reason is None, reason, error, tolerance, max(map(len, logits)))


def reference_logits(loaded: LoadedModel, prompt: list[int], new_tokens: list[int]) -> Tensor:
    """[new tokens, vocab]: those from which each was chosen."""
    tokens = prompt + new_tokens[:-1]
    runner, cache = ModelRunner(loaded.model, None), KVCache(loaded.layout, CacheShape(1, len(tokens)))
    chunks = []
    with host.torch_threads(loaded.threads):
        for step in prefill_steps({0: range(len(tokens))}, runner.step_tokens):
            start, stop = step[0].start, step[0].stop
            feeds = [
                ScheduledSequence(0, tokens[start:stop], start, len(prompt), max(0, stop - max(start, len(prompt) - 1)))
            ]
            chunks.append(runner.run(cache, feeds, GraphKey.exact(feeds, AttentionOptions())).cpu())
    return torch.cat(chunks)
