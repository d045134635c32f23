"""The check that every family passes: a tiny checkpoint against uncached transformers, at every step."""

import json

from safetensors.torch import load_file, save_file
from support import (
    EXACT,
    MODES,
    ODD_SIZES,
    TOLERANCE,
    assert_matches,
    core_of,
    oracle_logits,
    random_prompts,
    relative_error,
    write_checkpoint,
)

import lamina

DENSE = ODD_SIZES | {"hidden_size": 48}  # transformers wants some families' heads to divide their width.
SLIDING = {"use_sliding_window": True, "sliding_window": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 19}
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 7}
V4_LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]

MLA = ODD_SIZES | EXPERTS | {"num_key_value_heads": 6, "first_k_dense_replace": 1}
MLA |= {"n_routed_experts": 12, "n_group": 4, "topk_group": 2}
MLA |= {"kv_lora_rank": 21, "q_lora_rank": 13, "qk_rope_head_dim": 10, "qk_nope_head_dim": 7, "v_head_dim": 5}
SPARSE_MLA = MLA | {"index_n_heads": 24, "index_head_dim": 14, "index_topk": 8}  # With fewer heads, scores tie at 0.
M_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 1]}}
QWEN2_VL = ODD_SIZES | M_ROPE | {"hidden_size": 60}
DELTA_NET = ODD_SIZES | {"head_dim": 24, "full_attention_interval": 2, "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 6, "linear_key_head_dim": 11, "linear_value_head_dim": 7}
QWEN_EXPERTS = EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 23}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 19}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
LATENT_EXPERTS = {"hybrid_override_pattern": "E*M", "moe_latent_size": 17, "mlp_bias": True, "use_bias": True}
# A tiny config for each family of Lamina's own.
TINY = {
    "llama": ODD_SIZES,
    "mistral": ODD_SIZES | {"sliding_window": 8},
    "gpt2": {"vocab_size": 263, "n_embd": 36, "n_head": 4, "n_layer": 2, "n_positions": 300},
    "gptj": {"vocab_size": 263, "n_embd": 44, "n_head": 4, "n_layer": 2, "rotary_dim": 6},
    "falcon": {"vocab_size": 263, "hidden_size": 60, "num_attention_heads": 6, "num_hidden_layers": 2},
    "qwen2": ODD_SIZES | SLIDING | {"max_window_layers": 1},
    "qwen3": ODD_SIZES | {"tie_word_embeddings": True},
    "gemma2": DENSE | MIXED | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5},
    "gemma3_text": DENSE | MIXED,
    "mixtral": ODD_SIZES | {"num_local_experts": 8},
    "qwen3_moe": ODD_SIZES | EXPERTS | {"num_experts": 8, "norm_topk_prob": True},
    "llama4_text": ODD_SIZES
    | {"num_hidden_layers": 4, "num_local_experts": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 51}
    | {"attention_chunk_size": 8, "floor_scale": 4},
    "deepseek_v3": MLA,
    "deepseek_v4": {"vocab_size": 263, "hidden_size": 42, "num_hidden_layers": 3, "num_attention_heads": 6}
    | EXPERTS
    | {"head_dim": 20, "partial_rotary_factor": 0.3, "q_lora_rank": 13, "o_groups": 2, "o_lora_rank": 7, "hc_mult": 3}
    | {"layer_types": V4_LAYERS, "mlp_layer_types": ["hash_moe", "moe", "moe"], "n_routed_experts": 6}
    | {"sliding_window": 8, "index_n_heads": 24, "index_head_dim": 12, "index_topk": 3, "swiglu_limit": 1.0},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | QWEN_EXPERTS,
    "qwen3_next": DELTA_NET | QWEN_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "nemotron_h": {name: size for name, size in ODD_SIZES.items() if name != "num_hidden_layers"}
    | EXPERTS
    | {"hybrid_override_pattern": "M-*E", "mamba_num_heads": 6, "mamba_head_dim": 7, "n_groups": 2, "chunk_size": 16}
    | {"ssm_state_size": 11, "n_routed_experts": 6, "moe_shared_expert_intermediate_size": 23},
    "lfm2": ODD_SIZES | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 7},
    "gpt_oss": ODD_SIZES | {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 8, "swiglu_limit": 1.0},
    "gemma4_text": ODD_SIZES
    | {"num_hidden_layers": 4, "layer_types": 2 * MIXED["layer_types"], "sliding_window": 8, "global_head_dim": 16}
    | {"vocab_size_per_layer_input": 263, "hidden_size_per_layer_input": 9, "num_kv_shared_layers": 2}
    | {"use_double_wide_mlp": True, "final_logit_softcapping": 2.5},
    "deepseek_v32": SPARSE_MLA,
    "glm_moe_dsa": SPARSE_MLA | {"index_topk_freq": 2, "index_skip_topk_offset": 1},
    "phi3": ODD_SIZES | {"sliding_window": 8, "partial_rotary_factor": 0.6},
    "smollm3": ODD_SIZES | SLIDING | {"no_rope_layer_interval": 2},
    "ministral": ODD_SIZES | {"sliding_window": 8, "layer_types": MIXED["layer_types"]},
    "minimax_m2": ODD_SIZES | {"num_local_experts": 6, "num_experts_per_tok": 2, "rotary_dim": 6},
    "qwen2_vl_text": QWEN2_VL,
    "qwen2_5_vl_text": QWEN2_VL | SLIDING | {"max_window_layers": 1},
    "qwen3_vl_text": ODD_SIZES | M_ROPE,
    "qwen3_vl_moe_text": ODD_SIZES | M_ROPE | EXPERTS | {"num_experts": 6},
}

# For the tests that are slow. The others' steps call the same ops, in the same ways, as one of these.
LOOKALIKES = {"qwen3_5_text", "qwen3_next", "deepseek_v32", "phi3", "smollm3", "ministral"}
DISTINCT = [name for name in TINY if name not in LOOKALIKES and "_vl_" not in name]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
NEW_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True}
VARIANTS = [
    ("falcon", NEW_FALCON),
    ("falcon", NEW_FALCON | {"num_ln_in_parallel_attn": 1, "alibi": True}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "alibi": True, "bias": True}),
    ("gptj", {"n_inner": 51, "activation_function": "relu", "tie_word_embeddings": True}),
    ("qwen3", SLIDING | {"max_window_layers": 1, "attention_bias": True}),
    ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 3.0}),
    ("mixtral", {"sliding_window": 8, "num_experts_per_tok": 3}),
    (
        "qwen3_moe",
        SLIDING | {"norm_topk_prob": False, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    ("llama4_text", {"use_qk_norm": False, "num_experts_per_tok": 2, "attn_temperature_tuning": False}),
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2}),
    ("deepseek_v3", {"attention_bias": True, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
    ("deepseek_v4", {"num_attention_heads": 40, "scoring_func": "sigmoid", "mlp_bias": True, "rope_parameters": YARN}),
    ("deepseek_v4", {"compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 5}}),
    ("gemma4_text", GEMMA4_EXPERTS),
    ("nemotron_h", LATENT_EXPERTS | {"time_step_limit": [0.4, 1.1], "use_conv_bias": False}),
    ("lfm2", {"layer_types": ["full_attention", "conv"], "conv_bias": True, "block_auto_adjust_ff_dim": False}),
]


def write_family(folder, model_type, **fields):
    return write_checkpoint(folder, model_type, **TINY[model_type] | fields)


def check_family(folder, oracle, boundaries=(), chunks=(1, 7), tolerance=TOLERANCE, **settings):
    """`boundaries` are the lengths at which something changes: windows, attention chunks, compression rates.

    Sequences cross each of them while decoding, start exactly on it, and are prefilled past twice its length.
    """
    vocab = oracle.config.get_text_config().vocab_size
    lengths = {1, 7, 33} | {max(1, length) for edge in boundaries for length in (edge - 3, edge, 2 * edge + 3)}
    prompts = random_prompts(*sorted(lengths), vocab=vocab)
    for mode in MODES:
        engine = lamina.load(folder, mode=mode, model_impl="lamina", **EXACT | settings)
        for chunk in (None, *chunks):
            assert_matches(engine, oracle, prompts, tolerance, prefill_chunk_size=chunk, reuse_prefix=False)
        assert relative_error(engine.logits(prompts[-1]), oracle_logits(oracle, prompts[-1])) <= tolerance
        if mode == "graph":
            assert python_ops(engine) == []


def python_ops(engine):
    """The names of the ops that the engine's recorded steps run in Python, between two stretches of native calls."""
    steps = [step for by_key in core_of(engine).runner.graphs.values() for step in by_key.values()]
    assert steps, "no step was recorded"
    tapes = [graph.tape for step in steps for graph in (step.layers_graph, step.head_graph) if graph]
    return [segment.name for tape in tapes for segment in tape.segments if not isinstance(segment, range)]


def edit_config(folder, remove=(), **fields):
    """Rewrites config.json: to damage it, or to put it in another version's spelling."""
    path = folder / "config.json"
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in remove}
    path.write_text(json.dumps(kept | fields))


def transpose_experts(folder):
    """As Qwen3-VL's are published."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].mT.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
