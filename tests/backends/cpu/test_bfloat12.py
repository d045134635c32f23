"""Compressed bfloat16 weights give the bits that uncompressed ones do."""

from dataclasses import replace

import pytest
import torch
from families import write_family
from guarded import compute_types_of, guarded
from support import core_of, random_prompts

import lamina
from lamina import ops

ALL_BFLOAT16 = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)


def with_exceptions(rows, columns, spacing=701):
    torch.manual_seed(0)
    matrix = torch.randn(rows, columns)
    special = matrix.view(-1)[::spacing]
    special *= torch.tensor([0, 1e-9, 1e6, 1e-39]).repeat(len(special))[: len(special)]
    matrix[-1, -3:] = 1e-12
    return matrix.bfloat16()


@pytest.mark.parametrize("shape", [(32, 128), (96, 1031), (160, 1026), (2047, 260)], ids=str)
def test_matmuls_and_embeddings_keep_every_bit(kernel_config, shape):
    matrix = with_exceptions(*shape)
    with guarded(kernel_config) as tape:
        plain, compressed = (tape.pack(matrix, compress=compress) for compress in (False, True))
        ids = torch.tensor([0, len(matrix) - 1, 17], dtype=torch.int32)
        assert torch.equal(ops.embedding(ids, compressed), matrix[ids].float())
    assert compressed.is_compressed
    assert compressed.nbytes < 0.76 * plain.nbytes
    for compute_type in compute_types_of(kernel_config):
        for tokens in (1, 2, 3, 8, 9, 33):
            x = torch.randn(tokens, shape[1])
            with guarded(replace(kernel_config, compute_type=compute_type)) as tape:
                assert torch.equal(ops.linear(tape.copy(x), compressed), ops.linear(x, plain))


def test_every_bit_pattern_comes_back(kernel_config):
    matrix = torch.ones(4096, 5000, dtype=torch.bfloat16)
    matrix.view(-1)[::307][: 2**16] = ALL_BFLOAT16
    with guarded(kernel_config) as tape:
        weight = tape.pack(matrix, compress=True)
    assert weight.is_compressed
    assert torch.equal(weight.unpack(slice(None)).codes.view(torch.int16), matrix.view(torch.int16))
    assert torch.equal(weight.unpack(torch.tensor([4000])).codes.view(torch.int16), matrix[[4000]].view(torch.int16))


def test_a_matrix_with_many_exceptions_stays_uncompressed(kernel_config):
    matrix = with_exceptions(64, 200, spacing=3)
    x = torch.randn(2, 200)
    with guarded(kernel_config) as tape:
        plain, weight = (tape.pack(matrix, compress=compress) for compress in (False, True))
        assert torch.equal(ops.linear(x, weight), ops.linear(x, plain))
    assert (weight.is_compressed, weight.nbytes) == (False, plain.nbytes)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_model_keeps_its_logits(tmp_path, model_type):
    write_family(tmp_path, model_type, hidden_size=192, intermediate_size=160, head_dim=32, vocab_size=288)
    engines = [lamina.load(tmp_path, dtype="bfloat16", compress_weights=compress) for compress in (False, True)]
    options = {"max_new_tokens": 4, "output_logits": True}
    for plain, compressed in zip(
        *(engine.generate(random_prompts(40, 3), **options) for engine in engines), strict=True
    ):
        assert torch.equal(plain.logits, compressed.logits)
    plain_bytes, compressed_bytes = (core_of(engine).loaded.weight_store.nbytes for engine in engines)
    assert compressed_bytes < 0.8 * plain_bytes


@pytest.mark.parametrize("settings", [{"dtype": "float16"}, {"dtype": "bfloat16", "mode": "eager"}], ids=str)
def test_asking_for_it_where_it_cannot_apply_gets_a_notice(llama, caplog, settings):
    lamina.load(llama.folder, compress_weights=True, **settings)
    assert "compress_weights has no effect" in caplog.text
