"""From GGUF's names for tensors to those that Lamina's models ask for, which are transformers' without a prefix."""

import re

# "{}" is a layer's index. A name here without ".weight" or ".bias" stands for both.
LLAMA = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "blk.{}.attn_norm": "layers.{}.input_layernorm",
    "blk.{}.attn_q": "layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "layers.{}.self_attn.v_proj",
    "blk.{}.attn_output": "layers.{}.self_attn.o_proj",
    "blk.{}.attn_q_norm": "layers.{}.self_attn.q_norm",
    "blk.{}.attn_k_norm": "layers.{}.self_attn.k_norm",
    "blk.{}.ffn_norm": "layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate_inp": "layers.{}.mlp.gate",
    "blk.{}.exp_probs_b.bias": "layers.{}.mlp.gate.e_score_correction_bias",
    **{f"blk.{{}}.ffn_{name}": f"layers.{{}}.mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{
        f"blk.{{}}.ffn_{name}_exps": f"layers.{{}}.mlp.experts.{name}_proj"
        for name in ("gate", "up", "down", "gate_up")
    },
    **{f"blk.{{}}.ffn_{name}_shexp": f"layers.{{}}.mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")},
}
GEMMA = LLAMA | {
    "blk.{}.post_attention_norm": "layers.{}.post_attention_layernorm",
    "blk.{}.ffn_norm": "layers.{}.pre_feedforward_layernorm",
    "blk.{}.post_ffw_norm": "layers.{}.post_feedforward_layernorm",
}
GEMMA4 = GEMMA | {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "blk.{}.inp_gate": "layers.{}.per_layer_input_gate",
    "blk.{}.proj": "layers.{}.per_layer_projection",
    "blk.{}.post_norm": "layers.{}.post_per_layer_input_norm",
    "blk.{}.layer_output_scale.weight": "layers.{}.layer_scalar",
    "blk.{}.post_ffw_norm_1": "layers.{}.post_feedforward_layernorm_1",
    "blk.{}.post_ffw_norm_2": "layers.{}.post_feedforward_layernorm_2",
    "blk.{}.pre_ffw_norm_2": "layers.{}.pre_feedforward_layernorm_2",
    "blk.{}.ffn_gate_inp": "layers.{}.router.proj",
    "blk.{}.ffn_gate_inp.scale": "layers.{}.router.scale",
    "blk.{}.ffn_down_exps.scale": "layers.{}.router.per_expert_scale",
    **{f"blk.{{}}.ffn_{name}_exps": f"layers.{{}}.experts.{name}_proj" for name in ("gate", "up", "down", "gate_up")},
}
GPT_OSS = LLAMA | {
    "blk.{}.post_attention_norm": "layers.{}.post_attention_layernorm",
    "blk.{}.attn_sinks.weight": "layers.{}.self_attn.sinks",
    "blk.{}.ffn_gate_inp": "layers.{}.mlp.router",
    **{
        f"blk.{{}}.ffn_{name}_exps.bias": f"layers.{{}}.mlp.experts.{name}_proj_bias" for name in ("gate", "up", "down")
    },
}
PHI3 = LLAMA | {"blk.{}.attn_qkv": "layers.{}.self_attn.qkv_proj", "blk.{}.ffn_up": "layers.{}.mlp.gate_up_proj"}
MINIMAX_M2 = LLAMA | {"blk.{}.exp_probs_b.bias": "layers.{}.mlp.e_score_correction_bias"}
QWEN35 = {name: own.replace("shared_experts", "shared_expert") for name, own in LLAMA.items()} | {
    "blk.{}.post_attention_norm": "layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate_inp_shexp": "layers.{}.mlp.shared_expert_gate",
    "blk.{}.attn_qkv": "layers.{}.linear_attn.in_proj_qkv",
    "blk.{}.attn_gate": "layers.{}.linear_attn.in_proj_z",
    "blk.{}.ssm_beta": "layers.{}.linear_attn.in_proj_b",
    "blk.{}.ssm_alpha": "layers.{}.linear_attn.in_proj_a",
    "blk.{}.attn_qkv_gate": "layers.{}.linear_attn.in_proj_qkv+z",  # Some files have two of those as one.
    "blk.{}.ssm_beta_alpha": "layers.{}.linear_attn.in_proj_b+a",
    "blk.{}.ssm_in": "layers.{}.linear_attn.in_proj_qkvz",
    "blk.{}.ssm_ba": "layers.{}.linear_attn.in_proj_ba",
    "blk.{}.ssm_a": "layers.{}.linear_attn.A_log",
    "blk.{}.ssm_dt.bias": "layers.{}.linear_attn.dt_bias",
    "blk.{}.ssm_conv1d": "layers.{}.linear_attn.conv1d",
    "blk.{}.ssm_norm": "layers.{}.linear_attn.norm",
    "blk.{}.ssm_out": "layers.{}.linear_attn.out_proj",
}
LFM2 = LLAMA | {
    "token_embd_norm": "embedding_norm",
    "output_norm": "embedding_norm",
    "blk.{}.attn_norm": "layers.{}.operator_norm",
    "blk.{}.attn_output": "layers.{}.self_attn.out_proj",
    "blk.{}.attn_q_norm": "layers.{}.self_attn.q_layernorm",
    "blk.{}.attn_k_norm": "layers.{}.self_attn.k_layernorm",
    "blk.{}.ffn_norm": "layers.{}.ffn_norm",
    "blk.{}.ffn_gate": "layers.{}.feed_forward.w1",
    "blk.{}.ffn_up": "layers.{}.feed_forward.w3",
    "blk.{}.ffn_down": "layers.{}.feed_forward.w2",
    **{f"blk.{{}}.shortconv.{name}": f"layers.{{}}.conv.{name}" for name in ("in_proj", "conv", "out_proj")},
}
NEMOTRON_H = {
    name: re.sub(r"^layers\.\{\}\.\w+\.", "backbone.layers.{}.mixer.", own) for name, own in LLAMA.items()
} | {
    "token_embd": "backbone.embeddings",
    "output_norm": "backbone.norm_f",
    "blk.{}.attn_norm": "backbone.layers.{}.norm",
    "blk.{}.ssm_in": "backbone.layers.{}.mixer.in_proj",
    "blk.{}.ssm_conv1d": "backbone.layers.{}.mixer.conv1d",
    "blk.{}.ssm_dt.bias": "backbone.layers.{}.mixer.dt_bias",
    "blk.{}.ssm_a": "backbone.layers.{}.mixer.A_log",
    "blk.{}.ssm_d": "backbone.layers.{}.mixer.D",
    "blk.{}.ssm_norm": "backbone.layers.{}.mixer.norm",
    "blk.{}.ssm_out": "backbone.layers.{}.mixer.out_proj",
    "blk.{}.ffn_latent_down": "backbone.layers.{}.mixer.fc1_latent_proj",
    "blk.{}.ffn_latent_up": "backbone.layers.{}.mixer.fc2_latent_proj",
}
LLAMA4 = {
    name: own.replace(".mlp.", ".feed_forward.").replace("shared_experts", "shared_expert")
    for name, own in LLAMA.items()
} | {"blk.{}.ffn_gate_inp": "layers.{}.feed_forward.router"}
DEEPSEEK2 = LLAMA | {
    "blk.{}.attn_q_a": "layers.{}.self_attn.q_a_proj",
    "blk.{}.attn_q_a_norm": "layers.{}.self_attn.q_a_layernorm",
    "blk.{}.attn_q_b": "layers.{}.self_attn.q_b_proj",
    "blk.{}.attn_kv_a_mqa": "layers.{}.self_attn.kv_a_proj_with_mqa",
    "blk.{}.attn_kv_a_norm": "layers.{}.self_attn.kv_a_layernorm",
    "blk.{}.attn_kv_b": "layers.{}.self_attn.kv_b_proj",
    "blk.{}.attn_k_b": "layers.{}.self_attn.k_b_proj",
    "blk.{}.attn_v_b": "layers.{}.self_attn.v_b_proj",
}
DEEPSEEK32 = DEEPSEEK2 | {
    "blk.{}.indexer.attn_q_b": "layers.{}.self_attn.indexer.wq_b",
    "blk.{}.indexer.attn_k": "layers.{}.self_attn.indexer.wk",
    "blk.{}.indexer.k_norm": "layers.{}.self_attn.indexer.k_norm",
    "blk.{}.indexer.proj": "layers.{}.self_attn.indexer.weights_proj",
}
# These are the names that DeepSeek publishes, which the model's own renaming takes from there.
COMPRESSOR = {"kv": "wkv", "gate": "wgate", "ape.weight": "ape", "norm": "norm"}
DEEPSEEK4 = LLAMA | {
    "blk.{}.attn_sinks.weight": "layers.{}.attn.attn_sink",
    "blk.{}.attn_q_a": "layers.{}.attn.wq_a",
    "blk.{}.attn_q_a_norm": "layers.{}.attn.q_norm",
    "blk.{}.attn_q_b": "layers.{}.attn.wq_b",
    "blk.{}.attn_kv": "layers.{}.attn.wkv",
    "blk.{}.attn_kv_a_norm": "layers.{}.attn.kv_norm",
    "blk.{}.attn_output_a": "layers.{}.attn.wo_a",
    "blk.{}.attn_output_b": "layers.{}.attn.wo_b",
    "blk.{}.indexer.proj": "layers.{}.attn.indexer.weights_proj",
    "blk.{}.indexer.attn_q_b": "layers.{}.attn.indexer.wq_b",
    "blk.{}.ffn_gate_tid2eid.weight": "layers.{}.ffn.gate.tid2eid",
    **{f"blk.{{}}.attn_compressor_{name}": f"layers.{{}}.attn.compressor.{own}" for name, own in COMPRESSOR.items()},
    **{
        f"blk.{{}}.indexer_compressor_{name}": f"layers.{{}}.attn.indexer.compressor.{own}"
        for name, own in COMPRESSOR.items()
    },
    **{f"output_hc_{name}.weight": f"hc_head_{name}" for name in ("fn", "base", "scale")},
    **{
        f"blk.{{}}.hc_{place}_{name}.weight": f"layers.{{}}.hc_{place}_{name}"
        for place in ("attn", "ffn")
        for name in ("fn", "base", "scale")
    },
}
GPT2 = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "output": "lm_head",
    "blk.{}.attn_norm": "h.{}.ln_1",
    "blk.{}.attn_qkv": "h.{}.attn.c_attn",
    "blk.{}.attn_output": "h.{}.attn.c_proj",
    "blk.{}.ffn_norm": "h.{}.ln_2",
    "blk.{}.ffn_up": "h.{}.mlp.c_fc",
    "blk.{}.ffn_down": "h.{}.mlp.c_proj",
}
FALCON = {
    "token_embd": "word_embeddings",
    "output_norm": "ln_f",
    "output": "lm_head",
    "blk.{}.attn_norm": "h.{}.input_layernorm",
    "blk.{}.attn_qkv": "h.{}.self_attention.query_key_value",
    "blk.{}.attn_output": "h.{}.self_attention.dense",
    "blk.{}.ffn_up": "h.{}.mlp.dense_h_to_4h",
    "blk.{}.ffn_down": "h.{}.mlp.dense_4h_to_h",
}
FALCON_WITH_TWO_NORMS = FALCON | {"blk.{}.attn_norm": "h.{}.ln_mlp", "blk.{}.attn_norm_2": "h.{}.ln_attn"}

BY_MODEL_TYPE = {
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "gemma4_text": GEMMA4,
    "gpt_oss": GPT_OSS,
    "phi3": PHI3,
    "minimax_m2": MINIMAX_M2,
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], QWEN35),
    "lfm2": LFM2,
    "nemotron_h": NEMOTRON_H,
    "llama4_text": LLAMA4,
    "deepseek_v3": DEEPSEEK2,
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa"], DEEPSEEK32),
    "deepseek_v4": DEEPSEEK4,
    "gpt2": GPT2,
    "falcon": FALCON,
}


def layer_of(name: str) -> int | None:
    found = re.match(r"blk\.(\d{1,9})\.", name)
    return int(found[1]) if found else None


def own_name(name: str, table: dict[str, str]) -> str | None:
    layer = layer_of(name)
    pattern = name if layer is None else name.replace(str(layer), "{}", 1)
    if pattern in table:
        return table[pattern].format(layer)
    module, _, suffix = pattern.rpartition(".")
    return f"{table[module].format(layer)}.{suffix}" if module in table and suffix in ("weight", "bias") else None
