"""The configs of the GGUF architectures with recurrent layers. Each layer's tensors tell its type."""

from lamina.checkpoint.gguf.metadata import Fields, Metadata, decoder_fields, num_layers, partial_rope


def qwen35(keys: Metadata) -> Fields:
    fields = decoder_fields(keys)
    value_heads = keys.size("ssm.time_step_rank")
    return fields | {
        "model_type": "qwen3_5_text",
        "intermediate_size": keys.get("feed_forward_length", int, 0) or 1,  # The mixtures have no use for it.
        "rope_parameters": partial_rope(keys, fields["head_dim"]),
        "layer_types": [
            "linear_attention" if keys.has_tensor(f"blk.{layer}.ssm_a") else "full_attention"
            for layer in range(fields["num_hidden_layers"])
        ],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
    }


def qwen35_moe(keys: Metadata) -> Fields:
    return qwen35(keys) | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
    }


def qwen3_next(keys: Metadata) -> Fields:
    return qwen35_moe(keys) | {"model_type": "qwen3_next"}


def lfm2(keys: Metadata) -> Fields:
    fields = decoder_fields(keys, kv_heads=max(keys.by_layer("attention.head_count_kv")))
    return fields | {
        "model_type": "lfm2",
        "intermediate_size": keys.size("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": fields["rms_norm_eps"],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": keys.has_tensor("blk.0.shortconv.conv.bias"),
        "layer_types": [
            "conv" if keys.has_tensor(f"blk.{layer}.shortconv.conv.weight") else "full_attention"
            for layer in range(fields["num_hidden_layers"])
        ],
    }


def nemotron_h(keys: Metadata) -> Fields:
    marks = {"ssm_in": "M", "attn_q": "*", "ffn_gate_inp": "E"}
    pattern = "".join(
        next((mark for name, mark in marks.items() if keys.has_tensor(f"blk.{layer}.{name}.weight")), "-")
        for layer in range(num_layers(keys))
    )
    mamba_heads = keys.size("ssm.time_step_rank")
    eps = keys.get("attention.layer_norm_rms_epsilon", float, None) or keys.get("attention.layer_norm_epsilon", float)
    fields = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "hidden_size": keys.size("embedding_length"),
        "max_position_embeddings": keys.size("context_length"),
        "layer_norm_epsilon": eps,
        "num_attention_heads": max(keys.by_layer("attention.head_count")),
        "num_key_value_heads": max(1, *keys.by_layer("attention.head_count_kv")),
        "head_dim": keys.size("attention.key_length"),
        "mamba_num_heads": mamba_heads,
        "mamba_head_dim": keys.size("ssm.inner_size") // mamba_heads,
        "n_groups": keys.size("ssm.group_count"),
        "ssm_state_size": keys.size("ssm.state_size"),
        "conv_kernel": keys.size("ssm.conv_kernel"),
        "use_conv_bias": keys.has_tensor(f"blk.{pattern.find('M')}.ssm_conv1d.bias"),
    }
    if "-" in pattern:
        fields["intermediate_size"] = keys.shape_of(f"blk.{pattern.index('-')}.ffn_up.weight")[0]
    if "E" not in pattern:
        return fields
    return fields | {
        "n_routed_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
        "moe_latent_size": keys.get("moe_latent_size", int, 0) or None,
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 1.0),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "n_group": keys.size("expert_group_count", 1),
        "topk_group": keys.size("expert_group_used_count", 1),
    }
