"""Moves a built model's small tensors to the GPU. Its packed weights are loaded there directly."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn


def move_tensors(model: nn.Module, device: torch.device) -> None:
    """Layers hold plain tensors, also within tuples and dataclasses, which `nn.Module.to` would miss."""

    def moved(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(device)
        if type(value) is tuple:
            return tuple(moved(item) for item in value)
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{field.name: moved(getattr(value, field.name)) for field in fields(value)})
        return value

    for module in model.modules():
        vars(module).update({name: moved(value) for name, value in vars(module).items()})
