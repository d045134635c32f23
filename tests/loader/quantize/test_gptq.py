"""Error-compensated rounding, against the paper's recurrence in float64."""

import pytest
import torch

from lamina.loader.quantize.gptq import DAMPING, Hessian, gram
from lamina.loader.quantize.grids import Grids


@pytest.fixture
def x():
    """Inputs that are correlated, and differ in size."""
    torch.manual_seed(0)
    return torch.randn(900, 160) @ (torch.randn(160, 160) * torch.logspace(0, -2, 160)[:, None]) * torch.rand(160)


def damped(x):
    products = x.double().T @ x.double()
    return products + DAMPING * products.diagonal().mean() * torch.eye(len(products))


def test_the_gram_matrix_and_its_solutions(x, monkeypatch):
    monkeypatch.setattr("lamina.loader.quantize.gptq.GRAM_BLOCK", 48)
    rows = torch.randn(7, 160)
    solved = Hessian(gram(x), "m").solve(rows)
    torch.testing.assert_close(solved.double() @ damped(x), rows.double(), rtol=0, atol=1e-3)


def test_each_column_makes_up_for_those_before_it_as_in_the_paper(x):
    weight = torch.randn(40, 160)
    rounded = Hessian(gram(x), "m").round(weight, Grids.named("int4", torch.float16).usual)
    scales, zeros = (part.double().repeat_interleave(32, 1) for part in (rounded.scales, rounded.zeros))
    inverse = damped(x).inverse()
    expected = weight.double()
    for column in damped(x).diagonal().argsort(descending=True):
        code = (expected[:, column] / scales[:, column] + zeros[:, column]).round().clamp(0, 15)
        error = expected[:, column] - (code - zeros[:, column]) * scales[:, column]
        expected -= torch.outer(error / inverse[column, column], inverse[column])
        inverse -= torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    agrees = ((rounded.dequantize() - expected).abs() < 1e-5).all(1)
    assert agrees.float().mean() > 0.9  # One tie that falls the other way changes the rest of its row.


@pytest.mark.parametrize("name", ["int4", "nvfp4", "int8", "fp8"])
def test_the_outputs_are_nearer_than_with_plain_rounding(x, name):
    weight = torch.randn(40, 160)
    grid = Grids.named(name, torch.bfloat16).usual
    plain, compensated = grid.fit(weight, torch.ones(160)), Hessian(gram(x), "m").round(weight, grid)
    assert (x @ (compensated.dequantize() - weight).T).norm() < 0.7 * (x @ (plain.dequantize() - weight).T).norm()
