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


@dataclass(frozen=True)
class Draw:
    """Picks the token at which the cumulative probability, in order of id, passes `number`."""

    token_filter: TokenFilter
    number: float  # in [0, 1)


@Op
def mask_scores(scores: Tensor, allowed: Tensor) -> Tensor:
    """float32 [vocab], with -inf where a token's bit is clear. `allowed` is uint8, with the lowest bit first."""
    bits = allowed[:, None] >> torch.arange(8, dtype=torch.uint8, device=allowed.device) & 1
    return scores.masked_fill(bits.flatten()[: len(scores)] == 0, -torch.inf)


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
def sample(rows: Sequence[Tensor], draws: Sequence[Draw | None]) -> Tensor:
    """float64 [rows, 2]: for each row of float32 scores [vocab], a token and the row's highest score.

    A row with no draw gets its argmax. The result stays on the device.
    """
    scores = torch.stack(list(rows))
    best, tokens = scores.max(1)
    for token_filter in dict.fromkeys(draw.token_filter for draw in draws if draw):
        own = [(row, draw.number) for row, draw in enumerate(draws) if draw and draw.token_filter == token_filter]
        indices, numbers = torch.tensor(own, dtype=torch.float64).to(scores.device, non_blocking=True).T
        indices = indices.long()
        sums = sampling_weights(scores[indices], token_filter).cumsum(1, dtype=torch.float64)
        sampled = torch.searchsorted(sums, numbers[:, None] * sums[:, -1:], right=True)[:, 0]
        tokens[indices] = torch.where(best[indices].isfinite(), sampled.clamp(max=scores.shape[1] - 1), tokens[indices])
    return torch.stack([tokens.double(), best.double()], dim=1)
