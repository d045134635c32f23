"""Runs a packed step on a transformers model, as a few rectangular batches."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from lamina.cache import AttentionSpec, CacheLayout, LayerCache, LayerSpec
from lamina.cache.state import StateCache, StateSpec
from lamina.hf.cache import StepCache
from lamina.hf.weights import Holder
from lamina.layers.cost import Cost, Work, cache_cost
from lamina.models.base import Model
from lamina.ops import ForwardBatch
from lamina.ops.step import Run

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
TOKENS_ONLY: list[LayerSpec] = [StateSpec(row_bytes=0, token_bytes=8)]


@dataclass(frozen=True)
class Abilities:
    """What a model's code gets right. `building.py` finds out by trying."""

    caches: bool = True  # Off: every step runs the whole row again.
    continues: bool = True  # It takes several tokens at once after cached ones.
    batches: bool = True  # Rows of one length share a pass.
    pads: bool = True  # So do single tokens of rows of different lengths.


class TransformersModel(Model):
    written_in_ops = False

    def __init__(self, model: Any, holders: list[Holder]) -> None:
        super().__init__()
        self.wrapped = model
        self.holders, self.config = holders, model.config.get_text_config(decoder=True)
        self.vocab_size = self.config.vocab_size
        self.abilities, self.specs = Abilities(), TOKENS_ONLY
        self.arguments = inspect.signature(model.forward).parameters
        self.head = getattr(getattr(model.get_output_embeddings(), "weight", None), "holder", None)
        self.sequence_length = 1  # of the row that is running
        for module in model.modules() if self.stable_length else ():
            if hasattr(module, "rope_type"):
                _pin_length(module, self)

    @property
    def is_rotary(self) -> bool:
        return bool(getattr(self.config, "rope_parameters", None))

    @property
    def stable_length(self) -> int | None:
        parameters = getattr(self.config, "rope_parameters", None) or {}
        limits = [
            self.config.max_position_embeddings if kind == "dynamic" else rope["original_max_position_embeddings"]
            for rope in (parameters, *parameters.values())
            if isinstance(rope, dict) and (kind := rope.get("rope_type")) in ("dynamic", "longrope")
        ]
        return min(limits, default=None)

    def cache_specs(self) -> list[LayerSpec]:
        return self.specs if self.abilities.caches else TOKENS_ONLY

    def call(self, token_ids: Tensor, cache: Any, outputs: int, **more: Any) -> Tensor:
        """[rows, outputs, vocab]"""
        if "logits_to_keep" in self.arguments:
            more["logits_to_keep"] = outputs
        if cache is not None:
            more[next(name for name in CACHE_ARGUMENTS if name in self.arguments)] = cache
        return self.wrapped(input_ids=token_ids, use_cache=cache is not None, **more).logits[:, -outputs:].float()

    def run(self, step: ForwardBatch, caches: Iterable[LayerCache], outputs: Tensor) -> Tensor:
        caches = list(caches)
        token_ids, wanted, logits = step.token_ids.long(), set(outputs.tolist()), dict[int, Tensor]()
        for runs in self._batches(step):
            tokens = [range(run.tokens.start, run.tokens.stop) for run in runs]
            count = max(1, *(len(wanted.intersection(own)) for own in tokens))
            batch = torch.stack([token_ids[run.tokens] for run in runs])
            self.sequence_length = int(step.lengths[runs[0].tokens.start])
            results = self._run_cached if self.abilities.caches else self._run_whole_row
            for own, result in zip(tokens, results(batch, caches, runs, count), strict=True):
                logits.update(zip(own[-count:], result, strict=True))
        return torch.stack([logits[token] for token in sorted(wanted)]) if wanted else torch.empty(0, self.vocab_size)

    def cost(self, work: Work, layout: CacheLayout) -> Cost:
        weights = (holder.cost(len(work.runs) if holder is self.head else work.tokens) for holder in self.holders)
        attention = sum(
            2 * spec.reach.pairs(run) * self.config.num_attention_heads * (spec.key_dim + spec.value_dim)
            for spec, run in itertools.product(layout.specs, work.runs)
            if isinstance(spec, AttentionSpec)
        )
        return sum(weights, cache_cost(work, layout) + Cost(flops=attention))

    def _batches(self, step: ForwardBatch) -> Iterator[list[Run]]:
        """Each is some runs of one length. A row's own come in order."""
        can, groups = self.abilities, defaultdict(list)
        for run in step.runs():
            start, count = run.positions.start, len(run.positions)
            alone = not (can.caches and can.batches) or self.stable_length
            lengths = step.lengths[run.tokens].tolist()
            if start and count > 1 and can.caches and (not can.continues or self._rope_changes(lengths)):
                for token, position in enumerate(run.positions, run.tokens.start):
                    yield [Run(run.row, slice(token, token + 1), range(position, position + 1))]
            elif alone:
                yield [run]
            else:
                groups["padded" if can.pads and start and count == 1 else (start, count)].append(run)
        yield from groups.values()

    def _run_cached(self, batch: Tensor, caches: Sequence[LayerCache], runs: list[Run], outputs: int) -> Tensor:
        cache, starts = StepCache(self.config, caches, runs), torch.tensor([[run.positions.start] for run in runs])
        longest, more = int(starts.max()), {}
        if starts.min() < longest:
            more["attention_mask"] = (torch.arange(longest + 1) >= longest - starts).long()
            more |= {"position_ids": starts} if "position_ids" in self.arguments else {}
        logits = self.call(batch, cache, outputs, **more)
        cache.finish()
        return logits

    def _run_whole_row(self, batch: Tensor, caches: Sequence[LayerCache], runs: list[Run], outputs: int) -> Tensor:
        [cache], [run] = caches, runs
        assert isinstance(cache, StateCache)
        cache.states[run.row] = torch.cat([cache.states[run.row], batch], dim=1) if run.positions.start else batch
        return self.call(cache.states[run.row], None, outputs)

    def _rope_changes(self, lengths: list[int]) -> bool:
        return lengths[0] != lengths[-1] and lengths[-1] > (self.stable_length or lengths[-1])


def _pin_length(rotary: Any, model: TransformersModel) -> None:
    """transformers picks length-dependent frequencies by the last position that it is shown, and remembers them.

    A chunk of a prompt must get those of the whole prompt, and no row those of another.
    """
    forward, first_state = rotary.forward, (dict(vars(rotary)), dict(rotary._buffers))

    def pinned(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        for name in vars(rotary).keys() - first_state[0].keys() - {"forward"}:
            del vars(rotary)[name]
        vars(rotary).update(first_state[0])
        rotary._buffers.update(first_state[1])
        angles = forward(x, pad(position_ids, (0, 1), value=model.sequence_length - 1), *args, **kwargs)
        return tree_map_only(Tensor, lambda table: table[:, :-1], angles)

    rotary.forward = pinned
