"""Quantized weights and caches in whole models."""

import shutil
from functools import partial

import pytest
import torch
from families import DISTINCT, TINY, edit_config, write_family
from safetensors.torch import load_file, save_file
from support import (
    EXACT,
    MODES,
    ODD_SIZES,
    assert_matches,
    core_of,
    formats_of,
    oracle_logits,
    random_prompts,
    relative_error,
    write_checkpoint,
)

import lamina
from lamina.backends.cpu import native
from lamina.bench.describe import main_compute_type

FP8 = torch.float8_e4m3fn


def rounded_to_bfloat16(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


@pytest.mark.parametrize("model_type", [*TINY])
@pytest.mark.parametrize("quant", ["int8", "fp8", "nvfp4", "int4"])
def test_the_kernels_match_the_references_and_stay_near_the_original(tmp_path, model_type, quant):
    oracle, [tokens] = write_family(tmp_path, model_type), random_prompts(12)
    own, eager = (lamina.load(tmp_path, quant=quant, mode=mode, **EXACT).logits(tokens) for mode in MODES)
    assert relative_error(own, eager) < 2e-4
    errors = (own - oracle_logits(oracle, tokens)).norm(dim=1) / own.norm(dim=1)  # Large where an expert changed.
    assert 0 < errors.quantile(0.25) < {"int8": 0.05, "fp8": 0.2, "nvfp4": 0.6, "int4": 0.6}[quant]


@pytest.mark.parametrize("quant", [None, "int8", "fp8", "nvfp4", "int4"])
def test_int16_matmuls_stay_near_the_references(llama, monkeypatch, quant):
    if "int16" not in native.lib.compute_types(native.supported_isas()[0]):
        pytest.skip("this CPU has no fast int16")
    monkeypatch.setenv("LAMINA_DOT", "int16")
    [tokens], formats = random_prompts(50), {"quant": quant, "dtype": "bfloat16"}
    kernels, eager = (lamina.load(llama.folder, mode=mode, **formats).logits(tokens) for mode in MODES)
    assert relative_error(kernels, eager) < 5e-3


@pytest.mark.parametrize("model_type", DISTINCT)
@pytest.mark.parametrize("quant", [None, "int8", "nvfp4", "int4"])
def test_the_default_arithmetic_on_every_family(tmp_path, model_type, quant):
    oracle, prompts = rounded_to_bfloat16(write_family(tmp_path, model_type)), random_prompts(40, 3)
    oracle.save_pretrained(tmp_path)
    engine = lamina.load(tmp_path, quant=quant, dtype="bfloat16")
    completions = engine.generate(prompts, max_new_tokens=9, ignore_eos=True, output_logits=True)

    def median_error(logits_of):
        """The median leaves out the steps at which another expert was chosen."""
        errors = []
        for prompt, done in zip(prompts, completions, strict=True):
            expected = logits_of(prompt + done.token_ids[:-1])[len(prompt) - 1 :]
            errors.append((done.logits - expected).abs().amax(1) / expected.abs().amax(1))
        return torch.cat(errors).median()

    from_transformers = median_error(partial(oracle_logits, oracle))
    if not quant:
        assert from_transformers < 5e-3
        return
    from_references = median_error(lamina.load(tmp_path, quant=quant, dtype="bfloat16", mode="eager").logits)
    if main_compute_type(core_of(engine).loaded) == "int8":  # It must cost less than the weights' own rounding.
        assert from_references < from_transformers / (1 if quant == "int8" else 8)
    else:
        assert from_references < 5e-3


@pytest.mark.parametrize("factor", [1024, 8192])
def test_a_huge_norm_channel_with_tiny_weights_costs_nothing(tmp_path, factor):
    oracle = rounded_to_bfloat16(write_checkpoint(tmp_path, **ODD_SIZES))
    for layer in oracle.model.layers:
        layer.input_layernorm.weight.data[3] *= factor
        for name in ("q_proj", "k_proj", "v_proj"):
            getattr(layer.self_attn, name).weight.data[:, 3] /= factor
    oracle.save_pretrained(tmp_path)
    [tokens] = random_prompts(50)
    expected = oracle_logits(oracle, tokens)
    assert relative_error(lamina.load(tmp_path, dtype="bfloat16").logits(tokens), expected) < 5e-3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kv_dtype", ["int8", "fp8"])
def test_large_key_channels_cost_an_8_bit_cache_nothing(tmp_path, mode, kv_dtype):
    oracle, [tokens] = write_family(tmp_path, "qwen3"), random_prompts(50)
    expected = oracle_logits(oracle, tokens).log_softmax(1)

    def kl_divergence():
        logits = lamina.load(tmp_path, dtype="float32", kv_dtype=kv_dtype, mode=mode).logits(tokens)
        return (expected.exp() * (expected - logits.log_softmax(1))).sum(1).mean()

    usual = kl_divergence()
    pair = [1, 1 + oracle.config.head_dim // 2]
    for layer in oracle.model.layers:
        layer.self_attn.k_norm.weight.data[pair] *= 64
        layer.self_attn.q_norm.weight.data[pair] /= 64
    oracle.save_pretrained(tmp_path)
    assert kl_divergence() < 1.5 * usual


def test_which_matrices_get_which_format(tmp_path):
    write_family(tmp_path, "deepseek_v3", tie_word_embeddings=True)
    names = [
        "lm_head",
        *(f"model.layers.1.mlp.{name}" for name in ("gate", "experts.3.up_proj", "shared_experts.up_proj")),
    ]
    for settings, expected in [
        ({"quant": "nvfp4"}, ["int8", "float32", "nvfp4", "nvfp4"]),
        ({"enable_nvfp4": True, "dtype": "bfloat16"}, ["bfloat16", "float32", "nvfp4", "bfloat16"]),
    ]:
        formats = formats_of(lamina.load(tmp_path, **settings))
        assert [formats[name] for name in names] == expected
        assert "model.embed_tokens" not in formats  # It is the head's matrix.


def test_the_transformers_back_end_quantizes_alike(llama):
    [tokens] = random_prompts(9)
    own, wrapped = (lamina.load(llama.folder, quant="fp8", model_impl=i, **EXACT) for i in ("lamina", "transformers"))
    assert relative_error(wrapped.logits(tokens), own.logits(tokens)) < 2e-4


@pytest.mark.parametrize("quant", ["int8", "fp8", "nvfp4", "int4"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_weights_that_are_not_finite_are_refused(llama, tmp_path, quant, value):
    file = shutil.copytree(llama.folder, tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.down_proj.weight"][3, 70] = value
    save_file(tensors, file)
    with pytest.raises(lamina.LaminaError, match=r"layers\.1\.mlp\.down_proj has weights that are not finite"):
        lamina.load(file.parent, quant=quant)


def store_in_fp8(folder, block, suffix):
    """Rewrites the layers' projections, and returns the checkpoint as it is meant to be read."""
    stored, meant = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        stored[name] = meant[name] = weight.clone()
        if "_proj" in name and weight.dim() == 2:
            size = [own or whole for own, whole in zip(block, weight.shape, strict=True)]
            grid = (1 + torch.rand(*(-(-whole // own) for whole, own in zip(weight.shape, size, strict=True)))) / 300
            scales = grid.repeat_interleave(size[0], 0).repeat_interleave(size[1], 1)[: len(weight), : weight.shape[1]]
            stored[name] = (weight / scales).to(FP8)
            stored[name + suffix], meant[name] = (
                grid.squeeze() if block == (0, 0) else grid,
                stored[name].float() * scales,
            )
    save_file(stored, folder / "model.safetensors")
    return meant


@pytest.mark.parametrize(
    ("block", "suffix", "config"),
    [
        ((0, 0), "_scale", {"quant_method": "fp8", "activation_scheme": "dynamic"}),
        (
            (1, 0),
            "_scale",
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"g": {"weights": {"type": "float", "num_bits": 8}}},
            },
        ),
        ((128, 128), "_scale_inv", {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}),
    ],
    ids=["tensor", "channel", "block"],
)
@pytest.mark.parametrize("mode", MODES)
def test_fp8_checkpoints_load_as_they_are(tmp_path, caplog, mode, block, suffix, config):
    oracle = write_checkpoint(tmp_path, **ODD_SIZES | {"hidden_size": 150, "intermediate_size": 300})
    oracle.load_state_dict(store_in_fp8(tmp_path, block, suffix))
    edit_config(tmp_path, quantization_config=config)
    engine = lamina.load(tmp_path, mode=mode, **EXACT)
    assert_matches(engine, oracle, random_prompts(9))
    assert formats_of(engine)["model.layers.0.mlp.up_proj"] == "fp8"
    assert not caplog.text


@pytest.mark.parametrize("model_type", ["gemma2", "llama4_text", "deepseek_v3", "deepseek_v4"])
@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("int8", 0.03), ("fp8", 0.12)])
@pytest.mark.parametrize("mode", MODES)
def test_every_layer_kind_in_eight_bits(tmp_path, model_type, kv_dtype, tolerance, mode):
    oracle, [prompt] = write_family(tmp_path, model_type), random_prompts(30)
    engine = lamina.load(tmp_path, mode=mode, kv_dtype=kv_dtype)
    [done] = engine.generate([prompt], max_new_tokens=20, output_logits=True, prefill_chunk_size=13)
    expected = oracle_logits(oracle, prompt + done.token_ids[:-1])[29:]
    assert 1e-4 < ((done.logits - expected).norm(dim=1) / expected.norm(dim=1)).median() < tolerance


def test_the_cache_format_is_chosen_layer_by_layer(llama):
    engine = lamina.load(llama.folder, kv_dtype={1: "int8", "default": "float32"}, max_batch_size=1, max_cache_len=10)
    assert engine.stats.cache_bytes == 10 * 2 * 2 * (10 * 4 + (10 + 2))


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("int8", 0.05), ("fp8", 0.2)])
@pytest.mark.parametrize("mode", MODES)
def test_huge_key_biases_do_not_collapse_the_output(tmp_path, mode, kv_dtype, tolerance):
    oracle = write_family(tmp_path, "qwen2")
    with torch.no_grad():
        for layer in oracle.model.layers:
            layer.self_attn.k_proj.bias[[3, 4, 17, 19]] = torch.tensor([90.0, 400, -60, -250])
    oracle.save_pretrained(tmp_path)
    engine = lamina.load(tmp_path, mode=mode, kv_dtype=kv_dtype)
    assert_matches(engine, oracle, random_prompts(3, 150), tolerance)
