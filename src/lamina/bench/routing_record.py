"""The experts that each token was routed to in a run. docs/files.md describes the file."""

import base64
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor

from lamina.utils.files.stored import Label, StoredFile

MAX_CHOICES = 2**26  # in a file, which bounds the memory that decompressing it takes
STORED_DTYPE = np.dtype("<i4")


class StoredStep(BaseModel):
    """One layer's expert ids in one step."""

    model_config = ConfigDict(extra="allow")

    iteration: int
    layer: int
    shape: tuple[PositiveInt, PositiveInt]  # tokens, top_k
    raw_data: str

    @classmethod
    def encode(cls, iteration: int, layer: int, choices: Tensor) -> "StoredStep":
        tokens, top_k = choices.shape
        compressed = zlib.compress(choices.numpy().astype(STORED_DTYPE).tobytes())
        raw_data = base64.b64encode(compressed).decode()
        return cls(iteration=iteration, layer=layer, shape=(tokens, top_k), raw_data=raw_data)

    @property
    def num_choices(self) -> int:
        return self.shape[0] * self.shape[1]

    def decode(self) -> Tensor:
        compressed = base64.b64decode(self.raw_data)
        data = zlib.decompressobj().decompress(compressed, max_length=self.num_choices * STORED_DTYPE.itemsize)
        return torch.from_numpy(np.frombuffer(data, STORED_DTYPE).astype(np.int32).reshape(self.shape))


class RoutingFile(StoredFile):
    refusal = "is not a whole routing record; make one with `lamina bench --record-routing`"

    kind: Literal["routing"] = "routing"
    model: Label
    experts: int
    records: list[StoredStep]


@dataclass
class RoutingRecord:
    """A `RoutingFile` as tensors."""

    model: str
    experts: int
    steps: dict[int, list[Tensor]] = field(default_factory=dict)  # by layer: each step's [tokens, top_k]

    def save(self, path: Path) -> None:
        records = [
            StoredStep.encode(iteration, layer, choices)
            for layer, steps in self.steps.items()
            for iteration, choices in enumerate(steps)
        ]
        RoutingFile(model=self.model, experts=self.experts, records=records).save(path)

    @classmethod
    def read(cls, path: Path) -> "RoutingRecord":
        file = RoutingFile.read(path)
        if sum(step.num_choices for step in file.records) > MAX_CHOICES:
            raise RoutingFile.invalid(path)
        record = cls(file.model, file.experts)
        for step in sorted(file.records, key=lambda step: step.iteration):
            try:
                choices = step.decode()
            except (ValueError, zlib.error):
                raise RoutingFile.invalid(path) from None
            if int(choices.min()) < 0 or int(choices.max()) >= file.experts:
                raise RoutingFile.invalid(path)
            record.steps.setdefault(step.layer, []).append(choices)
        return record
