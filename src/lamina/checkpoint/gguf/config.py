"""From a GGUF's metadata to the fields of a config.json. Where the format has no key, llama.cpp's value applies."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lamina.checkpoint.gguf.files import GgufModel
from lamina.errors import CheckpointError, brief

ROPE_FACTORS = "rope_freqs.weight"  # What each frequency is divided by. Llama 3's scaling is stored so.
MAX_LAYERS = 2**12
MAX_ROPE_BYTES = 2**12
SCORING_FUNCTIONS = {1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}
REQUIRED: Any = object()
Fields = dict[str, Any]


class Metadata:
    """The keys of a model's architecture."""

    def __init__(self, model: GgufModel) -> None:
        self.model = model
        self.architecture = str(model.metadata.get("general.architecture"))

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        name = f"{self.architecture}.{key}"
        value = self.model.metadata.get(name, default)
        if isinstance(value, list) and kind is not list and len(set(value)) == 1:  # the same for each layer
            value = value[0]
        if value is REQUIRED:
            raise CheckpointError(f"{self.model.name} lacks the key {name}; convert the model to GGUF again")
        if value is not default and not isinstance(value, (int, float) if kind is float else kind):
            raise CheckpointError(f"{self.model.name} has {name} as {brief(value)}, and not as one {kind.__name__}")
        return value

    def size(self, key: str, default: Any = REQUIRED, limit: int = 2**31) -> int:
        value = self.get(key, int, default)
        if value is not default and not 1 <= value <= limit:
            raise CheckpointError(
                f"{self.model.name} has {self.architecture}.{key} {value:,}; it must be 1 to {limit:,}"
            )
        return value

    def has_tensor(self, name: str) -> bool:
        return name in self.model.tensors

    def shape_of(self, name: str) -> tuple[int, ...]:
        if not self.has_tensor(name):
            raise CheckpointError(f"{self.model.name} lacks the tensor {name}; give the file of a whole language model")
        return self.model.tensors[name][1].shape

    def unsupported(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"{self.model.name} needs {what}, which Lamina's definitions lack; use the model's safetensors checkpoint"
        )


def config_fields(model: GgufModel) -> Fields:
    keys = Metadata(model)
    if keys.architecture not in ARCHITECTURES:
        raise keys.unsupported(f"the architecture {keys.architecture!r:.40}")
    if not keys.get("attention.causal", bool, True):
        raise keys.unsupported("attention that is not causal")
    if keys.get("attention.temperature_scale", float, 0.0) and keys.architecture != "llama4":
        raise keys.unsupported("attention whose temperature grows with the position")
    common = {
        "vocab_size": keys.shape_of("token_embd.weight")[0],
        "tie_word_embeddings": not keys.has_tensor("output.weight"),
        **{f"{name}_token_id": None for name in ("bos", "eos", "pad")},
    }
    return common | ARCHITECTURES[keys.architecture](keys)


def _num_layers(keys: Metadata) -> int:
    count = keys.size("block_count", limit=MAX_LAYERS)
    extra = keys.get("nextn_predict_layers", int, 0)
    return count - extra if keys.has_tensor(f"blk.{count - extra}.nextn.eh_proj.weight") else count


def _rope(keys: Metadata, default_theta: float = 10000.0) -> Fields:
    rope = {"rope_type": "default", "rope_theta": float(keys.get("rope.freq_base", float, default_theta))}
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 1.0)) or 1.0
    if keys.has_tensor(ROPE_FACTORS):
        part, info = keys.model.tensors[ROPE_FACTORS]
        if info.type != "F32" or info.nbytes > MAX_ROPE_BYTES or factor != 1:
            raise keys.unsupported(f"{ROPE_FACTORS} of this kind")
        factors = np.frombuffer(part.read(info.offset, info.nbytes), np.float32).tolist()
        # LongRoPE is the type in which transformers takes a factor for each frequency.
        rope |= {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}
        rope |= {
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": keys.size("context_length"),
        }
    elif kind == "yarn":
        rope |= {"rope_type": "yarn", "factor": factor}
        rope["original_max_position_embeddings"] = keys.size("rope.scaling.original_context_length")
        for name, key in {
            "beta_fast": "beta_fast",
            "beta_slow": "beta_slow",
            "attention_factor": "attn_factor",
        }.items():
            if value := keys.get(f"rope.scaling.yarn_{key}", float, None):
                rope[name] = value
        if not keys.get("rope.scaling.yarn_truncate", bool, True):
            rope["truncate"] = False
        if multiplier := keys.get("rope.scaling.yarn_log_multiplier", float, None):
            rope["mscale"] = rope["mscale_all_dim"] = round(10 * multiplier, 6)
    elif kind == "linear" and factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    elif kind not in ("linear", "none"):
        raise keys.unsupported(f"the RoPE scaling {kind!r:.40}")
    return rope


def _decoder(keys: Metadata) -> Fields:
    heads = keys.size("attention.head_count")
    hidden_size = keys.size("embedding_length")
    return {
        "hidden_size": hidden_size,
        "num_hidden_layers": _num_layers(keys),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": keys.size("attention.key_length", hidden_size // heads),
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(keys),
    }


def _dense(keys: Metadata) -> Fields:
    fields = _decoder(keys) | {"intermediate_size": keys.size("feed_forward_length")}
    if keys.size("rope.dimension_count", fields["head_dim"]) != fields["head_dim"] or fields["head_dim"] % 2:
        raise keys.unsupported("RoPE on a part of each head")
    return fields | {"attention_bias": keys.has_tensor("blk.0.attn_q.bias")}


def _llama(keys: Metadata) -> Fields:
    """Mistral and Mixtral are stored as this too, without a sliding window."""
    if not keys.get("expert_count", int, 0):
        return _dense(keys) | {"model_type": "llama", "mlp_bias": keys.has_tensor("blk.0.ffn_up.bias")}
    experts = {"num_local_experts": keys.size("expert_count"), "num_experts_per_tok": keys.size("expert_used_count")}
    return _dense(keys) | experts | {"model_type": "mixtral", "sliding_window": None}


def _qwen3_moe(keys: Metadata) -> Fields:
    fields = _dense(keys)
    layers = range(fields["num_hidden_layers"])
    return fields | {
        "model_type": "qwen3_moe",
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
        "mlp_only_layers": [layer for layer in layers if keys.has_tensor(f"blk.{layer}.ffn_up.weight")],
    }


def _gemma(keys: Metadata, period: int, layers_of_27b: int) -> Fields:
    fields = _dense(keys)
    count = fields["num_hidden_layers"]
    window = keys.get("attention.sliding_window", int, 4096 if period == 2 else 0)
    pattern = keys.model.metadata.get(f"{keys.architecture}.attention.sliding_window_pattern")
    if not isinstance(pattern, list):
        period = keys.size("attention.sliding_window_pattern", period)
        pattern = [(layer + 1) % period for layer in range(count)]
    # The 27B models scale their scores by another size than their heads', which the file does not say.
    is_27b = count == layers_of_27b
    return fields | {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if window and slides else "full_attention" for slides in pattern],
        "query_pre_attn_scalar": fields["hidden_size"] // fields["num_attention_heads"]
        if is_27b
        else fields["head_dim"],
    }


def _gemma2(keys: Metadata) -> Fields:
    return _gemma(keys, period=2, layers_of_27b=46) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0),
    }


def _gemma3(keys: Metadata) -> Fields:
    sliding_rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 10000.0)}
    return _gemma(keys, period=6, layers_of_27b=62) | {
        "model_type": "gemma3_text",
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, None) or None,
        "rope_parameters": {"full_attention": _rope(keys, 1e6), "sliding_attention": sliding_rope},
    }


def _llama4(keys: Metadata) -> Fields:
    fields = _dense(keys)
    layers = range(fields["num_hidden_layers"])
    is_chunked = keys.get("attention.sliding_window", int, None) != 0
    has_rope = [int(not is_chunked or (layer + 1) % 4 != 0) for layer in layers]
    experts = keys.get("expert_count", int, 0)
    return fields | {
        "model_type": "llama4_text",
        "intermediate_size_mlp": fields["intermediate_size"],
        "intermediate_size": keys.size("expert_feed_forward_length"),
        "num_local_experts": experts,
        "num_experts_per_tok": keys.get("expert_used_count", int, 1),
        "moe_layers": [layer for layer in layers if keys.has_tensor(f"blk.{layer}.ffn_gate_inp.weight")],
        "no_rope_layers": has_rope,
        "layer_types": ["chunked_attention" if is_chunked and rope else "full_attention" for rope in has_rope],
        "attention_chunk_size": 8192,
        "use_qk_norm": experts != 128,  # Only Maverick lacks it.
    }


def _deepseek_experts(keys: Metadata) -> Fields:
    return {
        "n_routed_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "n_shared_experts": keys.get("expert_shared_count", int),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 1.0),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
    }


def _deepseek2(keys: Metadata) -> Fields:
    fields = _decoder(keys) | _deepseek_experts(keys)
    first_sparse = keys.get("leading_dense_block_count", int, 0)
    # transformers' own configs name no function, so the converter may have written none. Only V3's router has a bias.
    default = 2 if keys.has_tensor(f"blk.{first_sparse}.exp_probs_b.bias") else 1
    rope_dim = keys.size("rope.dimension_count")
    return fields | {
        "model_type": "deepseek_v3",
        "intermediate_size": keys.size("feed_forward_length"),
        "num_key_value_heads": fields["num_attention_heads"],
        "head_dim": rope_dim,
        "first_k_dense_replace": first_sparse,
        "scoring_func": SCORING_FUNCTIONS.get(keys.get("expert_gating_func", int, default), "unknown"),
        "n_group": keys.size("expert_group_count", 1),
        "topk_group": keys.size("expert_group_used_count", 1),
        "q_lora_rank": keys.get("attention.q_lora_rank", int, None) or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": keys.size("attention.key_length_mla", fields["head_dim"]) - rope_dim,
        "v_head_dim": keys.size("attention.value_length_mla", keys.size("attention.value_length")),
    }


def _deepseek4(keys: Metadata) -> Fields:
    fields = _decoder(keys) | _deepseek_experts(keys)
    rope = fields.pop("rope_parameters")
    return fields | {
        "model_type": "deepseek_v4",
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": rope,
        "qk_rope_head_dim": keys.size("rope.dimension_count"),
        "q_lora_rank": keys.size("attention.q_lora_rank"),
        "sliding_window": keys.size("attention.sliding_window"),
        "scoring_func": SCORING_FUNCTIONS.get(keys.get("expert_gating_func", int), "unknown"),
        "swiglu_limit": keys.get("swiglu_clamp_exp", float),
        "index_n_heads": keys.size("attention.indexer.head_count"),
        "index_head_dim": keys.size("attention.indexer.key_length"),
        "index_topk": keys.size("attention.indexer.top_k"),
        "o_groups": keys.size("attention.output_group_count"),
        "o_lora_rank": keys.size("attention.output_lora_rank"),
        "compress_ratios": keys.get("attention.compress_ratios", list),
        "compress_rope_theta": keys.get("attention.compress_rope_freq_base", float),
        "hc_mult": keys.size("hyper_connection.count"),
        "hc_sinkhorn_iters": keys.size("hyper_connection.sinkhorn_iterations"),
        "hc_eps": keys.get("hyper_connection.epsilon", float),
        "num_hash_layers": keys.get("hash_layer_count", int),
    }


def _gpt2(keys: Metadata) -> Fields:
    return {
        "model_type": "gpt2",
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_layer": _num_layers(keys),
        "n_head": keys.size("attention.head_count"),
        "n_positions": keys.shape_of("position_embd.weight")[0],
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", float),
    }


def _falcon(keys: Metadata) -> Fields:
    return {
        "model_type": "falcon",
        "hidden_size": keys.size("embedding_length"),
        "ffn_hidden_size": keys.size("feed_forward_length"),
        "num_hidden_layers": _num_layers(keys),
        "num_attention_heads": keys.size("attention.head_count"),
        "num_kv_heads": keys.size("attention.head_count_kv", 1),
        "max_position_embeddings": keys.size("context_length"),
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", float),
        "new_decoder_architecture": True,
        "num_ln_in_parallel_attn": 2 if keys.has_tensor("blk.0.attn_norm_2.weight") else 1,
        "rope_parameters": _rope(keys),
    }


ARCHITECTURES: dict[str, Callable[[Metadata], Fields]] = {
    "llama": _llama,
    "mistral3": _llama,
    "qwen2": lambda keys: _dense(keys) | {"model_type": "qwen2"},
    "qwen3": lambda keys: _dense(keys) | {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "llama4": _llama4,
    "deepseek2": _deepseek2,
    "deepseek4": _deepseek4,
    "gpt2": _gpt2,
    "falcon": _falcon,
}
