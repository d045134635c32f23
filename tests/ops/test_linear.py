"""The matrix kernels against float64, at sizes that fill no vector, panel or tile."""

import pytest
import torch
from guarded import assert_close, guarded
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from lamina import ops
from lamina.checkpoint.rows import Rows, gated
from lamina.ops.linear import ACTIVATIONS
from lamina.ops.matrix import PANEL

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def guarded_matrix(tape, weight):
    matrix = ops.Matrix.of(weight)
    matrix.data = tape.copy(matrix.data)
    return matrix


def padded(bias):
    return pad(bias, (0, -len(bias) % PANEL))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(tokens=st.integers(1, 30) | st.integers(1, 420), inputs=st.integers(1, 400), outputs=st.integers(1, 450))
def test_any_size(kernels, dtype, tokens, inputs, outputs):
    torch.manual_seed(0)
    x, weight = torch.randn(tokens, inputs), torch.randn(outputs, inputs).to(dtype)
    bias, residual = torch.randn(outputs), torch.randn(tokens, outputs)
    with guarded(kernels) as tape:
        y = ops.linear(
            tape.copy(x), guarded_matrix(tape, weight), tape.copy(padded(bias)), residual=tape.copy(residual)
        )
    assert_close(y, x.double() @ weight.double().T + bias + residual)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_a_wide_range(kernels, activation):
    x = torch.cat([torch.linspace(-12, 12, 997), torch.tensor([-1e4, -90, 90, 1e4, 0, 1e-20])])[:, None]
    with guarded(kernels) as tape:
        y = ops.linear(tape.copy(x), guarded_matrix(tape, torch.ones(1, 1)), activation=activation)
    torch.testing.assert_close(y.double(), ACTIVATIONS[activation](x.double()), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("tokens", [1, 5, 50])
@pytest.mark.parametrize("width", [1, 16, 75])
def test_gated(kernels, tokens, width):
    torch.manual_seed(0)
    x, (gate, up), biases = torch.randn(tokens, 133), torch.randn(2, width, 133).bfloat16(), torch.randn(2, width, 1)
    weight, bias = gated(Rows.of(gate), Rows.of(up)).whole(), gated(*map(Rows.of, biases)).whole()[:, 0]
    with guarded(kernels) as tape:
        y = ops.gated_linear(tape.copy(x), guarded_matrix(tape, weight), tape.copy(bias), ops.Gating("silu", width))
    gates, ups = (x.double() @ w.double().T + b[:, 0] for w, b in zip((gate, up), biases, strict=True))
    assert_close(y, torch.nn.functional.silu(gates) * ups)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_is_the_same_in_any_batch(kernels, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(200, 301), ops.Matrix.of(torch.randn(70, 301).to(dtype))
    with guarded(kernels):
        rows = [ops.linear(x[:tokens], weight)[0] for tokens in (1, 2, 3, 7, 13, 40, 200)]
    assert all(torch.equal(row, rows[0]) for row in rows)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embedding_reads_a_packed_table(kernels, dtype):
    torch.manual_seed(0)
    table, ids = torch.randn(77, 37).to(dtype), torch.tensor([0, 76, 31, 32, 5], dtype=torch.int32)
    with guarded(kernels) as tape:
        y = ops.embedding(tape.copy(ids), guarded_matrix(tape, table), 1.5)
    assert_close(y, table.double()[ids] * 1.5)


@pytest.mark.parametrize("bad", [-1, 77])
def test_an_index_out_of_range_never_reaches_a_kernel(kernels, bad):
    with guarded(kernels), pytest.raises(ValueError, match="indices from 0 to 76"):
        ops.embedding(torch.tensor([bad], dtype=torch.int32), ops.Matrix.of(torch.ones(77, 4)))


@pytest.mark.parametrize("x", [torch.ones(2, 5), torch.ones(2, 4).double(), torch.ones(4, 2).T])
def test_a_wrong_tensor_never_reaches_a_kernel(kernels, x):
    with guarded(kernels), pytest.raises(ValueError, match="a native op needs"):
        ops.linear(x, ops.Matrix.of(torch.ones(3, 4)))
