"""From the prompts that users hand in, padded or not, to lists of token ids."""

from collections.abc import Mapping
from itertools import compress, dropwhile
from numbers import Real
from typing import Any

from lamina.engine.options import Options, as_lists
from lamina.engine.tokenizer import Tokenizer
from lamina.errors import UsageError


def encode_prompts(tokenizer: Tokenizer, prompts: Any, options: Options, pad_token_id: Any = None) -> list[list[int]]:
    """From a string, a list of ids, a list or left-padded tensor of either, or what a tokenizer returns."""
    mask = options.attention_mask
    strips_pads = finds_padding(prompts, options, pad_token_id)
    if isinstance(prompts, Mapping) and "input_ids" in prompts:
        mask = as_lists(prompts.get("attention_mask")) if mask is None else mask
        prompts = prompts["input_ids"]
    prompts = as_lists(prompts)
    if isinstance(prompts, str) or _is_flat(prompts):
        prompts = [prompts]
    if not isinstance(prompts, list | tuple):
        raise UsageError(f"prompts cannot be a {type(prompts).__name__}; give strings, or lists of token ids")
    if mask is not None and options.valid_sequence_lengths is not None:
        raise UsageError("attention_mask and valid_sequence_lengths both say where the padding is; drop one of them")
    if mask is not None:
        prompts = _masked(prompts, [mask] if _is_flat(mask) else mask)
    elif options.valid_sequence_lengths is not None:
        prompts = _last_tokens(prompts, options.valid_sequence_lengths)
    elif strips_pads:
        prompts = [list(dropwhile(lambda token: token == pad_token_id, row)) or row for row in prompts]
    return [
        tokenizer.encode_prompt(prompt, f"prompt {index + 1}" if len(prompts) > 1 else "the prompt")
        for index, prompt in enumerate(prompts)
    ]


def finds_padding(prompts: Any, options: Options, pad_token_id: int | None) -> bool:
    """Whether the pad token marks it. As in transformers, one that is also an end token cannot be told from text."""
    if isinstance(prompts, Mapping) and prompts.get("attention_mask") is None:
        prompts = prompts.get("input_ids")
    is_stated = options.attention_mask is not None or options.valid_sequence_lengths is not None
    return getattr(prompts, "ndim", 0) == 2 and not is_stated and pad_token_id not in (None, *options.eos_token_id)


def encode_pairs(tokenizer: Tokenizer, contexts: Any, continuations: Any) -> list[tuple[list[int], list[int]]]:
    """For `score`."""
    contexts = as_lists(contexts)
    continuations = as_lists(continuations)
    for name, texts in (("contexts", contexts), ("continuations", continuations)):
        if not isinstance(texts, list | tuple) or _is_flat(texts):
            raise UsageError(f"{name} must be a list of strings or of token-id lists, even for one pair")
    if len(contexts) != len(continuations):
        raise UsageError(f"there are {len(contexts)} contexts and {len(continuations)} continuations; give pairs")
    return [
        _encode_pair(tokenizer, context, continuation, number)
        for number, (context, continuation) in enumerate(zip(contexts, continuations, strict=True), 1)
    ]


def _encode_pair(tokenizer: Tokenizer, context: Any, continuation: Any, number: int) -> tuple[list[int], list[int]]:
    what = f"continuation {number}"
    if isinstance(context, str) and not context and tokenizer.wrapped:  # It may still have a BOS token.
        context_ids = tokenizer.encode_prompt(tokenizer.encode("", what), f"context {number}")
    else:
        context_ids = tokenizer.encode_prompt(context, f"context {number}")
    continuation = as_lists(continuation)
    if continuation in ("", [], ()):
        return context_ids, []
    if not isinstance(continuation, str):
        return context_ids, tokenizer.encode_prompt(continuation, what)
    if isinstance(context, str):
        whole = tokenizer.encode_prompt(context + continuation, what)
        if whole[: len(context_ids)] == context_ids:
            return context_ids, whole[len(context_ids) :]
    return context_ids, tokenizer.encode_prompt(_encode_mid_text(tokenizer, continuation, what), what)


def _encode_mid_text(tokenizer: Tokenizer, text: str, what: str) -> list[int]:
    """SentencePiece puts a space before a text. After a line break, which merges with nothing, it does not."""
    alone, line_break, after_break = (
        tokenizer.encode(own, what, add_special_tokens=False) for own in (text, "\n", "\n" + text)
    )
    gains_a_space = tokenizer.decode(line_break + alone) != tokenizer.decode(after_break)
    if gains_a_space and after_break[: len(line_break)] == line_break:
        return after_break[len(line_break) :]
    return alone


def _is_flat(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(as_lists(value[0]), int | float)


def _masked(prompts: Any, mask: Any) -> list[Any]:
    """transformers gives a masked token no position either, so masking it is leaving it out."""

    def lengths(rows: Any) -> list[int] | None:
        if isinstance(rows, list | tuple) and all(isinstance(as_lists(row), list | tuple) for row in rows):
            return [len(row) for row in rows]
        return None

    if lengths(prompts) is None or lengths(mask) != lengths(prompts):
        raise UsageError("attention_mask needs prompts of token ids, and must have their shape")
    rows = [[as_lists(value) for value in as_lists(row)] for row in mask]
    if not all(isinstance(value, Real) and value in (0, 1) for row in rows for value in row):
        raise UsageError("attention_mask may hold only 0 and 1")
    return [list(compress(as_lists(prompt), row)) for prompt, row in zip(prompts, rows, strict=True)]


def _last_tokens(prompts: Any, lengths: tuple[int, ...]) -> list[Any]:
    prompts = [as_lists(prompt) for prompt in prompts]
    if len(lengths) != len(prompts) or not all(isinstance(prompt, list | tuple) for prompt in prompts):
        raise UsageError(f"valid_sequence_lengths has {len(lengths)} entries, and needs as many lists of token ids")
    for prompt, length in zip(prompts, lengths, strict=True):
        if length > len(prompt):
            raise UsageError(f"valid_sequence_lengths has {length} for a prompt of {len(prompt)} tokens; correct it")
    return [prompt[-length:] for prompt, length in zip(prompts, lengths, strict=True)]
