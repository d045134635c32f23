"""Which module a `quantization_config` gives which format, and what is refused."""

import shutil

import pytest
from families import edit_config
from hypothesis import given
from hypothesis import strategies as st

import lamina
from lamina.checkpoint.quantized.config import PARSERS, QuantizationConfig

MODULES = ["model.embed_tokens", "lm_head", "model.layers.1.self_attn.q_proj", "model.layers.10.mlp.gate_proj"]
MODULES += ["model.layers.10.mlp.experts.3.up_proj"]
W4 = {"num_bits": 4, "type": "int", "group_size": 32}


def compressed_tensors(weights, **fields):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}} | fields


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "model.layers.1"]}, "- - - fp8 fp8"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "- - fp8 fp8 mxfp4"),
        ({"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "model.layers.1.*"]}, "- - - nvfp4 nvfp4"),
        ({"quant_algo": "NVFP4", "ignore": ["*.mlp.gate_proj"]}, "- nvfp4 nvfp4 - nvfp4"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"layers.10.mlp.experts": {"quant_algo": "NVFP4"}}},
            "- - - - nvfp4",
        ),
        ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, "- - - - -"),
        (compressed_tensors(W4, ignore=["lm_head", "re:.*self_attn.*"]), "- - - int4 int4"),
        (
            {"quant_method": "gptq", "bits": 4, "dynamic": {r"+:.*\.1\.": {"bits": 8}, "-:.*gate_": {}}},
            "- - int8 - int4",
        ),
        ({"quant_method": "gptq", "bits": 4, "lm_head": True}, "- int4 int4 int4 int4"),
    ],
)
def test_the_format_of_each_module(fields, expected):
    config = QuantizationConfig.parse("model", fields)
    assert " ".join(getattr(config.scheme_of(module), "name", "-") for module in MODULES) == expected


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"bits": 4}, "an unnamed method"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 12}, "12 bits"),
        ({"quant_method": "gptq"}, "not valid.*bits"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "block size"),
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed_tensors({"num_bits": 6, "type": "float"}), "6-bit float"),
        (compressed_tensors(W4, transform_config={"config_groups": {"u": {}}}), "transforms"),
        (compressed_tensors(W4, ignore=["re:("]), "not valid"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(llama, tmp_path, fields, cause):
    folder = shutil.copytree(llama.folder, tmp_path / "model")
    edit_config(folder, quantization_config=fields)
    with pytest.raises(lamina.LaminaError, match=f"{folder}.*{cause}"):
        lamina.load(folder)


KEYS = "bits group_size dynamic extra_config config_groups weights targets ignore num_bits quant_algo quantized_layers"
KEYS += " weight_block_size block_structure modules_to_not_convert packing_format"
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 4, 32, 1.5, "FP8", "Linear", "re:x", "*"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
)


@given(st.sampled_from(list(PARSERS)), st.dictionaries(st.sampled_from(KEYS.split()), VALUES, max_size=4))
def test_any_config_is_read_or_refused(method, fields):
    try:
        config = QuantizationConfig.parse("model", {"quant_method": method, "bits": 4} | fields)
    except lamina.LaminaError:
        return
    assert all(scheme is None or scheme.row_layout(64) for scheme in map(config.scheme_of, MODULES))
