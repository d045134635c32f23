"""Adds a chosen token to its sequence, decides whether that ends it, and makes what the caller gets."""

import time

import torch
from torch import Tensor

from lamina.engine.completion import Completion, Delta, TokenLogprob
from lamina.engine.request import Request, Sequence
from lamina.utils.memory import HOST


def append_token(request: Request, sequence: Sequence, token: int, logits: Tensor) -> None:
    options = request.call.options
    sequence.tokens.append(token)
    sequence.token_times.append(time.perf_counter())
    if options.output_logits:
        sequence.logits.append(logits.to(HOST, copy=True))
    if options.logprobs is not None:
        sequence.logprobs.append(_logprob(token, logits, options.logprobs))
    stops = token in options.eos_token_id and not options.ignore_eos
    if sequence.detokenizer:
        stops |= sequence.detokenizer.add(token)
        if options.stop_strings:
            stops |= sequence.detokenizer.tokenizer.completes_stop_string(sequence.tokens, options.stop_strings)
    if sequence.grammar:
        stops |= sequence.grammar.accept(token)
    if stops:
        sequence.finish_reason = "stop"
    elif len(sequence.tokens) == request.max_length:
        sequence.finish_reason = "length"


def last_delta(request: Request, sequence: Sequence) -> Delta:
    assert sequence.detokenizer
    text = sequence.detokenizer.next_piece(is_final=sequence.finish_reason is not None)
    logprob = sequence.logprobs[-1] if sequence.logprobs else None
    completion = completion_of(request, sequence) if sequence.finish_reason else None
    return Delta(sequence.tokens[-1], text, logprob, completion)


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
    )


def _logprob(token: int, logits: Tensor, num_top: int) -> TokenLogprob:
    logprobs = logits.float().log_softmax(-1)
    top = logprobs.topk(min(num_top, len(logprobs)))
    return TokenLogprob(
        token, float(logprobs[token]), dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    )
