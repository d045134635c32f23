"""Chooses the matrices that stay in 8 bits: those whose rounding does the most harm for each byte that it saves."""

from collections.abc import Callable, Iterator, Mapping

from torch import nn

from lamina import ops
from lamina.layers.linear import GatedLinear, Linear
from lamina.loader.quantize.editable import Matrix
from lamina.loader.quantize.layerwise import LayerwiseModel
from lamina.quant import int4

Names = tuple[str, ...]  # of matrices that must have one format


def measure_harm(
    model: LayerwiseModel,
    matrices: Mapping[str, Matrix],
    candidates: set[str],
    windows: list[list[int]],
    progress: Callable[[float], None],
) -> dict[Names, float]:
    """The relative squared error of a layer's output, when only these matrices of it are in 4 bits."""
    harm = {}
    x = model.embed(windows)
    for index, (layer, run) in enumerate(model.layers(windows)):
        progress(index / model.num_layers)
        expected = run(x)
        for weight, names in _choices(layer):
            if not candidates.issuperset(names):
                continue
            for name in names:
                matrices[name].replacement = ops.quantize(matrices[name].read_original(), int4.SCHEME)
            model.reload(weight)
            errors = (run(x) - expected).square().sum(1) / expected.square().sum(1)
            harm[names] = float(errors.mean())
            for name in names:
                matrices[name].replacement = None
            model.reload(weight)
        x = expected
    return harm


def choose_wide(harm: Mapping[Names, float], extra_bytes: Mapping[str, int], budget: int) -> list[str]:
    costs = {names: sum(extra_bytes[name] for name in names) for names in harm}
    chosen: list[str] = []
    for names in sorted(harm, key=lambda names: -harm[names] / costs[names]):
        if costs[names] <= budget:
            budget -= costs[names]
            chosen += names
    return chosen


def _choices(layer: nn.Module) -> Iterator[tuple[ops.PackedWeight, Names]]:
    for module in layer.modules():
        if isinstance(module, GatedLinear):
            yield module.weight, module.weight.names
        elif isinstance(module, Linear):
            yield from ((module.weight, (name,)) for name in module.weight.names)
