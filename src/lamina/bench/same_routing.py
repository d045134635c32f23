"""Makes a reference run choose the experts that another run chose.

A near tie between two experts may rightly go either way. Left to itself, each one causes more in later layers, until
two right runs of a deep model have little in common, even a prefill and the decode steps of the same tokens.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lamina import ops
from lamina.bench.forced_routing import ForcedRouter
from lamina.bench.routing import recording, routers_of
from lamina.layers.moe import Router
from lamina.models.base import Model


@dataclass(frozen=True)
class Choices:
    """The experts of every token that a run computed."""

    topk_ids: dict[int, Tensor]  # by layer: [rows, top_k]
    rows: dict[tuple[int, int], list[int]]  # by position and token id. Sequences and beams may have these in common.

    @classmethod
    def made_in(cls, run: Callable[[], object], model: Model) -> "Choices":
        """`run` must use a new engine, on a back end without padding."""
        positions: list[int] = []
        token_ids: list[int] = []

        def note_tokens(router: Router, args: tuple[Tensor, ops.ForwardBatch]) -> None:
            _, batch = args
            ops.tap(batch.positions, lambda values: positions.extend(values.tolist()))
            ops.tap(batch.token_ids, lambda values: token_ids.extend(values.tolist()))

        first_router = next(iter(routers_of(model).values()))
        with recording(model, name="") as record, first_router.register_forward_pre_hook(note_tokens):
            run()
        rows = defaultdict(list)
        for row, token in enumerate(zip(positions, token_ids, strict=True)):
            rows[token].append(row)
        return cls({layer: torch.cat(steps) for layer, steps in record.steps.items()}, dict(rows))

    def nearest(self, layer: int, token: tuple[int, int], own: list[int]) -> list[int]:
        """Of the choices for this token, the one most like `own`. That is `own` itself if the run had no such token."""
        candidates: list[list[int]] = self.topk_ids[layer][self.rows.get(token, [])].tolist()
        return max(candidates, key=lambda experts: len(set(experts) & set(own)), default=own)


@contextmanager
def following(model: Model, choices: Choices) -> Iterator[list[Tensor]]:
    """For a back end that runs the model's Python at each step.

    The list gets, for each choice that is followed, whether the router would have made it too.
    """
    agreed: list[Tensor] = []

    def follow(
        layer: int, router: Router, args: tuple[Tensor, ops.ForwardBatch], output: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        x, batch = args
        own_ids, _ = output
        tokens = zip(
            batch.wanted_rows(batch.positions).tolist(), batch.wanted_rows(batch.token_ids).tolist(), strict=True
        )
        chosen = [choices.nearest(layer, token, own) for token, own in zip(tokens, own_ids.tolist(), strict=True)]
        topk_ids = own_ids.new_tensor(chosen).view_as(own_ids)
        agreed.append((topk_ids[:, :, None] == own_ids[:, None]).any(-1).flatten())
        return ForcedRouter(router, topk_ids)(x, batch)

    with ExitStack() as hooks:
        for layer, router in routers_of(model).items():
            hooks.enter_context(router.register_forward_hook(partial(follow, layer)))
        yield agreed
