"""Bad input gets one LaminaError that names the cause, before any heavy work."""

import shutil

import pytest
import torch
from families import edit_config
from safetensors.torch import load_file, save_file
from support import EXACT, assert_matches, random_prompts, write_checkpoint

import lamina
from lamina import LaminaError
from lamina.utils import host


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama.folder, tmp_path / "a model")


def test_unknown_models(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("nobody/no-such-model", str(tmp_path / "missing"), ""):
        with pytest.raises(LaminaError, match="folder"):
            lamina.load(name)
    with pytest.raises(LaminaError, match=r"no config\.json"):
        lamina.load(tmp_path)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_checkpoint(folder, kept):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(LaminaError, match="truncated"):
        lamina.load(folder)


def test_a_missing_or_misshapen_tensor_is_never_a_random_weight(folder):
    name, file = "model.layers.1.mlp.up_proj.weight", folder / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    save_file(tensors | {name: torch.zeros(74, 42)}, file)
    with pytest.raises(LaminaError, match=rf"{name} as \[74, 42\]"):
        lamina.load(folder)
    save_file({key: value for key, value in tensors.items() if key != name}, file)
    with pytest.raises(LaminaError, match=f"lacks the tensor {name}"):
        lamina.load(folder)


def test_shards_and_pickles_load(llama, tmp_path):
    llama.model.save_pretrained(tmp_path / "sharded", max_shard_size="30KB")
    llama.model.config.save_pretrained(tmp_path / "pickled")
    torch.save(llama.model.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    for name in ("sharded", "pickled"):
        assert_matches(lamina.load(tmp_path / name, **EXACT), llama.model, random_prompts(5))
    shard = sorted((tmp_path / "sharded").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(LaminaError, match=shard.name):
        lamina.load(tmp_path / "sharded")


@pytest.mark.parametrize("name", ["num_hidden_layers", "hidden_size", "head_dim", "vocab_size", "num_local_experts"])
def test_absurd_sizes_in_a_config(folder, name):
    edit_config(folder, **{name: 6 * 10**9})
    with pytest.raises(LaminaError, match=f"{name} 6,000,000,000, over the limit"):
        lamina.load(folder, weights="random")


def test_remote_code_does_not_run_untrusted(folder):
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(LaminaError, match="trust_remote_code"):
        lamina.load(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "float8"}, "bfloat16"),
        ({"max_cache_length": 5}, "did you mean max_cache_len"),
        ({"num_layers": 3}, "the model has 2"),
        ({"kv_dtype": {7: "int8"}}, "layer 7"),
        ({"device": "cuda:999"}, "cuda:999"),
        ({"device": "tpu"}, "use auto, cpu, cuda or cuda:N"),
        ({"threads": 0}, "threads"),
        ({"max_batch_size": 60_000, "max_cache_len": 10**9}, "GiB is free"),
    ],
)
def test_bad_settings(llama, settings, message):
    with pytest.raises(LaminaError, match=message):
        lamina.load(llama.folder, **settings)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("", {}, "empty"),
        ([[1], []], {}, "prompt 2 is empty"),
        ([[263]], {}, "263"),
        ([[-1]], {}, "-1"),
        ([[1.5]], {}, "integer"),
        (None, {}, "NoneType"),
        ([[1]] * 2, {"max_new_tokens": 10**9}, "GiB is free"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens"),
        ([[1]], {"max_new_token": 3}, "did you mean max_new_tokens"),
        ([[1]], {"do_sample": True, "temperature": float("nan")}, "temperature"),
        ([[1]], {"bucket_size": 0}, "bucket_size"),
        ([[1]], {"bucket_size": 8, "reuse_cache": True}, "bucket_internal"),
        ([[1]], {"no_repeat_ngram_size": 2}, "does not support"),
        ([[1]], {"bad_words_ids": [[999]]}, "999"),
        ([[1, 2]], {"valid_sequence_lengths": [3]}, "valid_sequence_lengths"),
    ],
)
def test_bad_requests(llama, prompts, options, message):
    engine = lamina.load(llama.folder)
    with pytest.raises(LaminaError, match=message):
        engine.generate(prompts, **options)
    assert engine.stats.cache_allocations == 0


def test_too_long_a_prompt(llama, tmp_path):
    write_checkpoint(tmp_path, "gpt2", vocab_size=263, n_embd=8, n_head=2, n_layer=1, n_positions=20)
    for engine in (lamina.load(tmp_path), lamina.load(llama.folder, max_cache_len=20)):
        with pytest.raises(LaminaError, match="is 20; use max_new_tokens 5 or less"):
            engine.generate(random_prompts(15), max_new_tokens=6)
        with pytest.raises(LaminaError, match="shorten"):
            engine.generate(random_prompts(20))
        assert len(engine.generate(random_prompts(15))[0].token_ids) == 5


def test_a_model_that_does_not_fit(llama, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 1000)
    with pytest.raises(LaminaError, match="GiB is free"):
        lamina.load(llama.folder)


def test_without_kernels_the_references_run_and_say_so(llama, monkeypatch, caplog):
    monkeypatch.setattr("lamina.backends.cpu.native.lib", None)
    monkeypatch.setattr("lamina.backends.cpu.native.missing_reason", "they were not built")
    assert_matches(lamina.load(llama.folder, **EXACT), llama.model, random_prompts(5))
    assert "they were not built" in caplog.text
    with pytest.raises(LaminaError, match="they were not built"):
        lamina.load(llama.folder, mode="graph")
