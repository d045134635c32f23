"""The choices of sampling.py, made for a whole batch on the GPU: only the tokens come back to the host."""

from collections import abc

import torch
from torch import Tensor

from lamina.engine.options import Options
from lamina.engine.sampling import TINY, banned_tokens
from lamina.engine.sequence import Sequence


def choose_on_card(
    logits: Tensor, sequences: abc.Sequence[Sequence], options: Options, draws: abc.Sequence[float]
) -> list[tuple[int, float]]:
    """Each row's token and its best score. `draws` has a random number for each row, or is empty."""
    scores = _penalised(logits.float(), sequences, options)
    best, tokens = scores.max(1)
    if draws:
        bounds = _weights(scores, best[:, None], options).cumsum(1, dtype=torch.float64)
        marks = torch.tensor(draws, dtype=torch.float64, device=logits.device)[:, None] * bounds[:, -1:]
        sampled = torch.searchsorted(bounds, marks, right=True)[:, 0].clamp(max=scores.shape[1] - 1)
        tokens = torch.where(best.isfinite(), sampled, tokens)
    return [(int(token), score) for token, score in torch.stack([tokens.double(), best.double()], dim=1).tolist()]


def _penalised(scores: Tensor, sequences: abc.Sequence[Sequence], options: Options) -> Tensor:
    def marked(by_row: list[list[int]]) -> Tensor:
        places = [row * scores.shape[1] + token for row, tokens in enumerate(by_row) for token in tokens]
        none = scores.new_zeros(scores.numel(), dtype=torch.bool)
        return none.index_fill_(0, torch.tensor(places, device=scores.device), True).view_as(scores)

    if (penalty := options.repetition_penalty) != 1:
        seen = marked([sequence.tokens for sequence in sequences])
        scores = torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
    banned = [banned_tokens(sequence, options, scores.shape[1]) for sequence in sequences]
    return scores.masked_fill(marked(banned), -torch.inf) if any(banned) else scores


def _weights(scores: Tensor, best: Tensor, options: Options) -> Tensor:
    """Unnormalised probabilities, with zeros for what top-k, top-p and min-p drop."""
    weights = ((scores - best) / max(options.temperature, TINY)).exp()
    if 0 < options.top_k < scores.shape[1]:
        weights = weights * (scores >= scores.topk(options.top_k).values[:, -1:])
    if options.top_p < 1:
        heavy = weights.sort(descending=True).values
        sums = heavy.cumsum(1, dtype=torch.float64)
        last = torch.searchsorted(sums, options.top_p * sums[:, -1:]).clamp(max=scores.shape[1] - 1)
        weights = weights * (weights >= heavy.gather(1, last))
    return weights * (weights >= max(options.min_p, TINY))
