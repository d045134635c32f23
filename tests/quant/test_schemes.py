"""What every quantization scheme must do, and how little a new one takes."""

import logging
import os
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

import pytest
import torch
from guarded import guarded
from stand_in import StandIn
from support import EXACT, ODD_SIZES, assert_matches, random_prompts, write_checkpoint

import lamina
from lamina import ops
from lamina.backends.cpu import native
from lamina.quant import SCHEMES, Unquantized, fp8

VARIANTS = SCHEMES | {"fp8 per row": fp8.PER_ROW, "bfloat16": Unquantized(dtype=torch.bfloat16)}
SHAPES = [(1, 1), (3, 15), (2, 16), (1, 128), (37, 129), (5, 389)]

NEW_SCHEME = '''
"""Asymmetric 4-bit integers, with a scale and a zero point for each group."""

from dataclasses import dataclass

import torch

from lamina.quant.base import MIN_AMAX, QuantizedTensor, Scheme
from lamina.utils.numbers import ceil_div


@dataclass(frozen=True)
class Uint4(Scheme):
    name = "uint4"
    codes_per_element = 2

    def row_layout(self, columns):
        return super().row_layout(columns) | {"zeros": (self.num_groups(columns), torch.uint8)}

    def quantize(self, x, scale=None):
        columns = x.shape[1]
        groups = self.split_groups(x.float())
        lowest = groups.amin(-1).clamp(max=0)
        highest = groups.amax(-1).clamp(min=MIN_AMAX)
        scales = (highest - lowest) / 15
        zeros = (-lowest / scales).round()
        nibbles = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15).byte().flatten(1)
        codes = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
        return QuantizedTensor(self, columns, codes[:, : ceil_div(columns, 2)], scales, zeros.byte())

    def decode(self, codes):
        return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).float()


SCHEME = Uint4(group_size=32)
'''


def random_matrix(shape):
    """Its rows differ in size, and of several, the last is all zeros."""
    torch.manual_seed(0)
    return torch.randn(shape) * torch.linspace(3, 0, shape[0])[:, None]


def global_scale(scheme, matrix):
    if not scheme.global_scale_range:
        return None
    return torch.full((len(matrix), 1), matrix.abs().max().item() / scheme.global_scale_range)


@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_is_named_after_its_file(name):
    assert SCHEMES[name].name == name


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("scheme", VARIANTS.values(), ids=list(VARIANTS))
def test_the_row_layout_is_what_quantize_returns(scheme, shape):
    rows, columns = shape
    matrix = random_matrix(shape)
    quantized = scheme.quantize(matrix, global_scale(scheme, matrix))
    actual = {name: (tuple(part.shape), part.dtype) for name, part in quantized.components.items()}
    assert actual == {name: ((rows, length), dtype) for name, (length, dtype) in scheme.row_layout(columns).items()}
    assert (quantized.scheme, quantized.columns) == (scheme, columns)
    values = quantized.dequantize()
    assert values.shape == shape
    assert (values - matrix).norm() < 0.15 * matrix.norm()  # Even 4 bits do better.


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("given_scale", [None, 0.011])
@pytest.mark.parametrize("name", SCHEMES)
def test_the_native_quantizer_gives_the_schemes_own_codes(kernel_config, name, given_scale, shape):
    scheme = SCHEMES[name]
    matrix = random_matrix(shape)
    scale = global_scale(scheme, matrix) if given_scale is None else torch.full((len(matrix), 1), given_scale)
    with guarded(kernel_config) as tape:
        actual = ops.quantize(tape.copy(matrix), scheme, scale)
    torch.testing.assert_close(actual.components, scheme.quantize(matrix, scale).components, rtol=0, atol=0)


def test_a_new_scheme_is_one_new_file(tmp_path):
    """Runs `check_new_scheme` on a copy of the package that has the file."""
    package = shutil.copytree(Path(lamina.__file__).parent, tmp_path / "lamina")
    if native.lib:  # An editable install keeps it apart from the source.
        shutil.copy(native.lib.__file__, package)
    (package / "quant" / "uint4.py").write_text(NEW_SCHEME)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-S", __file__, tmp_path / "model"]  # Without site, no editable install comes first.
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def check_new_scheme(folder):
    # A MoE, so that the scheme meets fused, gated and stacked weights.
    oracle = write_checkpoint(folder, "mixtral", **ODD_SIZES, num_local_experts=3, num_experts_per_tok=2)
    for name, parameter in oracle.named_parameters():
        if "_proj" in name or name == "lm_head.weight":
            scheme = SCHEMES["uint4" if "_proj" in name else "int8"]
            parameter.data = scheme.quantize(parameter.data.flatten(0, -2)).dequantize().reshape(parameter.shape)

    def check(**settings):
        engine = lamina.load(folder, quant="uint4", model_impl="lamina", **EXACT, **settings)
        assert_matches(engine, oracle, random_prompts(9, 2), max_new_tokens=4)

    logs = unittest.TestCase()
    with logs.assertNoLogs("lamina", logging.WARNING):
        check(device="cpu", mode="eager")
    with logs.assertLogs("lamina", logging.WARNING) as notices:
        check(device="cpu", mode="graph")
    assert [record.getMessage() for record in notices.records] == [
        "the native kernels cannot read uint4 in groups of 32, so its matmuls run on the slower PyTorch ops"
    ]
    with StandIn().installed() as stand_in, logs.assertNoLogs("lamina", logging.WARNING):
        check(device="cuda")
    assert stand_in.graphs


if __name__ == "__main__":
    check_new_scheme(Path(sys.argv[1]))
