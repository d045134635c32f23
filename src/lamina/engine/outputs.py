"""Adds a chosen token to its sequence, decides whether that ends it, and makes what the caller gets."""

import time

import torch
from torch import Tensor

from lamina.engine.completion import Completion, Delta, TokenLogprob
from lamina.engine.request import Request, Sequence
from lamina.utils.memory import HOST

ROWS_AT_ONCE = 32  # of a prompt's logits, whose log-softmax is as large again


def append_token(request: Request, sequence: Sequence, token: int, logits: Tensor) -> None:
    options = request.call.options
    sequence.tokens.append(token)
    sequence.token_times.append(time.perf_counter())
    if options.output_logits:
        sequence.logits.append(logits.to(HOST, copy=True))
    if options.logprobs is not None:
        sequence.logprobs += _logprobs([token], logits[None], options.logprobs)
    stops = token in options.eos_token_id and not options.ignore_eos
    if sequence.detokenizer:
        stops |= sequence.detokenizer.add(token, is_end=stops)
        if options.stop_strings:
            stops |= sequence.detokenizer.tokenizer.completes_stop_string(sequence.tokens, options.stop_strings)
    if sequence.grammar:
        stops |= sequence.grammar.accept(token)
    if stops:
        sequence.finish_reason = "stop"
    elif len(sequence.tokens) == request.max_length:
        sequence.finish_reason = "length"


def score_prompt(request: Request, sequence: Sequence, logits: Tensor, first: int) -> None:
    """Adds to `prompt_logprobs` from a chunk's logits, whose first row is at position `first`."""
    scored = request.prompt_logprobs
    num_top = request.call.options.prompt_logprobs or 0
    assert scored is not None
    stop = min(first + len(logits), request.prompt_length - 1)
    for start in range(len(scored), stop, ROWS_AT_ONCE):
        end = min(start + ROWS_AT_ONCE, stop)
        scored += _logprobs(sequence.tokens[start + 1 : end + 1], logits[start - first : end - first], num_top)


def last_delta(request: Request, sequence: Sequence) -> Delta:
    is_first = len(sequence.tokens) == request.prompt_length + 1
    is_last = sequence.finish_reason is not None
    return Delta(
        request.index,
        sequence.tokens[-1:],
        sequence.detokenizer.next_piece(is_last) if sequence.detokenizer else "",
        sequence.logprobs[-1:] or None,
        request.prompt_logprobs if is_first else None,
        completion_of(request, sequence) if is_last else None,
    )


def completion_of(request: Request, sequence: Sequence) -> Completion:
    assert sequence.finish_reason
    call = request.call
    logits = torch.stack(sequence.logits) if sequence.logits else None
    return Completion(
        sequence.detokenizer.whole_text() if sequence.detokenizer else "",
        sequence.tokens[request.prompt_length :],
        sequence.finish_reason,
        logits,
        dict(call.inactive),
        [moment - call.started for moment in sequence.token_times],
        None if call.options.logprobs is None else sequence.logprobs,
        request.prompt_length,
        request.cached_tokens or 0,
        request.prompt_logprobs,
    )


def _logprobs(tokens: list[int], logits: Tensor, num_top: int) -> list[TokenLogprob]:
    """Of each token, by its own row of [tokens, vocab]."""
    logprobs = logits.float().log_softmax(-1)
    chosen = logprobs[range(len(tokens)), tokens]
    top = logprobs.topk(min(num_top, logprobs.shape[1]))
    rows = zip(tokens, chosen.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    return [TokenLogprob(token, own, dict(zip(ids, values, strict=True))) for token, own, ids, values in rows]
