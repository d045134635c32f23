"""One sequence while it is generated, and when it is done."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length"]


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then what has been generated
    prompt_length: int
    max_length: int
    finish_reason: FinishReason | None = None
    logits: list["Tensor"] = field(default_factory=list)
    token_times: list[float] = field(default_factory=list)  # when each new token was chosen

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def fork(self) -> "Request":
        return replace(self, tokens=self.tokens[:], logits=self.logits[:], token_times=self.token_times[:])


@dataclass(frozen=True)
class Completion:
    """The new tokens of one text. An end token, or the token that completed a stop string, is among them."""

    text: str  # without special tokens; empty when the model has no tokenizer
    token_ids: list[int]
    finish_reason: FinishReason
    logits: "Tensor | None" = field(default=None, repr=False, compare=False)  # [new tokens, vocab], by output_logits
    inactive: dict[str, str] = field(default_factory=dict, repr=False, compare=False)  # option: why it had no effect
    token_times: list[float] = field(default_factory=list, repr=False, compare=False)  # seconds into the call
