"""A Llama checkpoint in the peers' own formats, made once under build/."""

import ctypes
import re
import subprocess
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

FOLDER = Path(__file__).parents[2] / "build/peers"


def _made_once(name: str, make: Callable[[Path], object]) -> Path:
    path = FOLDER / re.sub(r"\W", "-", name)
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        make(partial := path.with_suffix(".partial"))
        partial.rename(path)
    return path


def for_ctranslate2(model: str) -> Path:
    from ctranslate2.converters import TransformersConverter

    return _made_once(f"{model}-ct2", lambda path: TransformersConverter(model).convert(str(path), force=True))


def for_llama_cpp(model: str, kind: str, quantizer: Path | None = None) -> Path:
    """`kind` is a type such as F16 or Q4_K_M. `quantizer` is the llama-quantize of another build."""
    source = _made_once(f"{model}-F16-gguf", lambda path: _write_gguf(model, path))
    if kind == "F16":
        return source
    if quantizer:
        name = f"{model}-{kind}-{zlib.crc32(bytes(quantizer)):x}-gguf"
        return _made_once(
            name, lambda path: subprocess.run([quantizer, source, path, kind], check=True, capture_output=True)
        )
    return _made_once(f"{model}-{kind}-gguf", lambda path: _quantize(source, kind, path))


def _quantize(source: Path, kind: str, path: Path) -> None:
    import llama_cpp

    how = llama_cpp.llama_model_quantize_default_params()
    how.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(how)):
        raise RuntimeError(f"llama.cpp could not write {kind}")


def _write_gguf(name: str, path: Path) -> None:
    import gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")  # Every engine gets token ids.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.requires_grad_(False).named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp turns adjacent channels.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(key, [".weight"]), (weight.half() if weight.dim() > 1 else weight).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
