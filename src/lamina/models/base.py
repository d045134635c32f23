"""What the engine asks of a model, and the stack of layers that most families are."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lamina.cache import CacheLayout, LayerCache, LayerSpec
from lamina.distributed.group import ALONE, Group
from lamina.layers.cost import Cost, Layer, Work, cache_cost, cost_of
from lamina.layers.linear import Embedding
from lamina.layers.rope import Rope
from lamina.ops import ForwardBatch, select


class Model(nn.Module, ABC):
    vocab_size: int
    group: Group = ALONE  # the processes that run it together
    position_limit: int | None = None  # The rows of a learned position table: nothing longer can run.
    written_in_ops = True  # Off: it cannot be recorded, and the step's attention options do not reach it.

    @abstractmethod
    def cache_specs(self) -> list[LayerSpec]: ...

    @abstractmethod
    def run(self, step: ForwardBatch, caches: Iterable[LayerCache], outputs: Tensor) -> Tensor:
        """[outputs, vocab]: the logits of the step's tokens with these indices."""

    @abstractmethod
    def cost(self, work: Work, layout: CacheLayout) -> Cost:
        """Of a step that projects one token of each row to logits."""

    @property
    def is_rotary(self) -> bool:
        return bool(self._ropes)

    @property
    def stable_length(self) -> int | None:
        """Past this length, what a token leaves in the cache depends on how long its prompt was."""
        return min(filter(None, (rope.frequencies.valid_length for rope in self._ropes)), default=None)

    @cached_property
    def _ropes(self) -> list[Rope]:
        return [module for module in self.modules() if isinstance(module, Rope)]


class Block(Layer):
    """Attention and then a feed-forward layer, each behind its norm and added to the stream."""

    def __init__(self, attention_norm: nn.Module, attention: Any, mlp_norm: Any, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = attention_norm, attention, mlp_norm, mlp

    def forward(self, x: Tensor, step: ForwardBatch, cache: LayerCache) -> Tensor:  # x: [tokens, hidden]
        x = self.attention(self.attention_norm(x), step, cache, residual=x)
        return self.mlp(self.mlp_norm(x), step, residual=x)

    def state_shape(self, hidden: int) -> tuple[int, ...]:
        """Of one token, on its way in and out."""
        return (hidden,)


class ParallelBlock(Block):
    """Both read the same stream. Without an `mlp_norm`, they share a norm too."""

    def forward(self, x: Tensor, step: ForwardBatch, cache: LayerCache) -> Tensor:
        normed = self.attention_norm(x)
        mlp_input = self.mlp_norm(x) if self.mlp_norm else normed
        return self.mlp(mlp_input, step, residual=self.attention(normed, step, cache, residual=x))


class Decoder(Model):
    def __init__(self, embedding: Embedding, layers: Iterable[Block], norm: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.embedding, self.layers, self.norm, self.head = embedding, nn.ModuleList(layers), norm, head
        self.vocab_size = embedding.table.outputs

    @property
    def blocks(self) -> list[Block]:
        return [layer for layer in self.layers if isinstance(layer, Block)]

    def cache_specs(self) -> list[LayerSpec]:
        return [block.attention.cache_spec for block in self.blocks]

    def embed(self, step: ForwardBatch) -> Tensor:
        return self.embedding(step.token_ids)

    def forward(self, step: ForwardBatch, caches: Iterable[LayerCache]) -> Tensor:
        x = self.embed(step)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, step, cache)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocab], for any selection of `forward`'s tokens."""
        return self.head(self.norm(hidden))

    def run(self, step: ForwardBatch, caches: Iterable[LayerCache], outputs: Tensor) -> Tensor:
        hidden = self(step, caches)
        return self.logits(select(hidden, outputs)) if len(outputs) else hidden.new_empty(0, self.vocab_size)

    def cost(self, work: Work, layout: CacheLayout) -> Cost:
        last_tokens = Work([run[-1:] for run in work.runs])
        parts = (cost_of(part, last_tokens if part in (self.norm, self.head) else work) for part in self.children())
        return sum(parts, cache_cost(work, layout))
