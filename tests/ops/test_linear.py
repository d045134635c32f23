"""The matrix kernels against float64, at sizes that fill no vector, panel or tile."""

from dataclasses import replace

import pytest
import torch
from guarded import assert_close, dots_of, guarded
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from lamina import ops
from lamina.checkpoint.lazy import LazyTensor, gated, in_whole_panels, stacked
from lamina.ops import probes
from lamina.ops.linear import ACTIVATIONS
from lamina.ops.matrix import PANEL

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def guarded_matrix(tape, weight):
    matrix = ops.PackedWeight.of(weight)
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
    weight, bias = (
        gated(LazyTensor.of(gate), LazyTensor.of(up)).whole(),
        gated(*map(LazyTensor.of, biases)).whole()[:, 0],
    )
    with guarded(kernels) as tape:
        y = ops.gated_linear(tape.copy(x), guarded_matrix(tape, weight), tape.copy(bias), ops.Gating("silu", width))
    gates, ups = (x.double() @ w.double().T + b[:, 0] for w, b in zip((gate, up), biases, strict=True))
    assert_close(y, torch.nn.functional.silu(gates) * ups)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_is_the_same_in_any_batch(kernels, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(200, 301), ops.PackedWeight.of(torch.randn(70, 301).to(dtype))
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
        ops.embedding(torch.tensor([bad], dtype=torch.int32), ops.PackedWeight.of(torch.ones(77, 4)))


@pytest.mark.parametrize("x", [torch.ones(2, 5), torch.ones(2, 4).double(), torch.ones(4, 2).T])
def test_a_wrong_tensor_never_reaches_a_kernel(kernels, x):
    with guarded(kernels), pytest.raises(ValueError, match="a native op needs"):
        ops.linear(x, ops.PackedWeight.of(torch.ones(3, 4)))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(13, 1, 1), (50, 333, 75), (401, 130, 33)])
def test_integer_products_keep_their_stated_error_whatever_the_outliers(kernels, dtype, tokens, inputs, outputs):
    if "int16" not in dots_of(kernels):
        pytest.skip("this CPU lacks VNNI")
    torch.manual_seed(0)
    x, weight = torch.randn(tokens, inputs) * torch.logspace(-12, 12, tokens)[:, None], torch.randn(outputs, inputs)
    x[::2, 0] *= 1000
    x[1], x[3], weight = 0, 3 * weight[0], weight.to(dtype)  # Parallel vectors give the largest sum.
    with guarded(replace(kernels, dot="int16")) as tape:
        y = ops.linear(tape.copy(x), guarded_matrix(tape, weight))
        broken = ops.linear(x.index_fill(1, torch.tensor(0), torch.nan), guarded_matrix(tape, weight))
    lengths = x.double().norm(dim=1)[:, None] * weight.double().norm(dim=1)
    assert ((y - x.double() @ weight.double().T).abs() <= 1e-4 * lengths).all()
    assert broken.isnan().all()


@pytest.mark.parametrize("tokens", [16, 17, 31, 32, 33, 49, 200])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (160, 32), (333, 75)])
def test_tiles_round_next_to_nothing(kernels, tokens, inputs, outputs):
    if "amx" not in dots_of(kernels):
        pytest.skip("this level has no AMX")
    torch.manual_seed(0)
    x, weight = torch.randn(tokens, inputs), torch.randn(outputs, inputs).bfloat16()
    with guarded(replace(kernels, dot="amx")) as tape:
        y = ops.linear(tape.copy(x), guarded_matrix(tape, weight))
    assert_close(y, x.double() @ weight.double().T, 2e-5)


def test_the_trial_product_passes_for_every_dot(kernels):
    assert all(probes.multiplies_rightly(replace(kernels, dot=dot)) for dot in dots_of(kernels))


@pytest.mark.parametrize("tokens", [1, 30])
def test_grouped(kernels, tokens):
    torch.manual_seed(0)
    x, weights = torch.randn(tokens, 5, 150), torch.randn(5, 37, 141)
    matrix = stacked(*(in_whole_panels(LazyTensor.of(weight)) for weight in weights)).whole()
    with guarded(kernels) as tape:
        y = ops.grouped_linear(tape.copy(x)[:, :, :141], guarded_matrix(tape, matrix), 37)
    assert_close(y, torch.einsum("tgi,goi->tgo", x[:, :, :141].double(), weights.double()))


@pytest.mark.parametrize("tokens", [1, 9, 70])
@pytest.mark.parametrize(("held", "weigh_input", "limit"), [(range(7), False, None), (range(2, 5), True, 0.5)])
def test_experts_read_only_those_chosen(kernels, tokens, held, weigh_input, limit):
    torch.manual_seed(0)
    x, (gate, up), down = torch.randn(tokens, 45), torch.randn(2, 7, 19, 45), torch.randn(7, 45, 19)
    choices, weights = torch.rand(tokens, 6).argsort()[:, :3].int(), torch.rand(tokens, 3)
    expected = x.double()
    for token, slot in torch.cartesian_prod(torch.arange(tokens), torch.arange(3)).tolist():
        if (e := int(choices[token, slot])) in held:
            inner, outer = (weights[token, slot], 1) if weigh_input else (1, weights[token, slot])
            g, u, cap = (
                gate[e].double() @ x[token].double() * inner,
                up[e].double() @ x[token].double() * inner,
                limit or 1e9,
            )
            expected[token] += (
                outer * down[e].double() @ (torch.nn.functional.silu(g.clamp(max=cap)) * u.clamp(-cap, cap))
            )
    gate[6] = down[6] = torch.nan  # Never chosen.
    with guarded(kernels) as tape:
        tall_up = stacked(*(gated(LazyTensor.of(gate[e]), LazyTensor.of(up[e])) for e in held)).whole()
        tall_down = stacked(*(in_whole_panels(LazyTensor.of(down[e])) for e in held)).whole()
        matrices = guarded_matrix(tape, tall_up), guarded_matrix(tape, tall_down)
        bank = ops.Experts(*matrices, ops.Gating("silu", 19, limit), held, weigh_input)
        assert_close(ops.experts(*map(tape.copy, (x, choices, weights)), bank, tape.copy(x)), expected)
