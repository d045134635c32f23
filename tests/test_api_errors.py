"""Bad input gets one LaminaError that names the cause, before any heavy work."""

import shutil
from functools import partial, reduce

import numpy as np
import pytest
import torch
from families import edit_config
from safetensors.torch import load_file, save_file
from support import EXACT, assert_matches, random_prompts, write_checkpoint

import lamina
from lamina import LaminaError
from lamina.engine.options import Options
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
        ([[1]], {"typical_p": 0.5}, "does not support"),
        ([[1]], {"num_beams": 10**9}, "num_beams"),
        ([[1]], {"do_sample": True, "num_return_sequences": 10**9}, "num_return_sequences"),
        ([[1]], {"torch_dtype": "float32"}, "unknown option torch_dtype$"),
        ([[1]], {"max_tokens": 3}, "did you mean max_new_tokens"),
        ([[1]], {"logit_bias": {263: 1}}, "logit_bias has the token id 263"),
        ([[1]], {"logits_processor": lambda ids, scores: None}, "returned NoneType"),
        ([[1, 2]], {"attention_mask": [[1]]}, "attention_mask"),
        ([[1]], {"bad_words_ids": [[999]]}, "999"),
        ([[1, 2]], {"valid_sequence_lengths": [3]}, "valid_sequence_lengths"),
    ],
)
def test_bad_requests(llama, prompts, options, message):
    engine = lamina.load(llama.folder)
    with pytest.raises(LaminaError, match=message):
        engine.generate(prompts, **options)
    assert engine.stats.cache_allocations == ("logits_processor" in options)


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), [])


WILD_VALUES = [None, True, -1, 0, 2**63, 10**5000, 1e-320, 1e308, -1e308, float("nan"), "", "\ud800", b"x", object()]
WILD_VALUES += [[], [None], [10**30], [[1.5]], {1: None}, {1}, nested(5000), range(10**12), [range(10**12)]]
WILD_VALUES += [torch.ones(2, 2, 2), torch.empty(2, device="meta"), np.array([1, 2])]
CALLS = {
    "prompts": lambda engine, value: engine.generate(value, max_new_tokens=2),
    "a token": lambda engine, value: engine.generate([[1, value]], max_new_tokens=2),
    "a mask": lambda engine, value: engine.generate([[1, 2]], attention_mask=[[1, value]], max_new_tokens=2),
    "a config": lambda engine, value: engine.generate("a", value, max_new_tokens=2),
    "messages": lambda engine, value: engine.chat(value, max_new_tokens=2),
    "content": lambda engine, value: engine.chat([{"role": "user", "content": value}], max_new_tokens=2),
    "tool_calls": lambda engine, value: engine.chat([{"role": "assistant", "tool_calls": value}], max_new_tokens=2),
    "a switch": lambda engine, value: engine.chat("a", continue_final_message=value, max_new_tokens=2),
    "a context": lambda engine, value: engine.score([value], ["a"]),
    "a continuation": lambda engine, value: engine.score(["a"], [value]),
}


def check_wild_values(call):
    """Each either works, or gets a short LaminaError."""
    for value in WILD_VALUES:
        try:
            call(value)
        except LaminaError as error:
            message = str(error)
            assert len(message) < 400


@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
def test_wild_values_in_a_prompt(llama, call):
    check_wild_values(partial(call, lamina.load(llama.folder)))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("base", [{}, {"do_sample": True, "num_beams": 2}], ids=str)
def test_wild_values_of_any_option(llama, base):
    engine = lamina.load(llama.folder)
    for name in Options.model_fields:
        check_wild_values(lambda value, name=name: engine.generate("a", **base | {"max_new_tokens": 3, name: value}))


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
