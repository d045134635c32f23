"""What a benchmark generates, and the least time that it could take."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lamina.bench.limits import Limits
from lamina.errors import UsageError
from lamina.generate.text import Text
from lamina.layers.cost import Cost, Work
from lamina.loading import Loaded


@dataclass(frozen=True)
class Shape:
    batch_size: int
    input_length: int | None  # None: each prompt of the user's has its own length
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

    def __post_init__(self) -> None:
        if self.options.get("reuse_prefix"):
            raise UsageError("reuse_prefix would skip the prefill that is being timed; drop it")

    def token_ids(self, shape: Shape, text: Text) -> list[list[int]]:
        """The user's prompts, in turn until the batch is full and cut to the input length; or seeded random ones."""
        if not self.prompts:
            generator = np.random.default_rng(self.seed)
            return generator.integers(text.vocab_size, size=(shape.batch_size, shape.input_length or 0)).tolist()
        chosen = itertools.islice(itertools.cycle(self.prompts), shape.batch_size)
        ids = [text.conversation(p) if self.use_chat_template else text.token_ids(p, "a prompt") for p in chosen]
        return [prompt[: shape.input_length] for prompt in ids]

    def generation_options(self, shape: Shape) -> dict[str, Any]:
        options = {"ignore_eos": True, "do_sample": False, **self.options}
        seed = {"seed": self.seed} if options["do_sample"] else {}
        return options | seed | {"max_new_tokens": shape.output_length, "reuse_prefix": False}


@dataclass(frozen=True)
class Phases:
    """The steps of one generation, by what each must do."""

    prefill: Cost
    decode: list[Cost]

    @classmethod
    def of(cls, loaded: Loaded, prompt_lengths: Sequence[int], new_tokens: Sequence[int]) -> "Phases":
        def cost(runs: list[range]) -> Cost:
            return loaded.model.cost(Work(runs), loaded.layout)

        rows = list(zip(prompt_lengths, new_tokens, strict=True))
        steps = ([range(p + step - 1, p + step) for p, new in rows if step < new] for step in range(1, max(new_tokens)))
        return cls(cost([range(length) for length in prompt_lengths]), [cost(runs) for runs in steps])

    def at_the_limit(self, limits: Limits) -> dict[str, Any]:
        decode = sum(self.decode, Cost())
        return {
            "prefill_limit_ms": 1000 * limits.seconds(self.prefill),
            "decode_limit_ms": 1000 * sum(map(limits.seconds, self.decode)),
            "prefill_bound": limits.binding(self.prefill),
            "decode_bound": limits.binding(decode) if self.decode else None,
            "prefill_bytes": self.prefill.bytes,
            "prefill_flops": self.prefill.flops,
            "decode_bytes": decode.bytes,
            "decode_flops": decode.flops,
        }
