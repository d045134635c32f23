"""What a benchmark generates, and the least time that it could take."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from lamina.engine.text import Text
from lamina.errors import UsageError
from lamina.layers.cost import Work
from lamina.loader.loaded_model import LoadedModel

MOST_STRETCHES, MOST_RUNS = 128, 2**18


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
    profile: bool = False
    records_routing: bool = False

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

    def banned(self, text: Text) -> dict[str, Any]:
        if not self.bad_words:
            return {}
        words = [text.require_tokenizer("--bad_words").encode(w, add_special_tokens=False) for w in self.bad_words]
        return {"bad_words_ids": [*self.options.get("bad_words_ids", ()), *words]}


@dataclass(frozen=True)
class Phases:
    """The steps of one generation, by what each must do."""

    loaded: LoadedModel
    prefill: Work
    rows: Sequence[tuple[int, int]]  # each decoding row's prompt length and new tokens
    experts_hit: Mapping[nn.Module, float] = field(default_factory=dict)  # in a decode step

    @property
    def steps(self) -> int:
        return max(new for _, new in self.rows) - 1

    @property
    def typical(self) -> dict[str, Work]:
        return {"prefill": self.prefill} | ({"decode": self._decode((self.steps + 1) // 2)} if self.steps else {})

    def work(self) -> dict[str, Any]:
        """The metrics that `rate_against` needs."""
        model, layout = self.loaded.model, self.loaded.layout
        # Costs change slowly with the position, so in a long generation the middle step of a stretch stands for it.
        edges = np.unique(
            np.linspace(1, self.steps + 1, min(MOST_STRETCHES, MOST_RUNS // len(self.rows) + 1) + 1).round().astype(int)
        ).tolist()
        stretches = [(b - a, model.cost(self._decode((a + b) // 2), layout)) for a, b in itertools.pairwise(edges)]
        prefill = model.cost(self.prefill, layout)
        return {
            "prefill_bytes": prefill.bytes,
            "prefill_flops": prefill.flops,
            "prefill_dot": self.loaded.dot_for(self.prefill.tokens),
            "decode_bytes": sum(steps * cost.bytes for steps, cost in stretches),
            "decode_flops": sum(steps * cost.flops for steps, cost in stretches),
            "decode_dot": self.loaded.dot_for(len(self.rows)),
        }

    def _decode(self, step: int) -> Work:
        return Work([range(p + step - 1, p + step) for p, new in self.rows if step < new], self.experts_hit)
