"""The kernels that pass over their input once, against float64."""

import pytest
import torch
from guarded import assert_close, guarded
from torch.nn.functional import layer_norm, rms_norm

from lamina import ops
from lamina.backends.cpu import probes


@pytest.mark.parametrize("subtract_mean", [False, True])
@pytest.mark.parametrize("shape", [(1, 3), (5, 37), (2, 3, 16), (7, 1000)])
def test_norm(kernel_config, subtract_mean, shape):
    torch.manual_seed(0)
    x = torch.randn(shape) + 3
    residual = torch.randn(shape)
    weight, bias = torch.randn(2, shape[-1])
    with guarded(kernel_config) as tape:
        y = ops.norm(*map(tape.copy, (x, weight, bias)), 1e-3, subtract_mean, tape.copy(residual))
    normalize = layer_norm if subtract_mean else rms_norm
    assert_close(y, normalize(x.double(), shape[-1:], eps=1e-3) * weight + bias + residual)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "pairs", "offset"), [(2, 1, 0), (10, 5, 0), (70, 17, 0), (70, 17, 36)])
def test_rope_is_a_complex_multiplication(kernel_config, interleaved, dim, pairs, offset):
    torch.manual_seed(0)
    x = torch.randn(4, 3, dim)
    inv_freq = torch.rand(pairs)
    positions = torch.tensor([0, 1, 77, 100_000], dtype=torch.int32)
    with guarded(kernel_config) as tape:
        cos_sin = ops.rope_angles(tape.copy(positions), tape.copy(inv_freq), 1.25)
        y = ops.rope(tape.copy(x), ops.Rotation(cos_sin, interleaved, offset))
    real = offset + torch.arange(pairs) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else pairs)
    expected = x.double()
    rotation = 1.25 * torch.exp(1j * (positions[:, None, None] * inv_freq).double())
    rotated = torch.complex(expected[..., real], expected[..., imaginary]) * rotation
    expected[..., real] = rotated.real
    expected[..., imaginary] = rotated.imag
    assert_close(y, expected)


@pytest.mark.parametrize("streams", [1, 4, 8])
def test_the_bandwidth_probe_reads_every_cache_line_once(kernel_config, streams):
    assert probes.read_memory(kernel_config, torch.ones(16 * 1009), streams, 2048) == 1009


def test_pointwise_functions(kernel_config):
    torch.manual_seed(0)
    x = 3 * torch.randn(4, 3, 1100)
    positions = torch.tensor([0, 6, 7, 900], dtype=torch.int32)
    exact = x[:, :, 5:].double()
    with guarded(kernel_config) as tape:
        strided = tape.copy(x)[:, :, 5:]
        assert_close(ops.soft_cap(strided, 2.5), 2.5 * torch.tanh(exact / 2.5))
        factors = 1 + 0.1 * torch.tensor([1, 1, 2, 113]).double().log()
        assert_close(ops.scale_by_position(strided, positions, 0.1, 8), exact * factors[:, None, None])
        assert torch.equal(ops.concat(strided, strided[:, :, :3]), torch.cat([strided, strided[:, :, :3]], dim=2))
        rounded = (strided * 64).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 64
        assert torch.equal(ops.fake_quantize_fp8(strided, 1 / 64), rounded)
