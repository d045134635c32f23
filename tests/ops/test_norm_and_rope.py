import pytest
import torch
from guarded import assert_close, guarded

from lamina import ops
from lamina.ops import probes


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("shape", [(1, 3), (5, 37), (2, 3, 16), (7, 1000)])
def test_norm(kernels, centred, shape):
    torch.manual_seed(0)
    x, residual, (weight, bias) = torch.randn(shape) + 3, torch.randn(shape), torch.randn(2, shape[-1])
    with guarded(kernels) as tape:
        y = ops.norm(*map(tape.copy, (x, weight, bias)), 1e-3, centred, tape.copy(residual))
    normalise = torch.nn.functional.layer_norm if centred else torch.nn.functional.rms_norm
    assert_close(y, normalise(x.double(), shape[-1:], eps=1e-3) * weight + bias + residual)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "pairs", "offset"), [(2, 1, 0), (10, 5, 0), (70, 17, 0), (70, 17, 36)])
def test_rope_is_a_complex_product(kernels, interleaved, dim, pairs, offset):
    torch.manual_seed(0)
    x, frequencies = torch.randn(4, 3, dim), torch.rand(pairs)
    positions = torch.tensor([0, 1, 77, 100_000], dtype=torch.int32)
    with guarded(kernels) as tape:
        angles = ops.rope_angles(tape.copy(positions), tape.copy(frequencies), 1.25)
        y = ops.rope(tape.copy(x), ops.Rotation(angles, interleaved, offset))
    real = offset + torch.arange(pairs) * (2 if interleaved else 1)
    imaginary, expected = real + (1 if interleaved else pairs), x.double()
    turn = 1.25 * torch.exp(1j * (positions[:, None, None] * frequencies).double())
    turned = torch.complex(expected[..., real], expected[..., imaginary]) * turn
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    assert_close(y, expected)


@pytest.mark.parametrize("streams", [1, 4, 8])
def test_the_bandwidth_probe_reads_every_line_once(kernels, streams):
    assert probes.read_memory(kernels, torch.ones(16 * 1009), streams, 2048) == 1009


def test_pointwise_functions(kernels):
    torch.manual_seed(0)
    x, positions = 3 * torch.randn(4, 3, 1100), torch.tensor([0, 6, 7, 900], dtype=torch.int32)
    with guarded(kernels) as tape:
        part, exact = tape.copy(x)[:, :, 5:], x[:, :, 5:].double()
        assert_close(ops.soft_cap(part, 2.5), 2.5 * torch.tanh(exact / 2.5))
        growth = 1 + 0.1 * torch.tensor([1, 1, 2, 113]).double().log()
        assert_close(ops.grow_by_position(part, positions, 0.1, 8), exact * growth[:, None, None])
        assert torch.equal(ops.concat(part, part[:, :, :3]), torch.cat([part, part[:, :, :3]], dim=2))
        rounded = (part * 64).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 64
        assert torch.equal(ops.round_to_fp8(part, 1 / 64), rounded)
