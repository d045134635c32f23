"""What the engine asks of a model, and the stack of decoder layers that most families are."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lamina.cache import CacheLayout, LayerCache, LayerSpec
from lamina.distributed.group import SINGLE_PROCESS, ProcessGroup
from lamina.layers.cost import Cost, Layer, Work, cache_cost, cost_of
from lamina.layers.embedding import Embedding
from lamina.layers.rope import Rope
from lamina.ops import ForwardBatch, select


class Model(nn.Module, ABC):
    vocab_size: int
    group: ProcessGroup = SINGLE_PROCESS  # the processes that run it together
    position_limit: int | None = None  # The rows of a learned position table: nothing longer can run.
    written_in_ops = True  # Off: it cannot be captured, and the batch's attention options do not reach it.

    @abstractmethod
    def cache_specs(self) -> list[LayerSpec]: ...

    @abstractmethod
    def run(self, batch: ForwardBatch, caches: Iterable[LayerCache], logits_indices: Tensor) -> Tensor:
        """[indices, vocab]: the logits of the batch's tokens with these indices."""

    @abstractmethod
    def cost(self, work: Work, layout: CacheLayout) -> Cost:
        """Of a step that computes the logits of each sequence's last token."""

    @property
    def has_rope(self) -> bool:
        return bool(self._ropes)

    @property
    def max_fixed_rope_length(self) -> int | None:
        """Past this length RoPE's frequencies change, so a token's cached keys depend on its prompt's length."""
        return min(filter(None, (rope.frequencies.max_fixed_length for rope in self._ropes)), default=None)

    @cached_property
    def _ropes(self) -> list[Rope]:
        return [module for module in self.modules() if isinstance(module, Rope)]


class Block(Layer):
    """A pre-norm decoder layer: attention and then an MLP, each added to the residual stream."""

    def __init__(self, attention_norm: nn.Module, attention: Any, mlp_norm: Any, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm = attention_norm
        self.attention = attention
        self.mlp_norm = mlp_norm
        self.mlp = mlp

    def forward(self, x: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:  # x: [tokens, hidden]
        x = self.attention(self.attention_norm(x), batch, cache, residual=x)
        return self.mlp(self.mlp_norm(x), batch, residual=x)

    def residual_shape(self, hidden_size: int) -> tuple[int, ...]:
        """Of one token, on its way in and out."""
        return (hidden_size,)


class ParallelBlock(Block):
    """Attention and the MLP read the same input. Without an `mlp_norm`, they share a norm too."""

    def forward(self, x: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        normed = self.attention_norm(x)
        mlp_input = self.mlp_norm(x) if self.mlp_norm else normed
        return self.mlp(mlp_input, batch, residual=self.attention(normed, batch, cache, residual=x))


class Decoder(Model):
    def __init__(self, embedding: Embedding, layers: Iterable[Block], norm: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.embedding = embedding
        self.layers = nn.ModuleList(layers)
        self.norm = norm
        self.head = head
        self.vocab_size = embedding.table.out_features

    @property
    def blocks(self) -> list[Block]:
        return [layer for layer in self.layers if isinstance(layer, Block)]

    def cache_specs(self) -> list[LayerSpec]:
        return [block.attention.cache_spec for block in self.blocks]

    def embed(self, batch: ForwardBatch) -> Tensor:
        return self.embedding(batch.token_ids)

    def forward(self, batch: ForwardBatch, caches: Iterable[LayerCache]) -> Tensor:
        x = self.embed(batch)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, batch, cache)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocab], for any selection of `forward`'s tokens."""
        return self.head(self.norm(hidden))

    def run(self, batch: ForwardBatch, caches: Iterable[LayerCache], logits_indices: Tensor) -> Tensor:
        hidden = self(batch, caches)
        if not len(logits_indices):
            return hidden.new_empty(0, self.vocab_size)
        return self.logits(select(hidden, logits_indices))

    def cost(self, work: Work, layout: CacheLayout) -> Cost:
        last_tokens = work.last_tokens()
        parts = (cost_of(part, last_tokens if part in (self.norm, self.head) else work) for part in self.children())
        return sum(parts, cache_cost(work, layout))
