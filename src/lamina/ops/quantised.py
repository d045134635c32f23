"""Matrices in int8, fp8 and nvfp4. They are always in panels, and csrc/kernels/panels.h gives the layouts."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.kv_formats import FP8, LARGEST_CODE, SMALLEST_PEAK, to_codes
from lamina.ops.matrix import CHUNK, PANEL, PackedWeight, round_up
from lamina.ops.tape import Tape

CODES = {"int8": torch.int8, "fp8": FP8}
GROUP_BYTES = 128
FP4_BLOCK = 16
# A block's best scale is often not peak / 6: a larger one that maps the peak to 4 can fit the rest better.
FP4_SHIFTS = range(-2, 7)
FP4_TENSOR_RANGE = 6 * 256  # A tensor's peak over its scale. e4m3 reaches 448, which leaves the search its room.


@dataclass(frozen=True)
class Layout:
    panel_header: int  # bytes
    chunk_header: int
    group_depth: int  # inputs

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_header + CHUNK // self.group_depth * GROUP_BYTES


LAYOUTS = {"int8": Layout(0, 128, 4), "fp8": Layout(0, 128, 4), "nvfp4": Layout(128, 256, 8)}


class QuantisedMatrix(PackedWeight):
    def __init__(self, outputs: int, inputs: int, format: str) -> None:
        super().__init__(outputs, inputs, torch.uint8, packed=True)
        self.format, self.layout, self.chunks = format, LAYOUTS[format], round_up(inputs, CHUNK) // CHUNK
        headers = self.layout.panel_header + self.chunks * self.layout.chunk_header
        groups = round_up(inputs, self.layout.group_depth) // self.layout.group_depth
        self._stored_shape = (round_up(outputs, PANEL) // PANEL, headers + groups * GROUP_BYTES)

    def write(self, start: int, rows: Tensor, scales: Tensor | None = None) -> None:
        """`scales` is [rows, chunks or 1]. The 8-bit formats find their own without it; nvfp4 takes its tensor's."""
        rows = pad(rows.float(), (0, 0, 0, -len(rows) % PANEL)).contiguous()
        if scales is not None:
            scales = pad(scales.float().expand(-1, self.chunks), (0, 0, 0, -len(scales) % PANEL))
            scales = torch.where(scales == 0, 1, scales).contiguous()
        panels = self.data[start // PANEL :][: len(rows) // PANEL]
        if panels.is_cpu:
            quantise(rows, scales, self, panels)
        else:
            panels.copy_(quantise(rows, scales, self, torch.empty_like(panels, device="cpu")))

    def read(self, start: int, stop: int) -> Tensor:
        return self.decode(self.data[start // PANEL : round_up(stop, PANEL) // PANEL]).flatten(0, 1)[: stop - start]

    def gather(self, rows: Tensor) -> Tensor:
        parts = rows.split(max(1, self.block_weights // (PANEL * self.inputs)))  # Each row brings its whole panel.
        return torch.cat(
            [self.decode(self.data[p // PANEL])[torch.arange(len(p), device=p.device), p % PANEL] for p in parts]
        )

    def groups(self, count: int, chosen: Tensor) -> Tensor:
        return self.decode(super().groups(count, chosen).flatten(0, -2)).reshape(*chosen.shape, -1, self.inputs)

    def decode(self, panels: Tensor) -> Tensor:  # [panels, PANEL, inputs]
        layout, shape = self.layout, (len(panels), self.chunks)
        chunks = panels[:, layout.panel_header :]
        chunks = pad(chunks, (0, self.chunks * layout.chunk_bytes - chunks.shape[1])).reshape(*shape, -1)
        header, body = (part.contiguous() for part in chunks.tensor_split([layout.chunk_header], dim=2))
        codes = body.view(torch.int32).view(*shape, -1, PANEL).permute(0, 3, 1, 2).flatten().view(torch.uint8)
        weights = _from_nibbles(codes) if self.format == "nvfp4" else codes.view(CODES[self.format]).float()
        weights = weights.view(-1, 2, layout.group_depth // 2).mT  # The even inputs come first.
        if self.format == "nvfp4":
            of_tensors = panels[:, : layout.panel_header].contiguous().view(torch.float32)
            scales = header.view(FP8).float().view(len(panels), -1, PANEL).mT * of_tensors[:, :, None]
        else:
            scales = header.view(torch.float32).mT
        weights = weights.reshape(*scales.shape, -1) * scales[..., None]
        return weights.flatten(2)[:, :, : self.inputs]


@Op
def quantise(rows: Tensor, scales: Tensor | None, matrix: QuantisedMatrix, panels: Tensor) -> Tensor:
    """Fills some of the matrix's panels."""
    x = pad(rows, (0, -matrix.inputs % CHUNK)).view(len(panels), PANEL, matrix.chunks, CHUNK)
    scales = None if scales is None else scales.view(*x.shape[:3], 1)
    if matrix.format == "nvfp4":
        assert scales is not None
        block_scales, codes = _to_nvfp4((x / scales).unflatten(3, (-1, FP4_BLOCK)))
        start, header = scales[:, :, 0, 0], block_scales.permute(0, 2, 3, 1)
    else:
        dtype = CODES[matrix.format]
        if scales is None:
            scales = x.abs().amax(3, keepdim=True).clamp(min=SMALLEST_PEAK) / LARGEST_CODE[dtype]
        codes = to_codes(_even_first(x, 4) / scales, dtype)
        if dtype == FP8:  # The kernels want a chunk's largest code in the top binade.
            peaks = codes.float().abs().amax(3, keepdim=True).clamp(min=2**-9)
            lifts = (LARGEST_CODE[FP8] / peaks).log2().floor().exp2()
            codes, scales = (codes.float() * lifts).to(FP8), scales / lifts
        start, header = x[:, :0, 0, 0], scales.permute(0, 2, 3, 1)
    body = codes.view(torch.int32).permute(0, 2, 3, 1)
    chunks = torch.cat([_bytes(header).view(*body.shape[:2], -1), _bytes(body).view(*body.shape[:2], -1)], dim=2)
    parts = [_bytes(start).view(len(panels), -1)] if start.numel() else []
    return panels.copy_(torch.cat([*parts, chunks.flatten(1)], dim=1)[:, : panels.shape[1]])


@quantise.kernel
def _(tape: Tape, rows: Tensor, scales: Tensor | None, matrix: QuantisedMatrix, panels: Tensor) -> Tensor:
    native.check(scales is not None or matrix.format != "nvfp4", "a tensor's scale")
    out = native.lib.Matrix(
        panels=tape.address(panels, len(panels), matrix.panel_bytes, dtype=torch.uint8),
        format=native.lib.Format[matrix.format],
        outputs=len(panels) * PANEL,
        inputs=matrix.inputs,
        panel_bytes=matrix.panel_bytes,
    )
    entry = native.lib.Quantise(
        x=tape.address(rows, out.outputs, matrix.inputs),
        scales=tape.address(scales, out.outputs, matrix.chunks),
        out=out,
        first_shift=FP4_SHIFTS[0],
        last_shift=FP4_SHIFTS[-1],
    )
    tape.add(entry)
    return panels


def _even_first(x: Tensor, depth: int) -> Tensor:
    return x.unflatten(-1, (-1, depth // 2, 2)).mT.flatten(-3)


def _to_nvfp4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """From [..., blocks, 16] to e4m3 scales [..., blocks] with the least squared error, and [..., bytes] of codes."""
    sizes = blocks.abs()
    best = usual = to_codes(sizes.amax(-1, keepdim=True) / 6, FP8).view(torch.uint8).int()
    least = torch.full_like(usual, torch.inf, dtype=torch.float32)
    for shift in FP4_SHIFTS:
        code = (usual + shift).clamp(1, 126)
        scale = code.byte().view(FP8).float()
        error = (sizes - _nearest_fp4(sizes * (1 / scale)) * scale).square().sum(-1, keepdim=True)
        best, least = torch.where(error < least, code, best), torch.minimum(error, least)
    sizes = _nearest_fp4(sizes * (1 / best.byte().view(FP8).float()))
    codes = torch.where(sizes < 2, sizes * 2, torch.where(sizes < 4, sizes + 2, sizes / 2 + 4)) + 8 * blocks.signbit()
    low, high = _even_first(codes.byte().flatten(-2), 8).unflatten(-1, (-1, 2)).unbind(-1)
    return best.byte().squeeze(-1), low + 16 * high


def _nearest_fp4(sizes: Tensor) -> Tensor:
    step = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
    return ((sizes / step).round() * step).clamp(max=6)


def _from_nibbles(codes: Tensor) -> Tensor:
    steps = torch.arange(8, device=codes.device)  # Computed, because a CUDA graph cannot copy a list in.
    sizes = torch.where(steps < 4, steps / 2, torch.where(steps < 6, steps - 2, 2 * steps - 8))
    values = torch.cat([sizes, -sizes])
    return torch.cartesian_prod(values, values).flip(1).index_select(0, codes.int())


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
