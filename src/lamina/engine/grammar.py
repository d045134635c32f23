"""`response_format`: llguidance says which tokens may come next."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lamina.engine.tokenizer import Tokenizer
from lamina.errors import UsageError, brief, first_line

MAX_GRAMMAR_CHARACTERS = 2**20
# Between JSON's parts: a space, or a line break and an indent. With no bound, a model can go on with them for ever.
JSON_WHITESPACE = r"\x20|\x0D?\x0A[\x20\x09]{0,24}"
FORMS = (
    '{"type": "json_object"}, {"type": "json_schema", "json_schema": {"schema": ...}}, '
    '{"type": "regex", "regex": ...} or {"type": "grammar", "grammar": ...}'
)


class GrammarState:
    """How far one sequence has come in its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._check()

    def fork(self) -> "GrammarState":
        return GrammarState(self._matcher.deep_copy())

    def allowed(self) -> Tensor:
        """A bit for each token, as `ops.mask_scores` takes them."""
        bits = bytearray(self._matcher.compute_bitmask())
        self._check()
        return torch.frombuffer(bits, dtype=torch.uint8)

    def accept(self, token: int) -> bool:
        """Returns whether nothing more can follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise UsageError(f"response_format cannot be followed: {_summary(self._matcher.get_error())}; correct it")


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = lru_cache(maxsize=4)(lambda end_tokens: _vocabulary(tokenizer, end_tokens))

    def compile(self, response_format: Mapping[str, Any], end_tokens: tuple[int, ...]) -> GrammarState:
        import llguidance

        self._tokenizer.require("response_format")
        try:
            grammar = _grammar(response_format)
        except UsageError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"response_format cannot be read: {first_line(error):.200}; correct it") from None
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return GrammarState(llguidance.LLMatcher(self._vocabulary(end_tokens), grammar, log_level=0, limits=limits))


def _grammar(response_format: Mapping[str, Any]) -> str:
    import llguidance

    kind = response_format.get("type")
    value = response_format.get(str(kind))
    if kind == "json_object" and len(response_format) == 1:
        value = {"type": "object"}
    elif len(response_format) != 2 or kind not in ("json_schema", "regex", "grammar"):
        value = None
    elif kind == "json_schema" and isinstance(value, Mapping):
        value = value.get("schema")
    is_json = kind in ("json_object", "json_schema")
    if not isinstance(value, Mapping if is_json else str):
        raise UsageError(f"response_format cannot be {brief(response_format)}; use {FORMS}")
    text = json.dumps(value, allow_nan=False) if is_json else str(value)
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise UsageError(f"response_format has over {MAX_GRAMMAR_CHARACTERS:,} characters; shorten it")
    if is_json:
        return llguidance.LLMatcher.grammar_from_json_schema(text, defaults={"whitespace_pattern": JSON_WHITESPACE})
    return llguidance.grammar_from("regex" if kind == "regex" else "grammar", text)


def _vocabulary(tokenizer: Tokenizer, end_tokens: tuple[int, ...]) -> Any:
    """It takes about a second to build."""
    import llguidance.hf

    size = max(tokenizer.vocab_size, len(tokenizer.wrapped))
    ends = [token for token in end_tokens if token < size]
    try:
        return llguidance.hf.from_tokenizer(tokenizer.wrapped, n_vocab=size, eos_token=ends or None)
    except ValueError as error:
        raise UsageError(f"response_format cannot use this model's tokenizer ({first_line(error)}); drop it") from None


def _summary(error: str) -> str:
    return " ".join(error.split())[:300]
