"""The scaled weight formats, on each instruction set."""

from dataclasses import replace

import pytest
import torch
from guarded import assert_close, dots_of, guarded

from lamina import ops
from lamina.ops.quantised import FP4_TENSOR_RANGE, QuantisedMatrix

FORMATS = ["int8", "fp8", "nvfp4"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()


def quantised(weight, name, scale=None, empty=torch.empty):
    matrix = QuantisedMatrix(*weight.shape, name)
    matrix.place(empty(matrix.nbytes, dtype=torch.uint8))
    if name == "nvfp4":
        scale = scale or weight.abs().max().item() / FP4_TENSOR_RANGE
    matrix.write(0, weight, scale and torch.full((len(weight), 1), scale))
    return matrix


def read_by_kernels(matrix, rows):
    """Through the product for this many rows at a time."""
    return torch.cat([ops.linear(x, matrix) for x in torch.eye(matrix.inputs).split(rows)]).T


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("name", FORMATS)
def test_every_finite_code_decodes_exactly_in_every_place(kernels, name, rows):
    if name == "nvfp4":  # Every code under every scale.
        codes = torch.stack([torch.cat([E2M1, -E2M1]).roll(shift) for shift in range(16)]).flatten()
        weight = E4M3[1:127, None] * codes
    else:
        codes = E4M3 if name == "fp8" else torch.arange(-127.0, 128)
        weight = torch.stack([codes.roll(shift) for shift in range(len(codes))])
    assert torch.equal(quantised(weight, name, 1.0).read(0, len(weight)), weight)
    with guarded(kernels) as tape:
        matrix = quantised(weight, name, 1.0, tape.empty)
        assert torch.equal(read_by_kernels(matrix, rows), weight)
        assert torch.equal(ops.embedding(torch.arange(len(weight), dtype=torch.int32), matrix), weight)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(1, 1), (75, 131), (130, 389), (32, 256)])
def test_products_and_the_reference_agree_with_float64(kernels, name, shape):
    torch.manual_seed(0)
    weight = torch.randn(shape) * torch.logspace(-1, 1, shape[0])[:, None]
    with guarded(kernels) as tape:
        matrix = quantised(weight, name, empty=tape.empty)
    stored, reference = matrix.read(0, shape[0]), quantised(weight, name).read(0, shape[0])
    assert (stored != reference).float().mean() < 1e-3  # Two scales may tie to within rounding.
    assert (stored - weight).norm() <= {"int8": 0.008, "fp8": 0.03, "nvfp4": 0.09}[name] * weight.norm()
    assert torch.equal(matrix.gather(torch.tensor([shape[0] - 1, 0])), stored[[-1, 0]])
    for dot in dots_of(kernels):
        for tokens in (1, 2, 3, 5, 8, 12, 13, 200):
            x = torch.randn(tokens, shape[1])
            with guarded(replace(kernels, dot=dot)) as tape:
                y = ops.linear(tape.copy(x), matrix)
            assert_close(y, x.double() @ stored.double().T, 1e-5 if dot == "float32" else 3e-4)


@pytest.mark.parametrize("name", ["int8", "nvfp4"])
def test_codes_multiply_as_integers_without_overflow_or_regard_to_the_batch(kernels, name):
    if "int16" not in dots_of(kernels):
        pytest.skip("this CPU lacks VNNI")
    torch.manual_seed(0)
    weight, x = torch.randn(70, 301), torch.randn(21, 301) * torch.logspace(-12, 12, 21)[:, None]
    weight[0], x[0], x[1], x[2, 5] = 9, -1, 0, torch.nan  # The largest codes all meet the largest inputs.
    x[3::2, 0] *= 1000
    matrix = quantised(weight, name)
    with guarded(replace(kernels, dot="int16", as_narrow=True)) as tape:
        together, alone = ops.linear(tape.copy(x), matrix), torch.cat([ops.linear(row[None], matrix) for row in x])
    torch.testing.assert_close(together, alone, rtol=0, atol=0, equal_nan=True)
    stored = matrix.read(0, 70).double()
    bound = 2e-5 * x.abs().amax(1, keepdim=True) * stored.abs().sum(1)
    assert together[2].isnan().all()
    assert ((together - x.double() @ stored.T).abs() <= bound)[torch.arange(21) != 2].all()


@pytest.mark.parametrize("rows", [1, 5])
def test_fp8_is_read_nearly_exactly_even_under_a_scale_that_leaves_it_subnormal(kernels, rows):
    if "int16" not in dots_of(kernels):
        pytest.skip("this CPU lacks VNNI")
    weight = torch.stack([E4M3[:128].clamp(max=peak) * sign for peak in E4M3[1:127] for sign in (1, -1)])
    with guarded(replace(kernels, dot="int16")) as tape:
        errors = read_by_kernels(quantised(weight, "fp8", 1.0, tape.empty), rows) - weight
    assert (errors.abs() <= 4e-5 * weight.abs().amax(1, keepdim=True)).all()
