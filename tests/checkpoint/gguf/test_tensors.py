"""ggml's types, against the gguf package, alone and in whole models."""

import gguf
import numpy as np
import pytest
import torch
from families import check_family
from hypothesis import given
from hypothesis import strategies as st
from quantized import EVEN_SIZES, MAKERS, as_in_q4_k_m, write_delta_net_gguf, write_gguf
from safetensors.torch import load_file
from support import (
    EXACT,
    QUICK,
    TOLERANCE,
    assert_matches,
    formats_of,
    oracle_logits,
    random_model,
    random_prompts,
    relative_error,
)

import lamina
from lamina.checkpoint.gguf.blocks import BLOCK_TYPES

SIZES = EVEN_SIZES | {"hidden_size": 256, "num_attention_heads": 8}


def test_the_types_with_kernels():
    assert " ".join(sorted(BLOCK_TYPES)) == "IQ4_NL IQ4_XS MXFP4 Q4_0 Q4_1 Q4_K Q5_0 Q5_1 Q5_K Q6_K Q8_0"


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_llama_cpps_own_blocks_are_near_the_weights_that_it_was_given(kind):
    blocks = load_file(MAKERS / "blocks.safetensors")
    values = BLOCK_TYPES[kind].read(blocks[kind], 256).dequantize()
    assert (values - blocks["weights"]).norm() < 2 ** (1 - BLOCK_TYPES[kind].scheme.bits) * blocks["weights"].norm()


@pytest.mark.parametrize("kind", BLOCK_TYPES)
@given(seed=st.integers(0, 2**31), rows=st.integers(1, 3), blocks=st.integers(1, 3))
def test_any_bytes_mean_what_the_gguf_package_says(kind, seed, rows, blocks):
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = np.random.RandomState(seed).randint(256, size=(rows, blocks * size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
    actual = BLOCK_TYPES[kind].read(torch.from_numpy(data), blocks * weights).dequantize()
    is_usual = expected.abs() < 1e30
    torch.testing.assert_close(actual[is_usual], expected[is_usual], rtol=0, atol=1e-36)


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, "F16", "BF16"])
def test_a_model_in_each_type(tmp_path, caplog, kind):
    oracle = random_model("llama", **SIZES | {"num_hidden_layers": 1})
    write_gguf(tmp_path / "model.gguf", oracle, lambda name: kind)
    [tokens] = random_prompts(14)
    assert_matches(lamina.load(tmp_path / "model.gguf", **EXACT), oracle, [tokens], max_new_tokens=3)
    engine = lamina.load(tmp_path / "model.gguf", compress_weights=False)
    expected = oracle_logits(oracle, tokens)
    assert (engine.logits(tokens) - expected).norm() < 0.05 * expected.norm()  # with activations in int8
    assert engine.stats.weight_bytes < 1.15 * (tmp_path / "model.gguf").stat().st_size
    assert not caplog.text


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_types_are_mixed_and_the_file_is_split(tmp_path, caplog, model_type):
    oracle = random_model(model_type, **SIZES)
    write_gguf(tmp_path / "model.gguf", oracle, as_in_q4_k_m, split_max_tensors=9)
    first, *_, last = sorted(tmp_path.glob("model-*-of-*.gguf"))
    check_family(first, oracle, chunks=())
    formats = formats_of(lamina.load(last))
    assert [formats[f"layers.1.self_attn.{name}_proj"] for name in "qkv"] == ["int4", "int4", "int6"]
    assert not caplog.text
    last.unlink()
    with pytest.raises(lamina.LaminaError, match=f"{last} is missing"):
        lamina.load(first)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q6_K"])
def test_reordered_value_heads_keep_their_codes(tmp_path, caplog, kind):
    """test_makers.py holds the order of a file of floats against transformers."""
    write_delta_net_gguf(tmp_path / "codes.gguf", kind)
    write_delta_net_gguf(tmp_path / "floats.gguf", kind, dequantize=True)
    [tokens] = random_prompts(14)
    expected = lamina.load(tmp_path / "floats.gguf", **EXACT).logits(tokens)
    assert relative_error(lamina.load(tmp_path / "codes.gguf", **EXACT).logits(tokens), expected) <= TOLERANCE
    engine = lamina.load(tmp_path / "codes.gguf")
    assert (engine.logits(tokens) - expected).norm() < 0.05 * expected.norm()  # with activations in int8
    assert formats_of(engine)["layers.0.linear_attn.out_proj"].startswith("int")
    assert not caplog.text


def test_each_float_matrix_keeps_its_own_dtype(tmp_path):
    write_gguf(tmp_path / "model.gguf", random_model("llama", **SIZES), lambda name: "F16" if "ffn" in name else "BF16")
    formats = formats_of(lamina.load(tmp_path / "model.gguf"))
    assert (formats["layers.0.mlp.up_proj"], formats["layers.0.self_attn.o_proj"]) == ("float16", "bfloat16")


def test_a_gate_and_an_up_projection_in_different_types_are_widened_exactly(tmp_path, caplog):
    oracle = random_model("llama", **SIZES)
    write_gguf(tmp_path / "model.gguf", oracle, lambda name: "Q5_K" if "ffn_up" in name else "Q4_0")
    assert_matches(lamina.load(tmp_path / "model.gguf", **EXACT), oracle, random_prompts(9))
    assert "gate_proj and up_proj: stored as int5" in caplog.text


def test_other_types_load_wider_with_a_notice(tmp_path, caplog):
    oracle = random_model("llama", **SIZES)
    write_gguf(tmp_path / "model.gguf", oracle, lambda name: "Q2_K" if "attn" in name else "Q3_K")
    assert_matches(lamina.load(tmp_path / "model.gguf", **EXACT), oracle, random_prompts(9))
    engine = lamina.load(tmp_path / "model.gguf")
    assert set(formats_of(engine).values()) == {"int8"}
    assert "16 tensors in Q3_K, Q2_K, for which there is no kernel" in caplog.text
    assert "as int8: 0.9 MB in place of 0.3 MB" in caplog.text


def test_plan_layers_and_bench_take_a_gguf(cli, tmp_path):
    write_gguf(tmp_path / "model.gguf", random_model("mixtral", **SIZES), as_in_q4_k_m)
    [planned] = cli("plan", "model.gguf", "--bandwidth", 10, "--flops", 100, saved=True)["cells"]
    assert planned["metrics"]["weight_bytes"] == lamina.load("model.gguf").stats.weight_bytes
    cli("layers", "--model", "model.gguf", "--layer-indices", 1, "--run-type", "GEN", "--run-times", 2)
    cli("bench", "model.gguf", "--num-layers", 1, *QUICK)
