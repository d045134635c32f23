"""What a benchmark generates."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lamina.engine.chat import ChatTemplate
from lamina.engine.tokenizer import Tokenizer
from lamina.errors import UsageError


# The class and field names of these two are part of a stored digest: see `sweep_writer.sweep_digest`.
@dataclass(frozen=True)
class Shape:
    batch_size: int
    input_length: int | None  # None: each of the user's prompts keeps its own length.
    output_length: int


@dataclass(frozen=True)
class Workload:
    """All that the cells of a sweep share."""

    warmup_iterations: int = 1
    num_iterations: int = 5
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)  # of generation
    prompts: Sequence[str | list[int]] = ()  # Empty for random tokens.
    use_chat_template: bool = False
    bad_words: Sequence[str] = ()
    profile: bool = False
    records_routing: bool = False

    def __post_init__(self) -> None:
        if self.options.get("reuse_prefix"):
            raise UsageError("reuse_prefix would skip the prefill that is being timed; drop it")

    def token_ids(self, shape: Shape, tokenizer: Tokenizer) -> list[list[int]]:
        """The user's prompts, repeated to fill the batch and truncated to the input length; or seeded random ones."""
        if not self.prompts:
            generator = np.random.default_rng(self.seed)
            return generator.integers(tokenizer.vocab_size, size=(shape.batch_size, shape.input_length or 0)).tolist()
        prompts = itertools.islice(itertools.cycle(self.prompts), shape.batch_size)
        if self.use_chat_template:
            encoded = [ChatTemplate(tokenizer).encode(prompt).tokens for prompt in prompts]
        else:
            encoded = [tokenizer.encode_prompt(prompt, "a prompt") for prompt in prompts]
        return [ids[: shape.input_length] for ids in encoded]

    def generation_options(self, shape: Shape) -> dict[str, Any]:
        # The seed is the benchmark's own, and should not change what is timed.
        options = {"ignore_eos": True, "do_sample": False, "batch_invariant": False, **self.options}
        if options["do_sample"]:
            options["seed"] = self.seed
        return options | {"max_new_tokens": shape.output_length, "reuse_prefix": False}

    def bad_words_option(self, tokenizer: Tokenizer) -> dict[str, Any]:
        if not self.bad_words:
            return {}
        encode = tokenizer.require("--bad_words").encode
        words = [encode(word, add_special_tokens=False) for word in self.bad_words]
        return {"bad_words_ids": [*self.options.get("bad_words_ids", ()), *words]}
