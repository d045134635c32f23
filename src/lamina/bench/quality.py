"""How far a model's predictions are from a reference's, on a text, holding only a few positions' logits at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lamina.cache import CacheShape, KVCache
from lamina.engine.text import Text
from lamina.errors import LaminaError, UsageError, notice
from lamina.loader.loaded_model import LoadedModel
from lamina.ops import AttentionOptions
from lamina.runner import GraphKey, ScheduledSequence
from lamina.utils import devices, host

STEP_LOGITS = 2**23  # Steps are cut so that their logits are about this many numbers.
LONGEST_TOKEN = 32  # characters; only so much of a text is tokenised as could be needed

Progress = Callable[[float], None]


@dataclass
class Quality:
    """Sums over the positions so far."""

    positions: int = 0
    kl_sum: float = 0.0
    surprise_sum: float = 0.0
    reference_surprise_sum: float = 0.0
    agreements: int = 0

    @property
    def kl(self) -> float:
        return max(0.0, self.kl_sum / self.positions)

    def add(self, reference: Tensor, own: Tensor, targets: Tensor) -> None:
        """From log probabilities, [positions, vocab]."""
        self.positions += len(targets)
        self.kl_sum += float(torch.linalg.vecdot(reference.exp(), reference - own).sum())
        self.surprise_sum -= float(own.gather(1, targets[:, None]).sum())
        self.reference_surprise_sum -= float(reference.gather(1, targets[:, None]).sum())
        self.agreements += int((own.argmax(1) == reference.argmax(1)).sum())
        if not math.isfinite(self.kl_sum):
            raise LaminaError("the logits hold NaN or infinity, so there is nothing to compare; check the weights")

    def metrics(self) -> dict[str, float]:
        return {
            "tokens": self.positions,
            "perplexity": math.exp(min(700, self.surprise_sum / self.positions)),
            "reference_perplexity": math.exp(min(700, self.reference_surprise_sum / self.positions)),
            "kl_divergence": self.kl,
            "top1_agreement": self.agreements / self.positions,
        }


def windows_of(text: str, loaded: LoadedModel, context: int, max_tokens: int) -> list[list[int]]:
    """The text's first tokens, cut into pieces that each start afresh."""
    kept = text[: max_tokens * LONGEST_TOKEN]
    ids = Text(loaded.tokenizer, loaded.model.vocab_size).token_ids(kept, "the text")
    if len(ids) < 2:
        raise UsageError("the text has only one token; give at least two")
    if len(ids) > max_tokens or len(kept) < len(text):
        notice(f"using the text's first {min(len(ids), max_tokens):,} tokens; --max-tokens sets that")
    ids, context = ids[:max_tokens], min(context, loaded.model.position_limit or context)
    return [ids[start : start + context] for start in range(0, len(ids) - 1, context)]


def in_float32(loaded: LoadedModel) -> LoadedModel:
    """The same weights, with products that round nothing."""
    card = loaded.card and replace(loaded.card, references=True, captures=False)
    return replace(loaded, kernels=loaded.kernels and replace(loaded.kernels, dot="float32"), card=card)


def with_cache(loaded: LoadedModel, dtypes: Sequence[torch.dtype]) -> LoadedModel:
    return replace(loaded, layout=replace(loaded.layout, dtypes=dtypes))


def compare(
    reference: LoadedModel, models: Sequence[LoadedModel], windows: list[list[int]], progress: Progress
) -> list[Quality]:
    extent = CacheShape(1, max(map(len, windows)))
    loaders = {id(loaded.loader): loaded.loader for loaded in (reference, *models)}.values()
    needed = sum(loader.pending_bytes for loader in loaders) + sum(
        m.layout.nbytes(extent) for m in (reference, *models)
    )
    devices.require_memory(
        reference.layout.device, "this comparison", needed, "shorten --context, or compare fewer formats at once"
    )
    for loader in loaders:
        loader.load()
    qualities = [Quality() for _ in models]
    with host.torch_threads(reference.threads):
        for index, window in enumerate(windows):
            runs = [_predictions(loaded, window[:-1]) for loaded in models]
            for positions, expected in _predictions(reference, window[:-1]):
                targets = torch.tensor(window[positions.start + 1 : positions.stop + 1], device=reference.layout.device)
                for quality, run in zip(qualities, runs, strict=True):
                    quality.add(expected, next(run)[1], targets)
                progress((index + positions.stop / len(window)) / len(windows))
    return qualities


def _predictions(loaded: LoadedModel, tokens: list[int]) -> Iterator[tuple[range, Tensor]]:
    runner, cache = loaded.new_runner(), KVCache(loaded.layout, CacheShape(1, len(tokens)))
    size = min(512, max(16, STEP_LOGITS // loaded.model.vocab_size))
    for start in range(0, len(tokens), size):
        part = tokens[start : start + size]
        feeds = [ScheduledSequence(0, part, start, len(tokens), len(part))]
        # Not bound to a name: a paused generator must hold no logits.
        yield (
            range(start, feeds[0].end),
            runner.run(cache, feeds, GraphKey.exact(feeds, AttentionOptions())).log_softmax(-1),
        )


@dataclass(frozen=True)
class LayerChoice:
    sensitivities: list[float]  # the KL that each layer's cache causes alone
    layers: list[int]  # those that can take the format within the budget
    quality: Quality  # measured, with them all in it


def choose_layers(
    reference: LoadedModel,
    loaded: LoadedModel,
    dtype: torch.dtype,
    budget: float,
    windows: list[list[int]],
    progress: Progress,
) -> LayerChoice:
    """`loaded` has its cache in the format that the other layers keep."""

    def quantised(layers: Sequence[int], base: LoadedModel = loaded) -> LoadedModel:
        return with_cache(base, [dtype if index in layers else own for index, own in enumerate(base.layout.dtypes)])

    exact, depth = in_float32(loaded), len(loaded.layout.specs)
    alone = compare(
        exact, [quantised([index], exact) for index in range(depth)], windows, lambda done: progress(0.8 * done)
    )
    sensitivities = [quality.kl for quality in alone]
    order = sorted(range(depth), key=sensitivities.__getitem__)
    # Errors add up only roughly, so the largest count that is within the budget is found by measuring.
    low, high, best = -1, depth, None
    while low < high:
        count = (low + high + 1) // 2
        [quality] = compare(reference, [quantised(order[:count])], windows, lambda _: progress(0.9))
        low, high, best = (count, high, quality) if quality.kl <= budget else (low, count - 1, best)
    if best is None:
        raise UsageError(f"the KL is {quality.kl:.2g} with no layer's cache quantised; give a --kl-budget above that")
    return LayerChoice(sensitivities, sorted(order[:low]), best)
