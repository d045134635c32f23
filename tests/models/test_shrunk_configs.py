"""Published configs with only their sizes changed, so that every other field is read as its maker spelt it."""

import json
import re
from pathlib import Path

import torch
import transformers
from support import EXACT, MODES, VISION, assert_matches, random_prompts, randomized

import lamina
from lamina.checkpoint import presets
from lamina.models.registry import FAMILIES, WRAPPERS

PRESETS = ["Qwen/Qwen3.5-2B", "Qwen/Qwen3-30B-A3B", "openai/gpt-oss-20b"]
VOCAB = 263
MAX_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    48: "intermediate_size intermediate_size_mlp block_ff_dim ffn_hidden_size n_inner",
    24: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size moe_latent_size "
    "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input index_n_heads",
    16: "num_experts num_local_experts n_routed_experts linear_key_head_dim linear_value_head_dim mamba_head_dim "
    "ssm_state_size mamba_num_heads chunk_size",
    8: "sliding_window attention_chunk_size index_topk",
    4: "num_experts_per_tok top_k_experts linear_num_value_heads",
    2: "linear_num_key_heads o_groups num_global_key_value_heads",
}
HEADS = ("num_attention_heads", "n_head", "num_heads")
WIDTHS = ("hidden_size", "n_embd", "n_embed", "block_dim", "conv_dim")
DROPPED = ("quantization_config", "auto_map", "bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype")


def pytest_generate_tests(metafunc):
    folder = metafunc.config.getoption("--configs")
    own = [Path(presets.__file__).parent / name / "config.json" for name in PRESETS]
    files = [file for file in sorted(Path(folder).rglob("*config.json")) if is_defined(file)] if folder else own
    metafunc.parametrize("file", files, ids=lambda file: f"{file.parent.name}/{file.name}")


def is_defined(file):
    fields = json.loads(file.read_text())
    if fields.get("model_type") == "llava" and "text_config" not in fields:  # transformers would ignore its sizes.
        return False
    return fields.get("model_type") in {*FAMILIES, *WRAPPERS, "kimi_k2"} and fields.get("is_causal", True)


def shrunk(published):
    """Every layer stays, and so does the size of a head, on which RoPE's settings depend."""
    fields = {name: value for name, value in published.items() if name not in DROPPED}
    if fields.get("vision_config"):
        fields["vision_config"] = {name: VISION.get(name, value) for name, value in fields["vision_config"].items()}
    if "audio_config" in fields:
        fields["audio_config"] = None
    if "text_config" in fields:
        return fields | {"text_config": shrunk(fields["text_config"])}
    if fields["model_type"] == "llama":  # A config may leave out what is as in Llama-2-7B.
        fields = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32} | fields
    for limit, names in MAX_SIZES.items():
        fields |= {name: min(fields[name], limit) for name in names.split() if fields.get(name)}
    heads = next(fields[name] for name in HEADS if name in fields)
    width = next(fields[name] for name in WIDTHS if name in fields)
    is_mla = "kv_lora_rank" in fields
    fields |= {name: 4 for name in HEADS if name in fields}
    fields |= {
        name: 64 if fields.get("head_dim") or is_mla else 4 * width // heads for name in WIDTHS if name in fields
    }
    for name in ("num_key_value_heads", "num_kv_heads"):
        if fields.get(name):
            fields[name] = 4 if fields[name] == heads else min(fields[name], 2)
    return fields | {"pad_token_id": 0 if fields["model_type"] == "gemma4_text" else None}  # Its wrapper needs one.


@torch.no_grad()
def damp_layers(model):
    """Through 50 random layers at full strength, transformers in float32 is far from itself in float64."""
    embedding = model.get_input_embeddings().weight
    embedding /= embedding.std()
    for name, parameter in model.named_parameters():
        if re.search(r"\.((o|out|down)_proj|[qk]_norm)", name):  # Gemma 4's scores have no other scale.
            parameter *= 0.25


def test_a_shrunk_config_matches_transformers(file, tmp_path):
    text = json.dumps(shrunk(json.loads(file.read_text())))
    for_transformers = text.replace('"kimi_k2"', '"deepseek_v3"').replace("1e+308", "1e+38")  # within float32
    (tmp_path / "config.json").write_text(for_transformers)
    oracle = randomized(transformers.AutoConfig.from_pretrained(tmp_path))
    if oracle.config.get_text_config().num_hidden_layers > 32:
        damp_layers(oracle)
    oracle.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(text)
    for mode in MODES:
        engine = lamina.load(tmp_path, mode=mode, model_impl="lamina", **EXACT)
        assert_matches(engine, oracle, random_prompts(19, vocab=VOCAB), max_new_tokens=3)
