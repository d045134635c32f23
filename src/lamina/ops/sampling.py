"""From scores to tokens. The filters and their order are transformers': temperature, top-k, top-p, then min-p."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lamina.ops.op import Op

TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class TokenFilter:
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    min_tokens: int = 1  # No filter leaves fewer.


@Op
def sampling_weights(scores: Tensor, token_filter: TokenFilter) -> Tensor:
    """[rows, vocab]: probabilities relative to the likeliest token's, and zero for the tokens that are filtered out."""
    vocab_size = scores.shape[1]
    weights = ((scores - scores.amax(1, keepdim=True)) / max(token_filter.temperature, TINY)).exp()
    top_k = max(token_filter.top_k, token_filter.min_tokens)
    if token_filter.top_k and top_k < vocab_size:
        weights = weights * (scores >= scores.topk(top_k).values[:, -1:])
    cutoff = weights.new_full((len(weights), 1), token_filter.min_p)
    if token_filter.top_p < 1:
        descending = weights.sort(descending=True).values
        sums = descending.cumsum(1, dtype=torch.float64)
        last_kept = torch.searchsorted(sums, token_filter.top_p * sums[:, -1:]).clamp(max=vocab_size - 1)
        cutoff = cutoff.maximum(descending.gather(1, last_kept))
    if token_filter.min_tokens > 1:
        cutoff = cutoff.minimum(weights.topk(min(token_filter.min_tokens, vocab_size)).values[:, -1:])
    return weights * (weights >= cutoff.clamp(min=TINY))


@Op
def sample(rows: Sequence[Tensor], token_filter: TokenFilter, draws: Sequence[float]) -> list[tuple[int, float]]:
    """For each row of float32 scores [vocab], a token and the row's highest score. Only those leave the device.

    With a random number in [0, 1) for each row, the token is sampled. With none, it is the argmax.
    """
    scores = torch.stack(list(rows))
    best, tokens = scores.max(1)
    if draws:
        sums = sampling_weights(scores, token_filter).cumsum(1, dtype=torch.float64)
        targets = torch.tensor(draws, dtype=torch.float64, device=scores.device)[:, None] * sums[:, -1:]
        sampled = torch.searchsorted(sums, targets, right=True)[:, 0].clamp(max=scores.shape[1] - 1)
        tokens = torch.where(best.isfinite(), sampled, tokens)
    pairs = torch.stack([tokens.double(), best.double()], dim=1).tolist()
    return [(int(token), score) for token, score in pairs]
