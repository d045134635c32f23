"""The kernels that write and read quantized weights, on each ISA."""

from dataclasses import replace

import pytest
import torch
from guarded import GuardedTape, assert_close, compute_types_of, guarded
from torch.nn.functional import pad

from lamina import ops
from lamina.checkpoint.lazy import LazyTensor, per_tensor_scale
from lamina.quant import SCHEMES

NAMES = ["int8", "fp8", "nvfp4", "int4"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()


def quantized(matrix, name, scale=None):
    """It is quantized when it is packed: by the kernel if a tape is running then, and otherwise by the scheme."""
    scheme = SCHEMES[name]
    if scale is None and scheme.global_scale_range:
        scale = matrix.abs().max().item() / scheme.global_scale_range
    read_scale = None if scale is None else per_tensor_scale(lambda: torch.tensor(scale))
    return LazyTensor.of(matrix).to(scheme, read_scale)


def read_by_matmul(weight, tokens):
    """Multiplies by the identity matrix, this many of its rows at a time."""
    return torch.cat([ops.linear(x, weight) for x in torch.eye(weight.in_features).split(tokens)]).T


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("name", NAMES)
def test_every_finite_code_decodes_exactly_in_every_place(kernel_config, name, tokens):
    if name == "nvfp4":  # Every code under every scale.
        codes = torch.stack([torch.cat([E2M1, -E2M1]).roll(shift) for shift in range(16)]).flatten()
        matrix = E4M3[1:127, None] * codes
    elif name == "int4":  # Every code under every zero point.
        codes = torch.stack([torch.arange(16.0).roll(shift).repeat(2) - shift for shift in range(16)]).flatten()
        matrix = torch.stack([codes.roll(32 * shift) for shift in range(37)])
    else:
        codes = E4M3 if name == "fp8" else torch.arange(-127.0, 128)
        matrix = torch.stack([codes.roll(shift) for shift in range(len(codes))])
    source = quantized(matrix, name, scale=1.0)
    assert torch.equal(GuardedTape(kernel_config).pack(source).dequantize(), matrix)
    with guarded(kernel_config) as tape:
        weight = tape.pack(source)
        assert torch.equal(read_by_matmul(weight, tokens), matrix)
        assert torch.equal(ops.embedding(torch.arange(len(matrix), dtype=torch.int32), weight), matrix)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(1, 1), (75, 131), (130, 389), (32, 256)])
def test_matmuls_and_the_reference_agree_with_float64(kernel_config, name, shape):
    torch.manual_seed(0)
    rows, columns = shape
    matrix = torch.randn(shape) * torch.logspace(-1, 1, rows)[:, None]
    source = quantized(matrix, name)
    with guarded(kernel_config) as tape:
        weight = tape.pack(source)
    stored = weight.dequantize()
    by_scheme = source.read(0, rows).dequantize()
    assert (stored != by_scheme).float().mean() < 1e-3  # Two scales may tie to within rounding.
    assert (stored - matrix).norm() <= {"int8": 0.008, "fp8": 0.03, "nvfp4": 0.09, "int4": 0.08}[name] * matrix.norm()
    assert torch.equal(weight.dequantize(torch.tensor([rows - 1, 0])), stored[[-1, 0]])
    for compute_type in compute_types_of(kernel_config):
        for tokens in (1, 2, 3, 5, 8, 9, 13, 17, 25, 200):
            x = torch.randn(tokens, columns)
            if compute_type in ("int8", "amx"):  # Inputs that int8 holds exactly, so that only a fault shows.
                x = (40 * x).round().clamp(-127, 127).index_fill(1, torch.arange(0, columns, 16), 127) / 64
            with guarded(replace(kernel_config, compute_type=compute_type)) as tape:
                y = ops.linear(tape.copy(x), weight)
            assert_close(y, x.double() @ stored.double().T, 1e-5 if compute_type == "float32" else 3e-4)


def multiply_extremes(config, name, tokens, nan_input):
    """Asserts batch invariance. Returns x, whose row 2 has a NaN, the weights as stored, and their product."""
    torch.manual_seed(0)
    matrix = torch.randn(70, 301)
    x = torch.randn(tokens, 301) * torch.logspace(-12, 12, tokens)[:, None]
    matrix[0] = 9  # The largest codes all meet the largest inputs.
    x[0] = -1
    x[1] = 0
    x[2, nan_input] = torch.nan
    x[3::2, 0] *= 1000
    with guarded(replace(config, batch_invariant=True)) as tape:
        weight = tape.pack(quantized(matrix, name))
        together = ops.linear(tape.copy(x), weight)
        alone = torch.cat([ops.linear(row[None], weight) for row in x])
    torch.testing.assert_close(together, alone, rtol=0, atol=0, equal_nan=True)
    return x, weight.dequantize().double(), together


@pytest.mark.parametrize("name", ["int8", "nvfp4", "int4"])
@pytest.mark.parametrize("tokens", [7, 201])
def test_int8_matmuls_keep_their_stated_error_and_are_batch_invariant(kernel_config, name, tokens):
    x, stored, together = multiply_extremes(replace(kernel_config, compute_type="int8"), name, tokens, nan_input=200)
    # Half a step of each group of 32, whose amax is rounded up to a 32,767th of the row's.
    group_amax = pad(x.abs(), (0, 19)).unflatten(1, (-1, 32)).amax(2).repeat_interleave(32, 1)[:, :301].double()
    bound = (group_amax + x.abs().amax(1, keepdim=True) / 32767) / 254 @ stored.abs().T
    assert together[2].isnan().all()
    assert ((together - x.double() @ stored.T).abs() <= bound)[torch.arange(tokens) != 2].all()


def test_int16_matmuls_never_overflow_and_are_batch_invariant(kernel_config):
    if "int16" not in compute_types_of(kernel_config):
        pytest.skip("this CPU lacks VNNI")
    x, stored, together = multiply_extremes(replace(kernel_config, compute_type="int16"), "int8", 21, nan_input=5)
    bound = 2e-5 * x.abs().amax(1, keepdim=True) * stored.abs().sum(1)
    assert together[2].isnan().all()
    assert ((together - x.double() @ stored.T).abs() <= bound)[torch.arange(21) != 2].all()


@pytest.mark.parametrize("tokens", [1, 5])
def test_fp8_is_read_nearly_exactly_even_under_a_scale_that_leaves_it_subnormal(kernel_config, tokens):
    if "int16" not in compute_types_of(kernel_config):
        pytest.skip("this CPU lacks VNNI")
    matrix = torch.stack([E4M3[:128].clamp(max=amax) * sign for amax in E4M3[1:127] for sign in (1, -1)])
    with guarded(replace(kernel_config, compute_type="int16")) as tape:
        errors = read_by_matmul(tape.pack(quantized(matrix, "fp8", scale=1.0)), tokens) - matrix
    assert (errors.abs() <= 4e-5 * matrix.abs().amax(1, keepdim=True)).all()
