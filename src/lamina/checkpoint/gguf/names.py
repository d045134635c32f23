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
    "llama4_text": LLAMA4,
    "deepseek_v3": DEEPSEEK2,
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
