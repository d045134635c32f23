"""Adapters that PEFT wrote, against PEFT's own unmerged model."""

import copy
import json
import shutil

import peft
import pytest
import torch
from families import write_family
from quantized import EVEN_SIZES, as_in_q4_k_m, write_gguf
from support import EXACT, ODD_SIZES, assert_matches, formats_of, random_model, random_prompts, write_checkpoint

import lamina

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def write_adapter(folder, base, **fields):
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | fields)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {}),
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 7}, "alpha_pattern": {"1.mlp.up_proj": 2}}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["v_proj", "embed_tokens"], "modules_to_save": ["lm_head", "norm"]}),
        ("qwen3", {"target_modules": ["lm_head"]}),  # tied
        ("qwen3", {"target_modules": ["embed_tokens"]}),
        ("qwen2", {"bias": "all"}),
        ("gpt2", {"fan_in_fan_out": True, "use_dora": True}),
        ("falcon", {}),
        ("deepseek_v3", {"target_modules": ["kv_b_proj", "q_a_proj"]}),
    ],
)
def test_the_merged_model_is_pefts(tmp_path, caplog, model_type, fields):
    oracle = write_adapter(tmp_path / "adapter", write_family(tmp_path / "base", model_type), **fields)
    engine = lamina.load(tmp_path / "base", adapter=tmp_path / "adapter", **EXACT)
    assert_matches(engine, oracle, random_prompts(9), max_new_tokens=3)
    assert not [record for record in caplog.records if record.name == "lamina"]


def edit_adapter(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_an_adapter_stands_for_its_merged_model(llama, tmp_path, cli):
    oracle = write_adapter(tmp_path / "adapter", llama.model)
    edit_adapter(tmp_path / "adapter", base_model_name_or_path=str(llama.folder))
    shutil.copy(llama.folder / "config.json", tmp_path / "adapter")  # as some trainers do
    assert_matches(lamina.load("adapter", **EXACT), oracle, random_prompts(9))
    assert formats_of(lamina.load("adapter", quant="int4", num_layers=1))["model.layers.0.mlp.up_proj"] == "int4"
    [cell] = cli("plan", llama.folder, "--adapter", "adapter", "--bandwidth", 10, "--flops", 100, saved=True)["cells"]
    assert cell["settings"]["adapter"] == "adapter"
    cli("layers", "--model", "adapter", "--layer-indices", 1, "--run-type", "GEN", "--run-times", 2)


def test_an_adapter_on_a_gguf(tmp_path, caplog):
    base = random_model("llama", **EVEN_SIZES | {"hidden_size": 256, "num_attention_heads": 8})
    write_gguf(tmp_path / "model.gguf", base, as_in_q4_k_m)
    oracle = write_adapter(tmp_path / "adapter", base, target_modules=["q_proj"])
    engine = lamina.load(tmp_path / "model.gguf", adapter=tmp_path / "adapter", **EXACT)
    assert_matches(engine, oracle, random_prompts(9))
    assert [formats_of(engine)[f"layers.0.self_attn.{name}_proj"] for name in "qk"] == ["float32", "int4"]
    assert "become floats" in caplog.text
    formats = formats_of(lamina.load(tmp_path / "model.gguf", adapter=tmp_path / "adapter"))
    assert formats["layers.0.self_attn.q_proj"] == "bfloat16"


@pytest.mark.parametrize(
    ("sizes", "fields", "cause"),
    [
        ({"hidden_size": 48}, {}, r"lora_A.weight as \[3, 48\]"),
        ({"num_hidden_layers": 3}, {}, r"layers\.2\..*cannot merge"),
        ({}, {"peft_type": "IA3"}, r"line \d+: peft_type is 'ia3'"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({}, {"init_lora_weights": "astra"}, "init_lora_weights"),
        ({}, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({}, {"lora_alpha": "big"}, "lora_alpha"),
    ],
)
def test_what_cannot_be_merged_is_refused(llama, tmp_path, sizes, fields, cause):
    write_adapter(tmp_path, random_model("llama", **ODD_SIZES | sizes))
    edit_adapter(tmp_path, **fields)
    with pytest.raises(lamina.LaminaError, match=cause):
        lamina.load(llama.folder, adapter=tmp_path)


def test_transformers_definitions_do_not_drop_an_adapter(tmp_path):
    write_adapter(tmp_path / "adapter", write_checkpoint(tmp_path / "base", **ODD_SIZES))
    with pytest.raises(lamina.LaminaError, match="nor an adapter"):
        lamina.load(tmp_path / "base", adapter=tmp_path / "adapter", model_impl="transformers")
