"""Families through the wrapper configs, the spellings and the tensor names that their makers publish."""

import json
import math
from base64 import b64encode

import pytest
import tiktoken
import transformers
from families import TINY, edit_config, transpose_experts, write_family
from safetensors.torch import load_file, save_file
from support import EXACT, NO_SPECIAL_TOKENS, assert_matches, formats_of, random_prompts, randomized, wrapper_config

import lamina
from lamina.checkpoint.bpe import SPLITTINGS

OWN_CODE = {"auto_map": {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}}


def write_wrapper(folder, wrapper, family, **fields):
    text = transformers.AutoConfig.for_model(family, **NO_SPECIAL_TOKENS | TINY[family] | fields)
    oracle = randomized(wrapper_config(wrapper, text))
    oracle.save_pretrained(folder)
    return oracle


def tensor_names(folder):
    return load_file(folder / "model.safetensors").keys()


def check(folder, oracle, caplog, **settings):
    assert_matches(lamina.load(folder, model_impl="lamina", **EXACT | settings), oracle, random_prompts(3, 20))
    assert "no use" not in caplog.text


@pytest.mark.parametrize("wrapper", ["qwen3_5", "qwen3_5_moe", "gemma4"])
def test_the_text_model_lies_under_model_language_model(tmp_path, caplog, wrapper):
    oracle = write_wrapper(tmp_path, wrapper, f"{wrapper}_text", pad_token_id=0)
    assert "model.language_model.embed_tokens.weight" in tensor_names(tmp_path)
    check(tmp_path, oracle, caplog)


def test_a_config_names_the_modules_that_stay_wide_as_the_wrapper_does(tmp_path):
    write_wrapper(tmp_path, "qwen3_5", "qwen3_5_text")
    edit_config(tmp_path, quantization_config={"quant_algo": "FP8", "ignore": ["model.language_model.layers.0*"]})
    engine = lamina.load(tmp_path, weights="random")
    formats = formats_of(engine)
    assert [formats[f"model.language_model.layers.{layer}.mlp.up_proj"] for layer in (0, 1)] == ["bfloat16", "fp8"]


def test_qwen2_vl_has_its_text_fields_at_the_top(tmp_path, caplog):
    oracle = write_family(tmp_path, "qwen2_vl_text", tie_word_embeddings=True)
    old = TINY["qwen2_vl_text"] | {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 1]}}
    del old["rope_parameters"]
    edit_config(tmp_path, ["text_config"], **old)
    tensors = load_file(tmp_path / "model.safetensors")
    renamed = {name.replace("model.language_model.", "model."): tensor for name, tensor in tensors.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    check(tmp_path, oracle, caplog)
    edit_config(tmp_path, num_hidden_layers=1)
    lamina.load(tmp_path)
    assert "no use" in caplog.text


@pytest.mark.parametrize("model_type", ["nemotron_h", "gemma4_text"])
def test_a_config_that_quantizes_the_matrices_leaves_the_tables(tmp_path, model_type):
    write_family(tmp_path, model_type, tie_word_embeddings=False)
    edit_config(tmp_path, quantization_config={"quant_algo": "FP8", "ignore": ["lm_head"]})
    formats = formats_of(lamina.load(tmp_path, weights="random"))
    assert "fp8" in formats.values()
    assert {kind for name, kind in formats.items() if "embed" in name} == {"bfloat16"}


@pytest.mark.parametrize(
    ("model_type", "field", "value"),
    [
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("glm_moe_dsa", "indexer_rope_interleave", False),
    ],
)
def test_a_published_field_with_an_unknown_value_is_refused(tmp_path, model_type, field, value):
    write_family(tmp_path, model_type, **{field: value})
    with pytest.raises(lamina.LaminaError, match=field):
        lamina.load(tmp_path, model_impl="lamina")


def test_qwen3_vl_has_its_experts_transposed(tmp_path, caplog):
    oracle = write_family(tmp_path, "qwen3_vl_moe_text")
    transpose_experts(tmp_path)
    check(tmp_path, oracle, caplog)


@pytest.mark.parametrize("trust_remote_code", [False, True])
def test_kimi_needs_none_of_its_code(tmp_path, caplog, trust_remote_code):
    k2 = write_family(tmp_path / "k2", "deepseek_v3")
    edit_config(tmp_path / "k2", model_type="kimi_k2", **OWN_CODE)
    check(tmp_path / "k2", k2, caplog, trust_remote_code=trust_remote_code)

    k25 = write_wrapper(tmp_path / "k25", "kimi_k25", "deepseek_v3")
    assert "language_model.model.embed_tokens.weight" in tensor_names(tmp_path / "k25")
    text = json.loads((tmp_path / "k25/config.json").read_text())["text_config"]
    edit_config(tmp_path / "k25", text_config=text | {"model_type": "kimi_k2"} | OWN_CODE, **OWN_CODE)
    check(tmp_path / "k25", k25, caplog, trust_remote_code=trust_remote_code)
    saved = load_file(tmp_path / "k25/model.safetensors")
    published = {name.replace("model.blocks.", "model.layers."): tensor.clone() for name, tensor in saved.items()}
    save_file(published, tmp_path / "k25/model.safetensors")
    check(tmp_path / "k25", k25, caplog, trust_remote_code=trust_remote_code)


def test_kimis_vocabulary_gives_the_tokens_that_tiktoken_does(tmp_path):
    write_family(tmp_path, "deepseek_v3", vocab_size=600)
    words = [b"th", b"he", b" t", b"the", b" the", b"12", b"123", b"  ", "中".encode()[:2], "中".encode(), b"'s", b"Ab"]
    ranks = {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *words])}
    (tmp_path / "tiktoken.model").write_text(
        "".join(f"{b64encode(key).decode()} {rank}\n" for key, rank in ranks.items())
    )
    special = {"[EOS]": len(ranks) + 1, "<|im_user|>": len(ranks) + 3}
    settings = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {str(index): {"content": text, "special": True} for text, index in special.items()},
        "eos_token": "[EOS]",
        "chat_template": "{% for m in messages %}<|im_user|>{{ m.content }}{% endfor %}",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    [pattern] = SPLITTINGS["kimi-k2"].patterns
    oracle = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    engine = lamina.load(tmp_path)
    for text in ["the theme,  then 1234567 AbAb's", "the中文the 中\n\n é🙂", "<|im_user|>hehe[EOS]"]:
        tokens = engine.tokenizer.encode(text)
        assert tokens == oracle.encode(text, allowed_special="all")
        assert engine.tokenizer.decode(tokens) == text
    assert engine.tokenizer.eos_token_id == special["[EOS]"]
    assert engine.chat("the", max_new_tokens=1).prompt_tokens == 2
    (tmp_path / "tiktoken.model").write_text("")
    with pytest.raises(lamina.LaminaError, match="lacks a token"):
        lamina.load(tmp_path)


@pytest.mark.parametrize("model_impl", ["lamina", "transformers"])
@pytest.mark.parametrize("infinity", [None, math.inf, 1e308], ids=["as transformers saves it", "bare", "nearly"])
def test_nemotrons_infinite_time_step_limit(tmp_path, model_impl, infinity):
    oracle = write_family(tmp_path, "nemotron_h")
    if infinity == 1e308 and model_impl == "transformers":
        pytest.skip("transformers cannot clamp float32 to that")
    if infinity:
        edit_config(tmp_path, time_step_limit=[0.0, infinity], **OWN_CODE)
    assert_matches(lamina.load(tmp_path, model_impl=model_impl, **EXACT), oracle, random_prompts(9), max_new_tokens=2)


@pytest.mark.parametrize("model_type", ["gemma4_text", "nemotron_h", "glm_moe_dsa", "qwen3_5_text"])
def test_the_first_layers_alone(tmp_path, model_type):
    """Gemma 4's third layer still borrows its keys, and finds its own part of the per-layer embeddings."""
    oracle = write_family(tmp_path, model_type)
    count = oracle.config.num_hidden_layers - 1
    oracle.model.layers = oracle.model.layers[:count]
    assert_matches(lamina.load(tmp_path, num_layers=count, **EXACT), oracle, random_prompts(20), max_new_tokens=2)
