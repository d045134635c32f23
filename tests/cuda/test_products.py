"""The GPU's own forms of the products, against float64."""

import pytest
import torch
from support import relative_error

from lamina import ops
from lamina.ops.card import GROUPED_MM_GENERATIONS
from lamina.ops.fp8_rows import Fp8Rows
from lamina.ops.grouped import grouped_experts

pytestmark = pytest.mark.usefixtures("card")


def placed(matrix, weight):
    matrix.place(torch.empty(matrix.nbytes, dtype=torch.uint8, device="cuda"))
    matrix.write(0, weight)
    return matrix


@pytest.mark.parametrize("tokens", [1, 2, 7, 40])
@pytest.mark.parametrize("held", [range(8), range(2, 5)], ids=["all", "some"])
@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)], ids=str)
def test_experts_in_groups(tokens, held, skewed, dtype, tolerance):
    torch.manual_seed(tokens)
    up, down = torch.randn(8, 32, 32).to(dtype) / 6, torch.randn(8, 32, 16).to(dtype) / 4
    x, weights, gating = torch.randn(tokens, 32), torch.rand(tokens, 3), ops.Gating("silu", 16)
    choices = (torch.rand(tokens, 8) + skewed * torch.arange(8) / 3).argsort()[:, :3]
    middle = gating(torch.einsum("ti,tkoi->tko", x.double(), up[choices].double()))
    gains = weights * (choices >= held.start) * (choices < held.stop)
    expected = x + torch.einsum("tki,tkoi,tk->to", middle, down[choices].double(), gains.double())

    own = [w[held.start : held.stop].flatten(0, 1) for w in (up, down)]
    bank = ops.Experts(*(placed(ops.PackedWeight(*w.shape, dtype, packed=False), w) for w in own), gating, held)
    x, choices, weights = (tensor.to("cuda") for tensor in (x, choices.int(), weights))
    for fused in {False, torch.cuda.get_device_capability(x.device)[0] in GROUPED_MM_GENERATIONS}:
        actual = grouped_experts(x, choices, weights, bank, x, dtype=dtype, has_grouped_mm=fused)
        assert relative_error(actual.cpu(), expected) < tolerance


@pytest.mark.parametrize("input_scale", [None, 0.25])
def test_fp8_products_of_values_that_fp8_holds(input_scale):
    if torch.cuda.get_device_capability("cuda") < (8, 9):
        pytest.skip("this card has no fp8")
    torch.manual_seed(0)
    weight, x = (torch.randint(-7, 8, (rows, 37)).float() for rows in (21, 5))
    weight[:, 0] = x[:, 0] = 7
    weight *= torch.rand(21, 1)
    matrix = placed(Fp8Rows(21, 37), weight)
    matrix.input_scale = input_scale
    assert relative_error(matrix.read(0, 21).cpu(), weight) < 1e-6
    assert relative_error(matrix.scaled_product(x.to("cuda")).cpu(), x.double() @ weight.double().T) < 1e-3
