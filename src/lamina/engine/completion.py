"""What a caller gets back."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class TokenLogprob:
    """From the model's own logits, before any penalty, bias or filter."""

    token_id: int
    logprob: float
    top_logprobs: dict[int, float]  # by token id, the likeliest first


@dataclass(frozen=True)
class Completion:
    """The new tokens of one text. An end token, or the token that completed a stop string, is among them."""

    text: str  # without special tokens; empty when the model has no tokenizer
    token_ids: list[int]
    finish_reason: FinishReason
    logits: "Tensor | None" = field(default=None, repr=False, compare=False)  # [new tokens, vocab], by output_logits
    inactive: dict[str, str] = field(default_factory=dict, repr=False, compare=False)  # option: why it had no effect
    token_times: list[float] = field(default_factory=list, repr=False, compare=False)  # seconds into the call
    logprobs: list[TokenLogprob] | None = field(default=None, repr=False, compare=False)
    prompt_tokens: int = field(default=0, repr=False, compare=False)
    cached_tokens: int = field(default=0, repr=False, compare=False)  # of the prompt, which were not computed again
    prompt_logprobs: list[TokenLogprob] | None = field(default=None, repr=False, compare=False)  # from its second on


@dataclass(frozen=True)
class Delta:
    """More tokens of one text, and the characters that they have settled."""

    index: int  # of the text, in the order in which `generate` returns them
    token_ids: list[int]
    text: str
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: list[TokenLogprob] | None  # with the first token
    completion: Completion | None  # with the last token

    @classmethod
    def whole(cls, index: int, done: Completion) -> "Delta":
        return cls(index, done.token_ids, done.text, done.logprobs, done.prompt_logprobs, done)
