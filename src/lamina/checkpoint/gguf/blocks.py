"""From ggml's blocks to Lamina's schemes, with every code and scale as it is."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lamina.quant import Grouped, QuantizedTensor
from lamina.quant.grouped import MXFP4, unpack_nibbles

Fields = dict[str, Tensor]  # each [rows, blocks, its bytes]
K_SCALES = {"d": 2, "dmin": 2, "scales": 12}


@dataclass(frozen=True)
class BlockType:
    scheme: Grouped
    layout: dict[str, int]  # the bytes of each field of a block, by ggml's names
    components: Callable[[Fields], Fields]

    def read(self, rows: Tensor, columns: int) -> QuantizedTensor:
        """From bytes [rows, row bytes]."""
        blocks = rows.unflatten(1, (-1, sum(self.layout.values())))
        parts = blocks.split(list(self.layout.values()), dim=2)
        fields = {
            name: part.clone(memory_format=torch.contiguous_format)
            for name, part in zip(self.layout, parts, strict=True)
        }
        components = {name: part.flatten(1) for name, part in self.components(fields).items()}
        return QuantizedTensor(self.scheme, columns, **components)


def _half(field: Tensor) -> Tensor:
    return field.view(torch.float16)


def _super_scale(field: Tensor) -> Tensor:
    """A block of 256 is two of Lamina's super groups."""
    return _half(field).expand(-1, -1, 2)


def _paired_nibbles(qs: Tensor, run: int) -> Tensor:
    """Each `run` bytes hold that many codes in their low nibbles, and the next as many in their high ones."""
    pairs = qs.view(torch.int16).unflatten(2, (-1, run // 2))
    shifted = pairs >> 4
    low = pairs & 0x0F | shifted & 0xF0
    high = shifted & 0x0F | pairs >> 8 & 0xF0
    return torch.stack([low.to(torch.uint8), high.to(torch.uint8)], dim=3).flatten(2)


def _planes(field: Tensor, run: int, bits: int) -> Tensor:
    """A byte for each code. Each `run` bytes hold that many codes in their lowest bits, the next above those..."""
    runs = field.unflatten(2, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=3).flatten(2)


def _small_block(fields: Fields) -> Fields:
    """32 codes of 4 or 5 bits, a scale, and perhaps a min."""
    if "qh" in fields:
        codes = _planes(fields["qs"], 16, 4) | _planes(fields["qh"], 1, 1) << 4
    else:
        codes = _paired_nibbles(fields["qs"], 16)
    components = {"codes": codes, "scales": fields["e"] if "e" in fields else _half(fields["d"])}
    if "m" in fields:
        components["mins"] = _half(fields["m"])
    return components


def _q8_0(fields: Fields) -> Fields:
    return {"codes": fields["qs"] ^ 128, "scales": _half(fields["d"])}


def _k_block_with_mins(fields: Fields) -> Fields:
    """Q4_K and Q5_K. The last four 6-bit scales and mins keep their top bits in the bytes of the first four."""
    first_scales, first_mins, last = fields["scales"].split(4, dim=2)
    scales = torch.cat([first_scales & 63, last & 15 | first_scales >> 6 << 4], dim=2)
    mins = torch.cat([first_mins & 63, last >> 4 | first_mins >> 6 << 4], dim=2)
    if "qh" in fields:
        codes = _planes(fields["qs"], 32, 4) | _planes(fields["qh"], 32, 1) << 4
    else:
        codes = _paired_nibbles(fields["qs"], 32)
    return {
        "codes": codes,
        "scales": scales.view(torch.int8),
        "mins": mins.view(torch.int8),
        "super_scales": _super_scale(fields["d"]),
        "super_mins": -_super_scale(fields["dmin"]),
    }


def _q6_k(fields: Fields) -> Fields:
    codes = _planes(fields["ql"], 64, 4) | _planes(fields["qh"], 32, 2) << 4
    return {"codes": codes, "scales": fields["scales"].view(torch.int8), "super_scales": _super_scale(fields["d"])}


def _iq4_xs(fields: Fields) -> Fields:
    scales = unpack_nibbles(fields["scales_l"]) | _planes(fields["scales_h"], 1, 2) << 4
    codes = _paired_nibbles(fields["qs"], 16)
    return {"codes": codes, "scales": scales.view(torch.int8) - 32, "super_scales": _super_scale(fields["d"])}


BLOCK_TYPES = {
    "Q8_0": BlockType(Grouped(32, code="int8", scale_format="float16"), {"d": 2, "qs": 32}, _q8_0),
    "Q4_0": BlockType(Grouped(32, code="int4", scale_format="float16"), {"d": 2, "qs": 16}, _small_block),
    "Q5_0": BlockType(Grouped(32, code="int5", scale_format="float16"), {"d": 2, "qh": 4, "qs": 16}, _small_block),
    "Q4_1": BlockType(
        Grouped(32, code="int4", scale_format="float16", has_mins=True), {"d": 2, "m": 2, "qs": 16}, _small_block
    ),
    "Q5_1": BlockType(
        Grouped(32, code="int5", scale_format="float16", has_mins=True),
        {"d": 2, "m": 2, "qh": 4, "qs": 16},
        _small_block,
    ),
    "Q4_K": BlockType(
        Grouped(32, code="int4", scale_format="int8", has_mins=True), K_SCALES | {"qs": 128}, _k_block_with_mins
    ),
    "Q5_K": BlockType(
        Grouped(32, code="int5", scale_format="int8", has_mins=True),
        K_SCALES | {"qh": 32, "qs": 128},
        _k_block_with_mins,
    ),
    "Q6_K": BlockType(
        Grouped(16, code="int6", scale_format="int8"), {"ql": 128, "qh": 64, "scales": 16, "d": 2}, _q6_k
    ),
    "IQ4_NL": BlockType(Grouped(32, code="iq4", scale_format="float16"), {"d": 2, "qs": 16}, _small_block),
    "IQ4_XS": BlockType(
        Grouped(32, code="iq4", scale_format="int8"), {"d": 2, "scales_h": 2, "scales_l": 4, "qs": 128}, _iq4_xs
    ),
    # ggml doubles e2m1's values and halves the scale, which comes to the same.
    "MXFP4": BlockType(MXFP4, {"e": 1, "qs": 16}, _small_block),
}
