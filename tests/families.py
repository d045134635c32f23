"""The check that every family passes: a tiny checkpoint against uncached transformers, at every step."""

import json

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
    "deepseek_v3": ODD_SIZES
    | EXPERTS
    | {"num_key_value_heads": 6, "first_k_dense_replace": 1, "n_routed_experts": 12, "n_group": 4, "topk_group": 2}
    | {"kv_lora_rank": 21, "q_lora_rank": 13, "qk_rope_head_dim": 10, "qk_nope_head_dim": 7, "v_head_dim": 5},
    "deepseek_v4": {"vocab_size": 263, "hidden_size": 42, "num_hidden_layers": 3, "num_attention_heads": 6}
    | EXPERTS
    | {"head_dim": 20, "partial_rotary_factor": 0.3, "q_lora_rank": 13, "o_groups": 2, "o_lora_rank": 7, "hc_mult": 3}
    | {"layer_types": V4_LAYERS, "mlp_layer_types": ["hash_moe", "moe", "moe"], "n_routed_experts": 6}
    | {"sliding_window": 8, "index_n_heads": 24, "index_head_dim": 12, "index_topk": 3, "swiglu_limit": 1.0},
}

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
