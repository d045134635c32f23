"""Quantized safetensors checkpoints, against transformers with the weights that they mean."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from families import check_family, edit_config, write_family
from hypothesis import given
from hypothesis import strategies as st
from quantized import (
    E2M1,
    EVEN_SIZES,
    FP8,
    MAKERS,
    gptq_tensors,
    rewrite,
    store_as_deepseek_v4,
    store_in_activation_order,
    store_with_compressed_tensors,
    words_of,
)
from safetensors.torch import load_file, save_file
from support import EXACT, FIXTURE_TOKENS, MODES, assert_matches, formats_of, random_prompts, write_checkpoint

import lamina
from lamina.checkpoint.quantized import open_quantized
from lamina.checkpoint.quantized.config import QuantizationConfig
from lamina.checkpoint.quantized.module import StoredModule
from lamina.checkpoint.source import MatrixView, StoredTensor

GROUPS = {"strategy": "group", "group_size": 32}
FLOATS = {"type": "float", "num_bits": 8}
COMPRESSED_TENSORS = {
    "w4": ("int4", "pack-quantized", GROUPS | {"num_bits": 4, "group_size": 128, "scales": torch.bfloat16}),
    "w4-zeros": ("int4", "pack-quantized", GROUPS | {"num_bits": 4, "symmetric": False, "scales": torch.float16}),
    "w4-rows": ("int4", "pack-quantized", {"num_bits": 4, "strategy": "channel"}),
    "w2": ("int4", "pack-quantized", GROUPS | {"num_bits": 2}),
    "w3-zeros": ("int4", "pack-quantized", GROUPS | {"num_bits": 3, "symmetric": False}),
    "w5": ("int5", "pack-quantized", GROUPS | {"num_bits": 5}),
    "w6-zeros": ("int6", "pack-quantized", GROUPS | {"num_bits": 6, "symmetric": False}),
    "w7": ("int8", "pack-quantized", GROUPS | {"num_bits": 7}),
    "w8": ("int8", "pack-quantized", GROUPS | {"num_bits": 8, "group_size": 128}),
    "w8a8": ("int8", "int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "w8a8-zeros": ("int8", "int-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
    "fp8": ("fp8", "float-quantized", FLOATS | {"strategy": "tensor"}),
    "fp8-rows": ("fp8", "float-quantized", FLOATS | {"strategy": "channel"}),
    "fp8-blocks": ("fp8", "float-quantized", FLOATS | {"strategy": "block", "block_structure": [64, 128]}),
    "nvfp4": (
        "nvfp4",
        "nvfp4-pack-quantized",
        FLOATS | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": FP8, "zp_dtype": FP8},
    ),
    "mxfp4": (
        "mxfp4",
        "mxfp4-pack-quantized",
        FLOATS | GROUPS | {"num_bits": 4, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8},
    ),
}
UP_PROJ = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(("scheme", "layout", "arguments"), COMPRESSED_TENSORS.values(), ids=list(COMPRESSED_TENSORS))
def test_compressed_tensors(tmp_path, caplog, scheme, layout, arguments):
    oracle = write_checkpoint(tmp_path, **EVEN_SIZES)
    store_with_compressed_tensors(tmp_path, oracle, layout, **arguments)
    for mode in MODES:
        engine = lamina.load(tmp_path, mode=mode, **EXACT)
        assert_matches(engine, oracle, random_prompts(14), max_new_tokens=3)
    assert formats_of(engine)[UP_PROJ] == scheme
    assert formats_of(lamina.load(tmp_path, weights="random", **EXACT)) == formats_of(engine)
    assert not caplog.text


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_gptq_in_activation_order(tmp_path, caplog, model_type):
    oracle = write_checkpoint(tmp_path, model_type, **EVEN_SIZES)
    store_in_activation_order(tmp_path, oracle)
    check_family(tmp_path, oracle, chunks=())
    assert set(formats_of(lamina.load(tmp_path, dtype="bfloat16")).values()) <= {"int4", "bfloat16", "float32"}
    assert not caplog.text


def test_experts_in_activation_order_on_a_gpu(tmp_path, gpu):
    oracle = write_checkpoint(tmp_path, "mixtral", **EVEN_SIZES)
    store_in_activation_order(tmp_path, oracle)
    assert_matches(lamina.load(tmp_path, device="cuda", **EXACT), oracle, random_prompts(9, 2), max_new_tokens=3)


def test_orders_that_differ_within_a_fused_matrix(tmp_path, caplog):
    oracle = write_checkpoint(tmp_path, **EVEN_SIZES)
    store_in_activation_order(tmp_path, oracle, shares_orders=False)
    engine = lamina.load(tmp_path, **EXACT)
    assert_matches(engine, oracle, random_prompts(9))
    assert formats_of(engine)["model.layers.0.self_attn.k_proj"] == "int4"
    assert "gate_proj and up_proj: stored as float32" in caplog.text


def test_mla_is_exact_although_it_transposes_its_codes(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "v_head_dim": 16}
    oracle = write_family(tmp_path, "deepseek_v3", **sizes, kv_lora_rank=32, q_lora_rank=32)
    store_with_compressed_tensors(tmp_path, oracle, "pack-quantized", num_bits=4, **GROUPS)
    assert_matches(lamina.load(tmp_path, **EXACT), oracle, random_prompts(9))


def test_deepseek_v4_as_it_is_published(tmp_path, caplog):
    oracle = write_family(tmp_path, "deepseek_v4", hidden_size=160, moe_intermediate_size=32)
    store_as_deepseek_v4(tmp_path, oracle)
    for mode in MODES:
        engine = lamina.load(tmp_path, mode=mode, **EXACT)
        assert_matches(engine, oracle, random_prompts(14), max_new_tokens=3)
    for formats in (formats_of(engine), formats_of(lamina.load(tmp_path, weights="random"))):
        assert formats["layers.1.mlp.experts.2.up_proj"] == "mxfp4"
        assert formats["layers.1.mlp.shared_experts.up_proj"] == "fp8"
    assert not caplog.text


def test_llama_4s_stacked_experts_as_modelopt_stores_them(tmp_path, caplog):
    oracle = write_family(tmp_path, "llama4_text")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = (tensors[name] / 0.003).to(FP8)
        tensors[f"{name}_weight_scale"] = tensors[f"{name}_input_scale"] = torch.tensor(0.003)
        oracle.get_parameter(name).data = tensors[name].float() * 0.003
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_algo": "FP8", "ignore": ["lm_head"]})
    engine = lamina.load(tmp_path, **EXACT)
    assert_matches(engine, oracle, random_prompts(9))
    assert formats_of(engine)["model.layers.1.feed_forward.experts.down_proj"] == "fp8"
    assert not caplog.text


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path, caplog):
    sizes = EVEN_SIZES | {"hidden_size": 64, "intermediate_size": 32, "num_local_experts": 4}
    oracle = write_checkpoint(tmp_path, "gpt_oss", **sizes)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        codes = torch.randint(16, tensors.pop(name).mT.shape, generator=torch.Generator().manual_seed(0))
        tensors[f"{name}_blocks"] = words_of(codes.flatten(0, 1), 4).view(torch.uint8).view(*codes.shape[:2], -1, 16)
        tensors[f"{name}_scales"] = torch.full(tensors[f"{name}_blocks"].shape[:3], 127 - 4, dtype=torch.uint8)
        oracle.get_parameter(name).data = E2M1[codes].mT / 16
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    engine = lamina.load(tmp_path, **EXACT)
    assert_matches(engine, oracle, random_prompts(9), max_new_tokens=3)
    assert {scheme for name, scheme in formats_of(engine).items() if ".experts." in name} == {"mxfp4"}

    engine = lamina.load(tmp_path, model_impl="transformers", **EXACT)
    assert_matches(engine, oracle, random_prompts(9), max_new_tokens=3)
    assert "transformers widens the mxfp4 weights" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_stays_mapped(tmp_path):
    def store(module, weight):
        return {"weight": (weight / 0.01).to(FP8), "weight_scale": torch.tensor(0.01)}, weight

    oracle = write_family(tmp_path, "mixtral")
    rewrite(tmp_path, oracle, store, {"quant_method": "fp8", "fmt": "float8_e4m3fn"})
    before = Path("/proc/self/maps").read_text().count(str(tmp_path))
    engine = lamina.load(tmp_path)
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) <= before
    assert "fp8" in formats_of(engine).values()


def module_of(tensors, shape, **fields):
    stored = {f"m.{name}": StoredTensor(tuple(own.shape), own.dtype, own.__getitem__) for name, own in tensors.items()}
    return StoredModule(
        "m.weight", MatrixView(*shape), stored, QuantizationConfig.parse("x", fields), lamina.LaminaError
    )


@given(st.data(), st.sampled_from([2, 3, 4, 8]), st.integers(1, 70), st.integers(33, 200), st.booleans())
def test_any_rows_of_any_gptq_matrix(data, bits, rows, columns, is_ordered):
    generator = torch.Generator().manual_seed(0)
    groups = (torch.randperm(columns, generator=generator) if is_ordered else torch.arange(columns)) // 32
    tensors, meant = gptq_tensors((rows, columns), bits, 32, groups, generator)
    matrix = open_quantized(module_of(tensors, meant.shape, quant_method="gptq", bits=bits, group_size=32))
    start = data.draw(st.integers(0, rows - 1))
    stop = data.draw(st.integers(start + 1, rows))
    assert torch.equal(matrix.read_floats(start, stop), meant[start:stop])


@given(st.data(), st.sampled_from(["gptq-4", "awq", "modelopt-fp8", "modelopt-nvfp4"]))
def test_any_tensor_that_is_missing_or_misshapen_is_named(tmp_path_factory, data, name):
    folder = shutil.copytree(MAKERS / name, tmp_path_factory.mktemp("damaged") / name)
    tensors = load_file(MAKERS / name / "model.safetensors")
    needed = [key for key in sorted(tensors) if "_proj" in key and not key.endswith(("input_scale", "g_idx"))]
    key = data.draw(st.sampled_from(needed))
    damage = data.draw(st.sampled_from(["drop", "grow", "retype"]))
    tensor = tensors.pop(key)
    if damage != "drop":
        tensors[key] = tensor.flatten().repeat(7) if damage == "grow" else tensor.to(torch.int16)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(lamina.LaminaError, match=key.rpartition(".")[0]):
        lamina.load(folder)


@pytest.mark.parametrize(("name", "part"), [("gptq-4", "scales"), ("modelopt-nvfp4", "weight_scale")])
def test_scales_that_are_not_finite_are_refused(tmp_path, name, part):
    file = shutil.copytree(MAKERS / name, tmp_path / name) / "model.safetensors"
    tensors = load_file(MAKERS / name / "model.safetensors")
    key = f"model.layers.0.mlp.down_proj.{part}"
    tensors[key] = torch.full(tensors[key].shape, torch.nan).to(tensors[key].dtype)
    save_file(tensors, file)
    with pytest.raises(lamina.LaminaError, match="down_proj has weights that are not finite"):
        lamina.load(file.parent)


def test_an_early_gptq_checkpoint_has_its_settings_in_a_file_of_their_own(tmp_path):
    folder = shutil.copytree(MAKERS / "gptq-4", tmp_path / "model")
    edit_config(folder, remove=["quantization_config"])
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    logits = [lamina.load(path).logits(FIXTURE_TOKENS) for path in (folder, MAKERS / "gptq-4")]
    assert torch.equal(*logits)


def test_awqs_scaled_activations_are_refused(tmp_path):
    file = shutil.copytree(MAKERS / "awq", tmp_path / "awq") / "model.safetensors"
    save_file(load_file(MAKERS / "awq/model.safetensors") | {"model.layers.0.mlp.act.scales": torch.ones(32)}, file)
    with pytest.raises(lamina.LaminaError, match=r"mlp\.act\.scales"):
        lamina.load(file.parent)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts private mappings as data.")
def test_a_file_that_is_larger_than_the_limit_on_data_loads(llama, tmp_path):
    file = shutil.copytree(llama.folder, tmp_path / "model") / "model.safetensors"
    content = file.read_bytes()
    length = int.from_bytes(content[:8], "little")
    data = content[8 + length :]
    unused = {"dtype": "U8", "shape": [2**33], "data_offsets": [len(data), len(data) + 2**33]}
    header = json.dumps(json.loads(content[8 : 8 + length]) | {"unused": unused}).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header + data)
    os.truncate(file, file.stat().st_size + 2**33)  # sparse
    limit = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))"
    program = f"{limit}; import lamina; lamina.load('{file.parent}')"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)
