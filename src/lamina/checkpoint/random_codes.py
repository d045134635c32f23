"""Random matrices that are drawn as codes, which is far faster than quantizing random floats."""

import torch
from torch import Tensor

from lamina.quant import Grouped, QuantizedTensor, Scheme, fp8
from lamina.quant.fp8 import to_fp8

ROW_STEP = 4  # Rows are overlapping windows on one run of elements, and start this far apart: on whole words.
TYPICAL_CODE = 48.0  # of a scale that another scale multiplies, and of an fp8 weight
SCALE_SPREAD = (0.75, 1.25)


def can_draw(scheme: Scheme) -> bool:
    return isinstance(scheme, Grouped | fp8.Fp8)


def draw_codes(scheme: Scheme, rows: int, columns: int, std: float, generator: torch.Generator) -> QuantizedTensor:
    """Weights with a mean near 0 and about this deviation. They take little memory until they are copied."""
    layout = scheme.row_layout(columns)

    def run_length(name: str) -> int:
        return (rows - 1) * ROW_STEP + layout[name][0]

    spread = torch.empty(run_length("scales")).uniform_(*SCALE_SPREAD, generator=generator)
    if isinstance(scheme, Grouped):
        runs = _grouped_runs(scheme, run_length("codes"), spread, std, generator)
    else:
        codes = to_fp8(TYPICAL_CODE * torch.randn(run_length("codes"), generator=generator))
        runs = {"codes": codes.view(torch.uint8), "scales": spread * std / TYPICAL_CODE}
    parts = {}
    for name, (length, dtype) in layout.items():
        run = runs[name].to(dtype)
        parts[name] = run.as_strided((rows, length), (ROW_STEP, 1)) if run.dim() else run.expand(rows, length)
    return QuantizedTensor(scheme, columns, **parts)


def _grouped_runs(
    scheme: Grouped, count: int, spread: Tensor, std: float, generator: torch.Generator
) -> dict[str, Tensor]:
    """A scalar stands for a component that is the same everywhere."""
    every_element = torch.arange(256 if scheme.bits == 4 else 2**scheme.bits).to(torch.uint8)
    values = scheme.decode(every_element)
    scale = std / values.std()
    codes = torch.randint(len(every_element), (count,), generator=generator, dtype=torch.uint8)
    runs = {"codes": codes, "scales": spread * scale, "mins": -values.mean() * spread * scale}
    runs["zeros"] = 2 ** (scheme.bits - 1) - torch.randint(2, spread.shape, generator=generator)
    if scheme.has_super_scales:
        runs["scales"] = runs["mins"] = TYPICAL_CODE * spread
        runs["super_scales"] = scale / TYPICAL_CODE
        runs["super_mins"] = -values.mean() * scale / TYPICAL_CODE
    elif scheme.scale_format == "e4m3":
        runs["scales"] = to_fp8(TYPICAL_CODE * spread).view(torch.uint8)
        runs["global_scales"] = scale / TYPICAL_CODE
    elif scheme.scale_format == "e8m0":
        runs["scales"] = (spread * scale).log2().round() + 127
    return runs
