"""The kernels of every grouped format, on each ISA, against float64."""

from dataclasses import replace

import pytest
import torch
from guarded import assert_close, guarded
from quantized import GROUPED_SCHEMES, random_codes

from lamina import ops
from lamina.checkpoint.joining import concat_rows

SCHEMES = pytest.mark.parametrize("scheme", GROUPED_SCHEMES.values(), ids=list(GROUPED_SCHEMES))


def exact_in_int8(tokens, columns):
    """So that only a fault shows."""
    x = (40 * torch.randn(tokens, columns)).round().clamp(-127, 127)
    return x.index_fill(1, torch.arange(0, columns, 16), 127) / 64


@SCHEMES
@pytest.mark.parametrize("shape", [(1, 1), (75, 131), (64, 384)], ids=str)
def test_matmuls_and_embeddings_agree_with_float64(kernel_config, scheme, shape):
    torch.manual_seed(0)
    source = random_codes(scheme, *shape)
    expected = source.read_floats().double()
    with guarded(kernel_config) as tape:
        weight = tape.pack(source)
        assert_close(ops.embedding(torch.arange(shape[0], dtype=torch.int32), weight), expected, 1e-6)
    assert torch.equal(weight.dequantize().double(), expected)
    for compute_type in ("float32", "int8"):
        for tokens in (1, 2, 4, 5, 12, 13, 29):
            x = exact_in_int8(tokens, shape[1])
            with guarded(replace(kernel_config, compute_type=compute_type)) as tape:
                y = ops.linear(tape.copy(x), weight)
            assert_close(y, x.double() @ expected.T, 1e-4)


@SCHEMES
@pytest.mark.parametrize("tokens", [2, 14])
def test_the_largest_codes_and_inputs_overflow_nothing(kernel_config, scheme, tokens):
    source = random_codes(scheme, 256, 128)
    stored = source.read(0, 256)
    every_code = (torch.arange(256) % 2**scheme.bits).to(torch.uint8)[:, None].expand(256, 128)
    stored = replace(stored, codes=scheme.pack_codes(every_code.contiguous()))
    x = torch.tensor([[1.0], [-1.0]]).repeat(tokens // 2, 128)
    with guarded(replace(kernel_config, compute_type="int8")) as tape:
        weight = tape.pack(replace(source, read_stored=lambda start, stop: stored.map_rows(lambda p: p[start:stop])))
        assert_close(ops.linear(tape.copy(x), weight), x.double() @ stored.dequantize().double().T, 1e-4)


@SCHEMES
@pytest.mark.parametrize("compute_type", ["float32", "int8"])
def test_rows_get_the_bits_that_they_get_alone(kernel_config, scheme, compute_type):
    x = torch.randn(19, 160, generator=torch.Generator().manual_seed(0))
    with guarded(replace(kernel_config, compute_type=compute_type, batch_invariant=True)) as tape:
        weight = tape.pack(random_codes(scheme, 40, 160))
        assert torch.equal(ops.linear(x, weight), torch.cat([ops.linear(row[None], weight) for row in x]))


@pytest.mark.parametrize(("compute_type", "tolerance"), [("float32", 1e-5), ("int8", 0.02)])
@pytest.mark.parametrize("name", ["gptq", "gptq-8"])
@pytest.mark.parametrize("tokens", [1, 15])
def test_each_matrix_has_an_order_of_its_own_and_may_be_a_share(kernel_config, name, tokens, compute_type, tolerance):
    torch.manual_seed(0)
    scheme = GROUPED_SCHEMES[name]
    wholes = [random_codes(scheme, 37, 384, seed).in_activation_order(torch.randperm(384) // 128) for seed in range(3)]
    matrices = torch.stack([whole.read_floats()[:, 100:291] for whole in wholes]).double()
    x = torch.randn(tokens, 3, 191)
    with guarded(replace(kernel_config, compute_type=compute_type)) as tape:
        weight = tape.pack(concat_rows(*(whole.slice_columns(range(100, 291)) for whole in wholes)), num_matrices=3)
        y = ops.grouped_linear(tape.copy(x), weight)
    assert torch.equal(weight.dequantize().double(), matrices.flatten(0, 1))
    assert_close(y, torch.einsum("tmi,moi->tmo", x.double(), matrices), tolerance)
