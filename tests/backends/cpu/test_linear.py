"""The matmul kernels against float64, at sizes that fill no vector, panel or tile."""

from dataclasses import replace

import pytest
import torch
from guarded import assert_close, compute_types_of, guarded
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu

from lamina import ops
from lamina.backends.cpu import probes
from lamina.ops.pointwise import ACTIVATIONS

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(tokens=st.integers(1, 30) | st.integers(1, 420), inputs=st.integers(1, 400), outputs=st.integers(1, 450))
def test_any_size(kernel_config, dtype, tokens, inputs, outputs):
    torch.manual_seed(0)
    x = torch.randn(tokens, inputs)
    weight = torch.randn(outputs, inputs).to(dtype)
    bias = torch.randn(outputs)
    residual = torch.randn(tokens, outputs)
    with guarded(kernel_config) as tape:
        y = ops.linear(tape.copy(x), tape.pack(weight), tape.copy(bias), residual=tape.copy(residual))
    assert_close(y, x.double() @ weight.double().T + bias + residual)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_a_wide_range(kernel_config, activation):
    x = torch.cat([torch.linspace(-12, 12, 997), torch.tensor([-1e4, -90, 90, 1e4, 0, 1e-20])])[:, None]
    with guarded(kernel_config) as tape:
        y = ops.linear(tape.copy(x), tape.pack(torch.ones(1, 1)), activation=activation)
    torch.testing.assert_close(y.double(), ACTIVATIONS[activation](x.double()), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("tokens", [1, 5, 50])
@pytest.mark.parametrize("width", [1, 16, 75])
def test_gated(kernel_config, tokens, width):
    torch.manual_seed(0)
    x = torch.randn(tokens, 133)
    gate_up = torch.randn(2 * width, 133).bfloat16()
    bias = torch.randn(2 * width)
    with guarded(kernel_config) as tape:
        y = ops.gated_linear(tape.copy(x), tape.pack(gate_up, gated=True), tape.copy(bias), ops.Gating("silu", width))
    gate, up = (x.double() @ gate_up.double().T + bias).chunk(2, dim=1)
    assert_close(y, silu(gate) * up)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_float32_matmuls_are_batch_invariant(kernel_config, dtype):
    torch.manual_seed(0)
    x = torch.randn(200, 301)
    with guarded(kernel_config) as tape:
        weight = tape.pack(torch.randn(70, 301).to(dtype))
        rows = [ops.linear(x[:tokens], weight)[0] for tokens in (1, 2, 3, 7, 13, 40, 200)]
    assert all(torch.equal(row, rows[0]) for row in rows)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embedding_reads_a_packed_table(kernel_config, dtype):
    torch.manual_seed(0)
    table = torch.randn(77, 37).to(dtype)
    ids = torch.tensor([0, 76, 31, 32, 5], dtype=torch.int32)
    with guarded(kernel_config) as tape:
        y = ops.embedding(tape.copy(ids), tape.pack(table), 1.5)
    assert_close(y, table.double()[ids] * 1.5)


@pytest.mark.parametrize("bad", [-1, 77])
def test_an_index_out_of_range_never_reaches_a_kernel(kernel_config, bad):
    with guarded(kernel_config) as tape, pytest.raises(ValueError, match="indices from 0 to 76"):
        ops.embedding(torch.tensor([bad], dtype=torch.int32), tape.pack(torch.ones(77, 4)))


@pytest.mark.parametrize("x", [torch.ones(2, 5), torch.ones(2, 4).double(), torch.ones(4, 2).T])
def test_a_wrong_tensor_never_reaches_a_kernel(kernel_config, x):
    with guarded(kernel_config) as tape, pytest.raises(ValueError, match="a native op needs"):
        ops.linear(x, tape.pack(torch.ones(3, 4)))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(13, 1, 1), (50, 333, 75), (401, 130, 33)])
def test_int16_matmuls_keep_their_stated_error_whatever_the_outliers(kernel_config, dtype, tokens, inputs, outputs):
    if "int16" not in compute_types_of(kernel_config):
        pytest.skip("this CPU lacks VNNI")
    torch.manual_seed(0)
    x = torch.randn(tokens, inputs) * torch.logspace(-12, 12, tokens)[:, None]
    weight = torch.randn(outputs, inputs)
    x[::2, 0] *= 1000
    x[1] = 0
    x[3] = 3 * weight[0]  # Parallel vectors give the largest sum.
    weight = weight.to(dtype)
    with guarded(replace(kernel_config, compute_type="int16")) as tape:
        y = ops.linear(tape.copy(x), tape.pack(weight))
        from_nan = ops.linear(x.index_fill(1, torch.tensor(0), torch.nan), tape.pack(weight))
    lengths = x.double().norm(dim=1)[:, None] * weight.double().norm(dim=1)
    assert ((y - x.double() @ weight.double().T).abs() <= 1e-4 * lengths).all()
    assert from_nan.isnan().all()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("factor", [2.0**10, 2.0**-10])
def test_int16_matmuls_do_not_mind_how_size_is_split_between_an_input_and_its_weights(kernel_config, dtype, factor):
    if "int16" not in compute_types_of(kernel_config):
        pytest.skip("this CPU lacks VNNI")
    torch.manual_seed(0)
    x = torch.randn(50, 333)
    weight = torch.randn(75, 333)
    x[:, [5, 332]] *= factor
    weight[:, [5, 332]] /= factor
    weight = weight.to(dtype)
    with guarded(replace(kernel_config, compute_type="int16")) as tape:
        y = ops.linear(tape.copy(x), tape.pack(weight))
    assert_close(y, x.double() @ weight.double().T, 3e-4)


@pytest.mark.parametrize("tokens", [16, 17, 31, 32, 33, 49, 200])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (160, 32), (333, 75)])
def test_amx_matmuls_are_nearly_as_exact_as_float32(kernel_config, tokens, inputs, outputs):
    if "amx" not in compute_types_of(kernel_config):
        pytest.skip("this ISA has no AMX")
    torch.manual_seed(0)
    x = torch.randn(tokens, inputs)
    weight = torch.randn(outputs, inputs).bfloat16()
    with guarded(replace(kernel_config, compute_type="amx")) as tape:
        y = ops.linear(tape.copy(x), tape.pack(weight))
    assert_close(y, x.double() @ weight.double().T, 2e-5)


def test_the_self_test_passes(kernel_config):
    for compute_type in probes.TRIALS.keys() & compute_types_of(kernel_config):
        assert probes.matmul_is_correct(replace(kernel_config, compute_type=compute_type))


@pytest.mark.parametrize("tokens", [1, 30])
def test_grouped(kernel_config, tokens):
    torch.manual_seed(0)
    x = torch.randn(tokens, 5, 150)
    matrices = torch.randn(5, 37, 141)
    with guarded(kernel_config) as tape:
        y = ops.grouped_linear(tape.copy(x)[:, :, :141], tape.pack(matrices.flatten(0, 1), num_matrices=5))
    assert_close(y, torch.einsum("tgi,goi->tgo", x[:, :, :141].double(), matrices.double()))


@pytest.mark.parametrize("tokens", [1, 9, 70])
@pytest.mark.parametrize(("local", "weights_on_input", "limit"), [(range(7), False, None), (range(2, 5), True, 0.5)])
def test_experts_read_only_those_chosen(kernel_config, tokens, local, weights_on_input, limit):
    torch.manual_seed(0)
    x = torch.randn(tokens, 45)
    gate_up = torch.randn(7, 2 * 19, 45)
    down = torch.randn(7, 45, 19)
    topk_ids = torch.rand(tokens, 6).argsort()[:, :3].int()
    topk_weights = torch.rand(tokens, 3)
    gate_up[6] = torch.nan  # Expert 6 is never chosen.
    down[6] = torch.nan
    bound = limit or torch.inf
    expected = x.double()
    for token in range(tokens):
        for expert, weight in zip(topk_ids[token].tolist(), topk_weights[token].tolist(), strict=True):
            if expert in local:
                on_input, on_output = (weight, 1) if weights_on_input else (1, weight)
                gate, up = (gate_up[expert].double() @ x[token].double() * on_input).chunk(2)
                intermediate = silu(gate.clamp(max=bound)) * up.clamp(-bound, bound)
                expected[token] += on_output * down[expert].double() @ intermediate
    with guarded(kernel_config) as tape:
        moe = ops.Experts(
            tape.pack(gate_up[local].flatten(0, 1), len(local), gated=True),
            tape.pack(down[local].flatten(0, 1), len(local)),
            ops.Gating("silu", 19, limit),
            local,
            weights_on_input,
        )
        assert_close(ops.experts(*map(tape.copy, (x, topk_ids, topk_weights)), moe, tape.copy(x)), expected)
