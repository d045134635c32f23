"""What changes a sequence's scores before a token is chosen: biases, penalties and bans, in transformers' order."""

import numpy as np
import torch
from torch import Tensor

from lamina import ops
from lamina.backends import Backend
from lamina.engine.options import Options
from lamina.engine.request import Request, Sequence
from lamina.errors import UsageError


def process_scores(scores: Tensor, request: Request, sequence: Sequence, backend: Backend) -> Tensor:
    """From float32 [vocab] on the back end's device, which is left as it is."""
    if request.call.options.changes_scores:
        scores = _apply_options(scores, request, sequence)
    if sequence.grammar:
        allowed = sequence.grammar.allowed().to(scores.device, non_blocking=True)
        scores = backend.call(ops.mask_scores, scores, allowed)
    return scores


def _apply_options(scores: Tensor, request: Request, sequence: Sequence) -> Tensor:
    options = request.call.options
    scores = scores.clone()

    def on_device(values: object, dtype: type = np.int64) -> Tensor:
        return torch.from_numpy(np.array(values, dtype=dtype)).to(scores.device, non_blocking=True)

    if options.logit_bias:
        scores[on_device(list(options.logit_bias))] += on_device(list(options.logit_bias.values()), np.float32)
    if options.repetition_penalty != 1:
        indices = on_device(sequence.tokens)
        seen = scores[indices]
        scores[indices] = torch.where(seen < 0, seen * options.repetition_penalty, seen / options.repetition_penalty)
    if options.presence_penalty or options.frequency_penalty:  # As OpenAI's, they do not count the prompt.
        tokens, counts = np.unique(sequence.tokens[request.prompt_length :], return_counts=True)
        penalties = options.presence_penalty + options.frequency_penalty * counts
        scores[on_device(tokens)] -= on_device(penalties, np.float32)
    banned = _banned_tokens(sequence.tokens, len(sequence.tokens) - request.prompt_length, options)
    if banned := [token for token in banned if token < len(scores)]:  # A checkpoint's lists may name padding.
        scores.index_fill_(0, on_device(banned), -torch.inf)
    for processor in options.logits_processor:
        result = processor(on_device([sequence.tokens]), scores[None])
        if not isinstance(result, Tensor) or result.shape != (1, len(scores)):
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise UsageError(f"a logits_processor returned {found}; it must return scores of shape [1, {len(scores)}]")
        scores = result[0].detach().to(scores, copy=True)
    return scores


def _banned_tokens(tokens: list[int], num_generated: int, options: Options) -> list[int]:
    banned = list(options.suppress_tokens)
    if num_generated == 0:
        banned += options.begin_suppress_tokens
    if num_generated < options.min_new_tokens:
        banned += options.eos_token_id
    if options.no_repeat_ngram_size:
        banned += _ngram_endings(tokens, options.no_repeat_ngram_size)
    for *prefix, last in options.bad_words_ids:
        if prefix:
            if tokens[-len(prefix) :] == prefix:
                banned.append(last)
        elif last not in options.eos_token_id:  # As in transformers, a lone end token cannot be banned.
            banned.append(last)
    return banned


def _ngram_endings(tokens: list[int], size: int) -> list[int]:
    """The tokens that would complete an n-gram which the sequence has already."""
    if len(tokens) < size:
        return []
    ids = np.array(tokens)
    ends = np.arange(size - 1, len(ids))
    for back in range(1, size):
        ends = ends[ids[ends - back] == ids[-back]]
        if not len(ends):
            break
    return ids[ends].tolist()
