"""The GPU's grouped and fp8 matmuls, against float64."""

from dataclasses import replace

import pytest
import torch
from support import relative_error
from torch.nn.functional import silu

from lamina import ops
from lamina.backends import create_backend
from lamina.backends.cuda.fp8 import Fp8Weight
from lamina.checkpoint.lazy import LazyTensor
from lamina.config import Settings
from lamina.ops.weight import WeightSpec

WITHOUT_GROUPED_MM = (8, 0)  # a compute capability


@pytest.fixture
def backend(gpu):
    if gpu == "triton":
        pytest.skip("these are PyTorch's")
    return create_backend(Settings(device="cuda")).clone(strict=True)


def pack(backend, matrix, num_matrices=1, gated=False):
    spec = WeightSpec(matrix.scheme, matrix.rows // num_matrices, matrix.columns, num_matrices, gated)
    weight = backend.create_weight(spec)
    weight.load(backend.allocate_weights(weight.nbytes), matrix.read)
    return weight


@pytest.mark.parametrize("tokens", [1, 2, 7, 40])
@pytest.mark.parametrize("local", [range(8), range(2, 5)], ids=["all", "some"])
@pytest.mark.parametrize("skew", [0, 1 / 3], ids=["even", "skewed"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)], ids=str)
def test_grouped_experts(backend, tokens, local, skew, dtype, tolerance):
    torch.manual_seed(tokens)
    gate_up = torch.randn(8, 32, 32).to(dtype) / 6
    down = torch.randn(8, 32, 16).to(dtype) / 4
    x = torch.randn(tokens, 32)
    topk_weights = torch.rand(tokens, 3)
    topk_ids = (torch.rand(tokens, 8) + skew * torch.arange(8)).argsort()[:, :3]
    gate, up = torch.einsum("ti,tkoi->tko", x.double(), gate_up[topk_ids].double()).chunk(2, dim=2)
    local_weights = torch.where((topk_ids >= local.start) & (topk_ids < local.stop), topk_weights, 0)
    expected = x + torch.einsum("tki,tkoi,tk->to", silu(gate) * up, down[topk_ids].double(), local_weights.double())

    moe = ops.Experts(
        pack(backend, LazyTensor.of(gate_up[local].flatten(0, 1)), len(local), gated=True),
        pack(backend, LazyTensor.of(down[local].flatten(0, 1)), len(local)),
        ops.Gating("silu", 16),
        local,
    )
    x, topk_ids, topk_weights = (tensor.to(backend.device) for tensor in (x, topk_ids.int(), topk_weights))
    for capability in {WITHOUT_GROUPED_MM, backend.gpu.capability}:
        variant = backend.clone(gpu=replace(backend.gpu, capability=capability), weight_dtype=dtype)
        actual = variant.call(ops.experts, x, topk_ids, topk_weights, moe, x)
        assert relative_error(actual.cpu(), expected) < tolerance


@pytest.mark.parametrize("input_scale", [None, 0.25])
def test_fp8_matmuls_of_values_that_fp8_holds(backend, input_scale):
    if not backend.has_fp8:
        pytest.skip("this GPU has no fp8")
    torch.manual_seed(0)
    matrix = torch.randint(-7, 8, (21, 37)).float()
    x = torch.randint(-7, 8, (5, 37)).float()
    matrix[:, 0] = 7  # An amax of 7 makes each row's scale a power of two.
    x[:, 0] = 7
    matrix *= torch.rand(21, 1)
    weight = pack(backend, LazyTensor.of(matrix).to(backend.weight_scheme("fp8")))
    weight.input_scale = input_scale
    assert isinstance(weight, Fp8Weight)
    assert relative_error(weight.dequantize().cpu(), matrix) < 1e-6
    y = backend.call(ops.matmul, x.to(backend.device), weight)
    assert relative_error(y.cpu(), x.double() @ matrix.double().T) < 1e-3
