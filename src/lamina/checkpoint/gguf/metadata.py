"""A GGUF's metadata, and the config fields that its architectures share."""

from typing import Any

import numpy as np

from lamina.checkpoint.gguf.files import GgufModel
from lamina.errors import CheckpointError, brief

ROPE_FACTORS = "rope_freqs.weight"  # What each frequency is divided by. Llama 3's scaling is stored so.
SHORT_FACTORS = "rope_factors_short.weight"  # and Phi-3's so
LONG_FACTORS = "rope_factors_long.weight"
MAX_LAYERS = 2**12
MAX_ROPE_BYTES = 2**12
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

    def by_layer(self, key: str, default: Any = REQUIRED) -> list[int]:
        """For a key that may have a value for each layer."""
        count = self.size("block_count", limit=MAX_LAYERS)
        values = self.model.metadata.get(f"{self.architecture}.{key}")
        if not isinstance(values, list):
            return [self.get(key, int, default)] * count
        if len(values) != count or not all(isinstance(value, int) for value in values):
            raise CheckpointError(
                f"{self.model.name} has {self.architecture}.{key} as {brief(values)}, not as a number for each layer"
            )
        return values

    def rope_factors(self, name: str) -> list[float]:
        self.shape_of(name)
        part, info = self.model.tensors[name]
        if info.type != "F32" or info.nbytes > MAX_ROPE_BYTES:
            raise self.unsupported(f"{name} of this kind")
        return np.frombuffer(part.read(info.offset, info.nbytes), np.float32).tolist()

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


def num_layers(keys: Metadata) -> int:
    count = keys.size("block_count", limit=MAX_LAYERS)
    extra = keys.get("nextn_predict_layers", int, 0)
    return count - extra if keys.has_tensor(f"blk.{count - extra}.nextn.eh_proj.weight") else count


def rope_fields(keys: Metadata, default_theta: float = 10000.0) -> Fields:
    rope = {"rope_type": "default", "rope_theta": float(keys.get("rope.freq_base", float, default_theta))}
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 1.0)) or 1.0
    if keys.has_tensor(ROPE_FACTORS):
        if factor != 1:
            raise keys.unsupported(f"{ROPE_FACTORS} together with a scaling factor")
        factors = keys.rope_factors(ROPE_FACTORS)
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


def partial_rope(keys: Metadata, head_dim: int) -> Fields:
    return rope_fields(keys) | {"partial_rotary_factor": keys.size("rope.dimension_count", head_dim) / head_dim}


def decoder_fields(keys: Metadata, kv_heads: int | None = None) -> Fields:
    heads = keys.size("attention.head_count")
    hidden_size = keys.size("embedding_length")
    return {
        "hidden_size": hidden_size,
        "num_hidden_layers": num_layers(keys),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads or keys.size("attention.head_count_kv", heads),
        "head_dim": keys.size("attention.key_length", hidden_size // heads),
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope_fields(keys),
    }


def dense_fields(keys: Metadata) -> Fields:
    fields = decoder_fields(keys) | {"intermediate_size": keys.size("feed_forward_length")}
    if keys.size("rope.dimension_count", fields["head_dim"]) != fields["head_dim"] or fields["head_dim"] % 2:
        raise keys.unsupported("RoPE on a part of each head")
    return fields | {"attention_bias": keys.has_tensor("blk.0.attn_q.bias")}
