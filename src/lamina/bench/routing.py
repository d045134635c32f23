"""Which experts the tokens go to: made up by a formula, recorded from a run, or read from a file (format 1)."""

import base64
import binascii
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lamina.errors import FileError, UsageError
from lamina.layers.moe import Router
from lamina.models.base import Model
from lamina.utils.files.text import read_stored
from lamina.utils.files.writing import write_json

FORMAT = 1
MAX_CHOICES = 2**26  # in a file


def balanced_choices(
    method: str,
    ratio: float | None,
    tokens: int,
    experts: int,
    top_k: int,
    ranks: int = 1,
    data_parallel: range = range(1),
) -> Tensor:
    """TensorRT-LLM's formulas, as int32 [tokens, top_k]. `data_parallel` runs from this rank to their number."""
    own, (rank, size) = experts // ranks, (data_parallel.start, data_parallel.stop)

    def slots(count: int) -> Tensor:
        return (rank * count * top_k + torch.arange(count * top_k)).view(count, top_k)

    least = min(tokens, -(-experts // (size * top_k)))
    even = tokens if method == "Balanced" else least + round((tokens - least) * ratio) if ratio else 0
    spread, skewed = slots(even), slots(tokens - even)
    if method == "ImbalancedRanks" and top_k > own:
        raise UsageError(f"ImbalancedRanks needs {top_k} experts on a rank, which has {own}; use ImbalancedExperts")
    skewed = (
        skewed % own if method == "ImbalancedRanks" else skewed % ranks * own + skewed // ranks % -(-top_k // ranks)
    )
    return torch.cat([spread % ranks * own + spread // ranks % own, skewed]).sort(1).values.int()


def routers_of(model: Model) -> dict[int, Router]:
    """By layer."""
    layers = enumerate(getattr(model, "layers", ()))
    return {index: part for index, layer in layers for part in layer.modules() if isinstance(part, Router)}


@dataclass
class RoutingRecord:
    model: str
    experts: int
    steps: dict[int, list[Tensor]] = field(default_factory=dict)  # by layer: each step's [tokens, top_k]

    def save(self, path: Path) -> None:
        records = [
            {
                "iteration": iteration,
                "layer": layer,
                "shape": list(choices.shape),
                "raw_data": base64.b64encode(zlib.compress(choices.numpy().astype("<i4").tobytes())).decode(),
            }
            for layer, steps in self.steps.items()
            for iteration, choices in enumerate(steps)
        ]
        write_json(
            path,
            {"format": FORMAT, "kind": "routing", "model": self.model, "experts": self.experts, "records": records},
        )

    @classmethod
    def read(cls, path: Path) -> "RoutingRecord":
        content = read_stored(path, FORMAT)
        try:
            if (content["format"], content["kind"]) != (FORMAT, "routing"):
                raise ValueError
            record, room = cls(str(content["model"]), int(content["experts"])), MAX_CHOICES
            for entry in sorted(content["records"], key=lambda entry: int(entry["iteration"])):
                choices = _decoded(entry, record.experts, room)
                record.steps.setdefault(int(entry["layer"]), []).append(choices)
                room -= choices.numel()
        except (KeyError, TypeError, ValueError, OverflowError, zlib.error, binascii.Error):
            raise FileError(
                f"{path} is not a whole routing record; make one with `lamina bench --record-routing`"
            ) from None
        return record


def _decoded(entry: dict[str, Any], experts: int, room: int) -> Tensor:
    tokens, top_k = map(int, entry["shape"])
    if not 0 < tokens * top_k <= room:
        raise ValueError
    data = zlib.decompressobj().decompress(base64.b64decode(entry["raw_data"]), 4 * tokens * top_k)
    choices = torch.from_numpy(np.frombuffer(data, "<i4").astype(np.int32).reshape(tokens, top_k))
    if choices.min() < 0 or choices.max() >= experts:
        raise ValueError
    return choices


@contextmanager
def recording(model: Model, name: str) -> Iterator[RoutingRecord]:
    """Notes the routing of the steps that run, or are recorded, inside it."""
    routers = routers_of(model)
    record = RoutingRecord(name, max(router.routing.experts for router in routers.values()))
    for layer, router in routers.items():
        steps = record.steps[layer] = []
        router.observer = lambda choices, steps=steps: steps.append(choices.to("cpu", copy=True))
    try:
        yield record
    finally:
        for router in routers.values():
            router.observer = None


def experts_hit(model: Model, record: RoutingRecord, prompt_tokens: int) -> tuple[dict[nn.Module, float], ...]:
    """How many different experts each router chose in the whole prefill, and in the mean decode step."""
    prefill: dict[nn.Module, float] = {}
    decode: dict[nn.Module, float] = {}
    for layer, router in routers_of(model).items():
        steps = record.steps[layer]
        edge = 1 + int(np.searchsorted(np.cumsum([len(step) for step in steps]), prompt_tokens))
        prefill[router] = len(torch.cat(steps[:edge]).unique())
        if steps[edge:]:
            decode[router] = float(np.mean([len(step.unique()) for step in steps[edge:]]))
    return prefill, decode
