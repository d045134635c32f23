"""What the engine asks of a model, and the stack of decoder layers that most families are."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lamina.cache import CacheLayout, LayerCache, LayerSpec
from lamina.distributed.group import SINGLE_PROCESS, ProcessGroup
from lamina.layers.cost import Cost, Layer, Work, cache_cost
from lamina.layers.embedding import Embedding
from lamina.layers.rope import Rope
from lamina.ops import ForwardBatch, select


class Model(nn.Module, ABC):
    vocab_size: int
    group: ProcessGroup = SINGLE_PROCESS  # the processes that run it together
    position_limit: int | None = None  # The rows of a learned position table: nothing longer can run.
    skips_unwanted_tokens = True  # Off for a slice of layers, and while the last layer's tokens are observed.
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
    """A pre-norm decoder layer: attention or a recurrent mixer, and then an MLP, each added to the residual stream."""

    def __init__(self, attention_norm: Any, attention: Any, mlp_norm: Any, mlp: Any) -> None:
        super().__init__()
        self.attention_norm = attention_norm
        self.attention = attention
        self.mlp_norm = mlp_norm
        self.mlp = mlp

    def forward(self, x: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        """From [tokens, hidden] to the same for the batch's wanted tokens, which are all that attention returns."""
        x = self.attention(self.attention_norm(x), batch, cache, residual=batch.wanted_rows(x))
        return self.mlp(self.mlp_norm(x), batch, residual=x)

    @property
    def cache_spec(self) -> LayerSpec:
        return self.attention.cache_spec

    def layers_for_wanted_tokens(self) -> set[nn.Module]:
        """Those whose own work it does for the batch's wanted tokens alone."""
        return {self.attention, *self.attention.out.modules(), *self.mlp.modules()}

    def residual_shape(self, hidden_size: int) -> tuple[int, ...]:
        """Of one token, on its way in and out."""
        return (hidden_size,)


class ParallelBlock(Block):
    """Attention and the MLP read the same input. Without an `mlp_norm`, they share a norm too."""

    def forward(self, x: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        normed = self.attention_norm(x)
        x = batch.wanted_rows(x)
        mlp_input = self.mlp_norm(x) if self.mlp_norm else batch.wanted_rows(normed)
        return self.mlp(mlp_input, batch, residual=self.attention(normed, batch, cache, residual=x))


class Decoder(Model):
    layers_share_results = False  # A layer needs what an earlier one has left in `batch.shared`.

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
        return [block.cache_spec for block in self.blocks]

    def embed(self, batch: ForwardBatch) -> Tensor:
        return self.embedding(batch.token_ids)

    def forward(self, batch: ForwardBatch, caches: Iterable[LayerCache], wanted: Tensor | None = None) -> Tensor:
        """The hidden states of all the tokens, or of those with the `wanted` indices."""
        skips = wanted is not None and self.skips_unwanted_tokens and len(wanted) < len(batch.token_ids)
        x = self.embed(batch)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True), 1):
            x = layer(x, replace(batch, wanted=wanted) if skips and index == len(self.layers) else batch, cache)
        return x if skips or wanted is None else select(x, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocab], for any selection of `forward`'s tokens."""
        return self.head(self.norm(hidden))

    def run(self, batch: ForwardBatch, caches: Iterable[LayerCache], logits_indices: Tensor) -> Tensor:
        if len(logits_indices):
            return self.logits(self(batch, caches, logits_indices))
        first_token = logits_indices.new_zeros(1)  # No op takes an empty batch.
        return self(batch, caches, first_token).new_empty(0, self.vocab_size)

    def cost(self, work: Work, layout: CacheLayout) -> Cost:
        return sum(self.layer_costs(work).values(), cache_cost(work, layout))

    def layer_costs(self, work: Work) -> dict[Layer, Cost]:
        """Each one's own, in a step that computes the logits of each sequence's last token."""
        last_tokens = work.last_tokens()
        for_last_tokens = {*self.norm.modules(), *self.head.modules()}
        if self.skips_unwanted_tokens and last_tokens.tokens < work.tokens:
            for_last_tokens |= self.blocks[-1].layers_for_wanted_tokens()
        layers = (module for module in self.modules() if isinstance(module, Layer))
        return {layer: layer.own_cost(last_tokens if layer in for_last_tokens else work) for layer in layers}
