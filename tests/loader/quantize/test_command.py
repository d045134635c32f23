"""`lamina quantize`, with transformers and compressed-tensors as the readers of what it saves."""

import re
import shutil
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from families import write_family
from quantized import EVEN_SIZES, MAKERS
from safetensors.torch import load_file, save_file
from support import EXACT, assert_matches, formats_of, oracle_logits, random_prompts, write_checkpoint

import lamina

SHORT = ["--max-tokens", 256, "--context", 32]
WHOLE_GROUPS = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16}
SIZES = {
    "gptj": {"n_embd": 64},
    "qwen3_moe": WHOLE_GROUPS | {"moe_intermediate_size": 64},
    "deepseek_v3": {"hidden_size": 96, "intermediate_size": 64, "moe_intermediate_size": 64},
}
SIZES |= dict.fromkeys(["qwen3_5_moe_text", "qwen3_next", "nemotron_h"], SIZES["qwen3_moe"])
SIZES |= dict.fromkeys(["deepseek_v32", "glm_moe_dsa"], SIZES["deepseek_v3"])
LATER = [
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "qwen3_next",
    "nemotron_h",
    "lfm2",
    "gemma4_text",
    "deepseek_v32",
    "glm_moe_dsa",
    "phi3",
    "smollm3",
    "ministral",
    "minimax_m2",
]


def saved_by_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def kl_divergence(expected, actual):
    expected, actual = expected.log_softmax(1), actual.log_softmax(1)
    return float((expected.exp() * (expected - actual)).sum(1).mean())


@pytest.mark.parametrize(
    "model_type", ["llama", "qwen3", "gemma2", "gptj", "mixtral", "qwen3_moe", "llama4_text", "deepseek_v3", *LATER]
)
def test_lamina_and_transformers_read_the_same_model(cli, tmp_path, caplog, model_type):
    write_family(tmp_path / "original", model_type, **SIZES.get(model_type, WHOLE_GROUPS))
    cli("quantize", "original", "--output", "saved", *SHORT)
    engine = lamina.load("saved", **EXACT)
    assert not [record for record in caplog.records if record.name == "lamina"]
    assert_matches(engine, saved_by_transformers("saved"), random_prompts(9), max_new_tokens=3)
    assert "int4" in formats_of(engine).values()
    planned = lamina.load("saved", weights="random", **EXACT)
    assert planned.stats.weight_bytes == pytest.approx(engine.stats.weight_bytes, rel=0.02)


@pytest.mark.parametrize("quant", ["int8", "fp8", "nvfp4"])
def test_the_other_formats_in_several_shards(cli, tmp_path, monkeypatch, quant):
    monkeypatch.setattr("lamina.loader.quantize.saving.SHARD_BYTES", 10**5)
    write_checkpoint(tmp_path / "original", **EVEN_SIZES).bfloat16().save_pretrained(tmp_path / "original")
    cli("quantize", "original", "--quant", quant, "--output", "saved", *SHORT)
    engine = lamina.load("saved", **EXACT)
    assert formats_of(engine)["model.layers.0.mlp.up_proj"] == quant
    assert (tmp_path / "saved/model.safetensors.index.json").exists()
    # compressed-tensors decodes fp4 in bfloat16.
    dtype, tolerance = (torch.bfloat16, 0.05) if quant == "nvfp4" else (torch.float32, 2e-4)
    oracle = transformers.AutoModelForCausalLM.from_pretrained("saved", dtype=dtype)
    assert_matches(engine, oracle, random_prompts(9), tolerance, max_new_tokens=3)


@pytest.fixture
def text(tmp_path):
    """A model with a tokenizer, in "original", and a text for it."""
    write_checkpoint(tmp_path / "original", tokenizer=True, **EVEN_SIZES)
    (tmp_path / "text.txt").write_text(topics["formatstrings"][:4608].encode("ascii", "replace").decode())
    return tmp_path / "text.txt"


def test_the_reported_kl_is_that_of_other_text_and_beats_plain_rounding(cli, text):
    printed = cli("quantize", "original", "--output", "saved", "--text", text)
    assert "calibrated on 4,096 tokens" in printed.out
    assert "quantizing: 50%" in printed.err
    saved = lamina.load("saved")
    tokens = saved.tokenizer(text.read_text()).input_ids[4096:]
    expected = oracle_logits(saved_by_transformers("original"), tokens)
    kl = kl_divergence(expected, saved.logits(tokens))
    assert float(re.search(r"512 other tokens: mean KL ([\d.]+),", printed.out)[1]) == pytest.approx(kl, rel=0.05)
    [cell] = cli("eval", "saved", "--reference", "original", "--text", text, saved=True)["cells"]
    assert 0 < cell["metrics"]["kl_divergence"] < 1.2 * kl
    assert kl < 0.5 * kl_divergence(expected, lamina.load("original", quant="int4").logits(tokens))


def test_the_size_allows_the_most_sensitive_matrix_to_stay_wide(cli, text, tmp_path):
    file = tmp_path / "original/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.down_proj.weight"] *= 0.01
    tensors["model.layers.0.self_attn.v_proj.weight"] *= 10
    save_file(tensors, file)
    refusal = cli("quantize", "original", "--output", "saved", "--max-size", "1kB", status=2).err
    size = int(re.search(r"takes ([\d,]+) bytes", refusal)[1].replace(",", "")) + 4000
    cli("quantize", "original", "--output", "saved", "--max-size", f"{size}B", *SHORT)
    assert sum(tensor.nbytes for tensor in load_file("saved/model.safetensors").values()) <= size
    wide = [name for name, scheme in formats_of(lamina.load("saved")).items() if scheme == "int8"]
    assert sorted(wide) == ["lm_head", "model.layers.0.self_attn.v_proj"]


def test_a_seed_gives_the_same_files(cli, text, tmp_path):
    for output, seed in [("first", 1), ("second", 1), ("third", 2)]:
        cli("quantize", "original", "--output", output, "--seed", seed, *SHORT)
    first, second, third = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("first", "second", "third")
    )
    assert first == second != third


def test_a_failure_leaves_nothing_and_overwrites_nothing(cli, text, tmp_path):
    assert "is there already" in cli("quantize", "original", "--output", "original", status=2).err
    file = tmp_path / "original/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.nan
    save_file(tensors, file)
    error = cli("quantize", "original", "--output", "saved", "--text", text, *SHORT, status=2).err
    assert "layers.1.mlp.down_proj has weights that are not finite" in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["original", "text.txt"]


def test_what_cannot_be_quantized_is_refused(cli, text, tmp_path):
    write_family(tmp_path / "gpt2", "gpt2")
    shutil.copytree(MAKERS / "awq", tmp_path / "awq")
    (tmp_path / "short.txt").write_text("Too short.")
    for words, cause in [
        (["gpt2"], "transposed"),
        (["awq"], "quantized already"),
        ([MAKERS / "llama.gguf"], "is a GGUF"),
        (["original", "--text", "short.txt"], "too few"),
    ]:
        assert cause in cli("quantize", *words, "--output", "saved", status=2).err


def test_a_checkpoint_that_an_earlier_version_saved_still_opens():
    folder = MAKERS.parent / "saved-int4"
    engine = lamina.load(folder, **EXACT)
    assert set(formats_of(engine).values()) == {"int4", "int8"}
    assert_matches(engine, saved_by_transformers(folder), random_prompts(9, vocab=32))
