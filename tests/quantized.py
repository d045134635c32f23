"""Rewrites tiny checkpoints in the published quantized formats. Each changes the oracle's weights to match."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from lamina.checkpoint.gguf.blocks import BLOCK_TYPES
from lamina.checkpoint.lazy import LazyTensor
from lamina.quant import Grouped, QuantizedTensor
from lamina.quant.grouped import NVFP4

MAKERS = Path(__file__).parent / "fixtures/makers"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn
# Every matrix has whole groups, on two ranks too.
EVEN_SIZES = {"vocab_size": 263, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
EVEN_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
PROJECTION = re.compile(r"layers\..*(_proj|\.w[123]|_with_mqa)\.weight$")
GROUPED_SCHEMES = {name: block_type.scheme for name, block_type in BLOCK_TYPES.items()} | {
    "nvfp4": NVFP4,
    "gptq": Grouped(128, code="int4", scale_format="float16", has_zeros=True),
    "gptq-8": Grouped(128, code="int8", scale_format="float16", has_zeros=True),
    "int4-64": Grouped(64, code="int4", scale_format="bfloat16", has_zeros=True),
    "int4-rows": Grouped(None, code="int4", scale_format="float32"),
    "int5-96": Grouped(96, code="int5", scale_format="float32", has_zeros=True),
    "int6-256": Grouped(256, code="int6", scale_format="float32", has_mins=True),
    "int8-rows": Grouped(None, code="int8", scale_format="bfloat16"),
}


def random_codes(scheme, rows, columns, seed=0):
    """A lazy tensor in a grouped scheme, with every component random."""
    generator = torch.Generator().manual_seed(seed)
    ranges = {"codes": (0, 256 if scheme.bits == 4 else 2**scheme.bits), "zeros": (0, 2**scheme.bits)}
    scale_range = {"e4m3": (1, 127), "e8m0": (120, 130), "int8": (-128, 128)}.get(scheme.scale_format)
    parts = {}
    for name, (length, dtype) in scheme.row_layout(columns).items():
        if dtype.is_floating_point:
            parts[name] = torch.randn(rows, length, generator=generator).to(dtype)
        else:
            parts[name] = torch.randint(
                *ranges.get(name, scale_range), (rows, length), generator=generator, dtype=dtype
            )
    stored = QuantizedTensor(scheme, columns, **parts)
    return LazyTensor(rows, columns, scheme, stored.slice_rows)


def rewrite(folder, oracle, store, quantization_config, is_chosen=PROJECTION.search):
    """`store` takes a module's name and its weight, and gives its tensors and the weight that they mean."""
    file = folder / "model.safetensors"
    meant = {name: tensor.clone() for name, tensor in load_file(file).items()}
    stored = {}
    for name, weight in meant.items():
        if is_chosen(name) and weight.dim() == 2:
            module = name.removesuffix(".weight")
            tensors, meant[name] = store(module, weight)
            stored |= {f"{module}.{part}": tensor.contiguous() for part, tensor in tensors.items()}
        else:
            stored[name] = weight
    save_file(meant, file, {"format": "pt"})
    oracle.load_state_dict(type(oracle).from_pretrained(folder, dtype=torch.float32).state_dict())
    file.unlink()
    save_file(stored, file, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))


def store_with_compressed_tensors(folder, oracle, layout, **arguments):
    """The package chooses the scales, writes the tensors, and says what they mean."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scale_dtype = arguments.pop("scales", torch.float32)
    args = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)

    def store(module, weight):
        height, width = args.block_structure or (1, args.group_size if (args.group_size or 0) > 0 else weight.shape[1])
        blocks = weight.unflatten(0, (-1, len(weight) if args.strategy == "tensor" else height)).unflatten(
            2, (-1, width)
        )
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        if args.strategy == "tensor":
            low, high = low[0], high[0]
        global_scale = generate_gparam(low.min(), high.max()) if args.strategy == "tensor_group" else None
        scale, zero_point = calculate_qparams(low, high, args, global_scale=global_scale)
        scale = scale.to(scale_dtype).float()
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
        if global_scale is not None:
            state["weight_global_scale"] = global_scale
        tensors = BaseCompressor.get_value_from_registry(layout).compress(state, scheme)
        if tensors["weight_scale"].dtype == torch.float32:
            tensors["weight_scale"] = scale.to(scale_dtype)
        return tensors, fake_quantize(weight, scale, zero_point, args, global_scale=global_scale)

    groups = {"group_0": {"targets": ["Linear"], "weights": json.loads(args.model_dump_json())}}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}
    rewrite(folder, oracle, store, config)


def words_of(codes, bits):
    """int32 for [rows, columns], lowest bits first."""
    stream = np.unpackbits(codes.to(torch.uint8).numpy()[..., None], axis=2, count=bits, bitorder="little")
    stream = stream.reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32))


def gptq_tensors(shape, bits, group_size, groups, generator):
    """Random codes. `groups` has each column's."""
    rows, columns = shape
    codes = torch.randint(2**bits, shape, generator=generator)
    zeros = torch.randint(2**bits, (rows, -(-columns // group_size)), generator=generator)
    scales = ((1 + torch.rand(zeros.shape, generator=generator)) * 2 / 2**bits / columns**0.5).half()
    # As GPTQModel does it.
    less_one = words_of(zeros.T, bits) - words_of(torch.ones_like(zeros.T), bits)
    qzeros = words_of((zeros.T - 1) % 8, bits) if bits == 3 else less_one
    tensors = {"qweight": words_of(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
    return tensors | {"g_idx": groups.int()}, (codes - zeros[:, groups]) * scales[:, groups].float()


def store_in_activation_order(folder, oracle, shares_orders=True):
    """As GPTQ writes it. Matrices with the same input have the same order, unless `shares_orders` is off."""
    generator = torch.Generator().manual_seed(0)
    orders = {}

    def store(module, weight):
        key = re.sub(r"([qkv]|gate|up)_proj$|w[13]$", "", module) if shares_orders else module
        groups = orders.setdefault(key, torch.randperm(weight.shape[1], generator=generator) // 64)
        return gptq_tensors(weight.shape, 4, 64, groups, generator)

    rewrite(folder, oracle, store, {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True})


def store_as_deepseek_v4(folder, oracle, fp8=True):
    """Experts in fp4 and projections in fp8, with e8m0 scales, under the names that DeepSeek publishes."""
    generator = torch.Generator().manual_seed(0)

    def store(module, weight):
        rows, columns = weight.shape
        if ".experts." in module:
            codes = torch.randint(16, weight.shape, generator=generator)
            scales = torch.randint(-6, -3, (rows, columns // 32), generator=generator).exp2()
            packed = words_of(codes, 4).view(torch.int8)
            meant = E2M1[codes] * scales.repeat_interleave(32, 1)
        else:
            scales = torch.randint(-9, -6, (-(-rows // 128), -(-columns // 128)), generator=generator).exp2()
            spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
            packed = (weight / spread).clamp(-448, 448).to(FP8)
            meant = packed.float() * spread
        return {"weight": packed, "scale": scales.to(torch.float8_e8m0fnu)}, meant

    pattern = r"\.experts\.|attn\.w(q_a|q_b|kv|o_a|o_b)\.|shared_experts" if fp8 else r"\.experts\."
    config = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    rewrite(folder, oracle, store, config | {"expert_dtype": "fp4"}, re.compile(pattern).search)
    tensors = load_file(folder / "model.safetensors")
    renames = {
        r"^model\.": "",
        r"^embed_tokens\.": "embed.",
        r"^hc_head\.hc_": "hc_head_",
        r"attn\.norm\.": "attn.kv_norm.",
    }
    for old, new in renames.items():
        tensors = {re.sub(old, new, name): tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def random_blocks(kind, shape, generator):
    """Bytes for a matrix in a ggml type. Each is one that llama.cpp's quantizer put in that place of some block."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    pool = load_file(MAKERS / "blocks.safetensors")[kind].view(-1, size)
    picks = torch.randint(len(pool), (torch.Size(shape).numel() // weights, size), generator=generator)
    return pool.gather(0, picks).view(*shape[:-1], -1).numpy()


def as_in_q4_k_m(name):
    return "Q6_K" if "attn_v" in name or "ffn_down" in name or name == "output.weight" else "Q4_K"


def write_gguf(path, oracle, type_of, **writer_options):
    """A Llama or a Mixtral. `type_of` gives each matrix's type from its name in the file."""
    config = oracle.config
    writer = gguf.GGUFWriter(path, "llama", **writer_options)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "mixtral":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    generator = torch.Generator().manual_seed(0)
    for key, parameter in oracle.named_parameters():
        if key.endswith("gate_up_proj"):
            parts = zip(["gate_proj", "up_proj"], parameter.data.chunk(2, dim=1), strict=True)
            weights = {key.replace("gate_up_proj", f"{part}.weight"): half for part, half in parts}
        else:
            weights = {key if key.endswith("weight") else f"{key}.weight": parameter.data}
        for own_key, weight in weights.items():
            _add_tensor(writer, names.get_name(own_key, [".weight"]), weight, type_of, config.head_dim, generator)
    _finish(writer)


def _add_tensor(writer, name, weight, type_of, head_dim, generator):
    kind = gguf.GGMLQuantizationType["F32" if weight.dim() == 1 or "gate_inp" in name else type_of(name)]
    if kind.name in ("F32", "F16", "BF16"):
        data = gguf.quantize(weight.contiguous().numpy().copy(), kind)
    else:
        data = random_blocks(kind.name, weight.shape, generator)
    writer.add_tensor(name, data, raw_dtype=kind)
    values = torch.from_numpy(gguf.dequantize(data, kind).copy())
    if "attn_q." in name or "attn_k." in name:  # llama.cpp rotates adjacent channels.
        values = values.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    weight.copy_(values)


def write_delta_net_gguf(path, kind, dequantize=False):
    """One Gated DeltaNet layer of Qwen3.5, whose value heads llama.cpp keeps in an order of its own."""
    writer = gguf.GGUFWriter(path, "qwen35")
    sizes = {"block_count": 1, "context_length": 512, "embedding_length": 256, "feed_forward_length": 256}
    sizes |= {"attention.head_count": 2, "attention.head_count_kv": 2, "rope.dimension_count": 32}
    sizes |= {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 4}
    for key, size in (sizes | {"ssm.inner_size": 512, "full_attention_interval": 4}).items():
        writer.add_uint32(f"qwen35.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    generator = torch.Generator().manual_seed(0)
    small = {"attn_norm.weight": [256], "post_attention_norm.weight": [256], "ssm_norm.weight": [128]}
    small |= {"ssm_a": [4], "ssm_dt.bias": [4], "ssm_conv1d.weight": [576, 4]}
    for name, shape in small.items():
        writer.add_tensor(f"blk.0.{name}", -torch.rand(shape, generator=generator).numpy())
    writer.add_tensor("output_norm.weight", torch.ones(256).numpy())
    layer = {"attn_qkv": (576, 256), "attn_gate": (512, 256), "ssm_alpha": (4, 256), "ssm_beta": (4, 256)}
    layer |= {"ssm_out": (256, 512), "ffn_gate": (256, 256), "ffn_up": (256, 256), "ffn_down": (256, 256)}
    ggml_type = gguf.GGMLQuantizationType[kind]
    for name, shape in ({"token_embd": (263, 256)} | {f"blk.0.{name}": shape for name, shape in layer.items()}).items():
        blocks = random_blocks(kind, shape, generator)
        if dequantize:
            writer.add_tensor(f"{name}.weight", gguf.dequantize(blocks, ggml_type))
        else:
            writer.add_tensor(f"{name}.weight", blocks, raw_dtype=ggml_type)
    _finish(writer)


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
