"""The bytes and FLOPs of a generation's prefill and decode, for the roofline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from torch import nn

from lamina.bench.describe import main_compute_type
from lamina.layers.cost import Cost, Work
from lamina.loader.loaded_model import LoadedModel

# Limits on the decode steps whose cost is worked out, and on the sequences in all of those.
MAX_COSTED_STEPS = 128
MAX_COSTED_SEQUENCES = 2**18


@dataclass(frozen=True)
class Phases:
    loaded: LoadedModel
    prefill: Work
    sequences: Sequence[tuple[int, int]]  # that are decoded: each one's prompt length and new tokens
    experts_hit: Mapping[nn.Module, float] = field(default_factory=dict)  # in a decode step

    @property
    def num_decode_steps(self) -> int:
        return max(new_tokens for _, new_tokens in self.sequences) - 1  # Prefill gives the first token.

    def typical_steps(self) -> dict[str, Work]:
        """By phase. Decode's is its middle step."""
        steps = {"prefill": self.prefill}
        if self.num_decode_steps:
            steps["decode"] = self._decode_step((self.num_decode_steps + 1) // 2)
        return steps

    def cost_metrics(self) -> dict[str, Any]:
        """What `roofline.add_limit_metrics` needs."""
        prefill = self.loaded.model.cost(self.prefill, self.loaded.cache_layout)
        decode = self._decode_cost()
        return {
            "prefill_bytes": prefill.bytes,
            "prefill_flops": prefill.flops,
            "prefill_dot": main_compute_type(self.loaded, self.prefill.tokens),
            "decode_bytes": decode.bytes,
            "decode_flops": decode.flops,
            "decode_dot": main_compute_type(self.loaded, len(self.sequences)),
        }

    def _decode_cost(self) -> Cost:
        """Costs change slowly with the position, so in a long generation an interval's middle step stands for it."""
        num_intervals = min(MAX_COSTED_STEPS, MAX_COSTED_SEQUENCES // len(self.sequences) + 1)
        edges = np.linspace(1, self.num_decode_steps + 1, num_intervals + 1).round().astype(int)
        total = Cost()
        for start, stop in pairwise(np.unique(edges).tolist()):
            middle = self.loaded.model.cost(self._decode_step((start + stop) // 2), self.loaded.cache_layout)
            total += Cost((stop - start) * middle.bytes, (stop - start) * middle.flops)
        return total

    def _decode_step(self, step: int) -> Work:
        """The first is step 1."""
        positions = [
            range(prompt_length + step - 1, prompt_length + step)
            for prompt_length, new_tokens in self.sequences
            if step < new_tokens
        ]
        return Work(positions, self.experts_hit)
