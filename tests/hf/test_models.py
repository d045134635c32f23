"""Families that Lamina does not define, through the transformers back end."""

import pytest
import torch
from families import edit_config
from safetensors.torch import load_file, save_file
from support import (
    EXACT,
    MODES,
    NO_SPECIAL_TOKENS,
    ODD_SIZES,
    assert_matches,
    core_of,
    random_prompts,
    randomized,
    wrapper_config,
    write_checkpoint,
)
from transformers import LlamaConfig

import lamina
from lamina.backends.cpu.tape import Tape
from lamina.hf.model import SupportedFeatures
from lamina.models import registry

SIZES = {name: size for name, size in ODD_SIZES.items() if name != "head_dim"} | {"hidden_size": 48}
PLAIN = {"vocab_size": 263, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
FAMILIES = {
    "lfm2": SIZES | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "gpt_neox": PLAIN | {"intermediate_size": 75},
    "opt": PLAIN | {"ffn_dim": 75, "word_embed_proj_dim": 48, "max_position_embeddings": 80, "pad_token_id": 1},
    "bloom": PLAIN,
    "phi3": SIZES | {"sliding_window": 8},
    "olmoe": SIZES | {"num_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": ODD_SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "mamba": {"vocab_size": 263, "hidden_size": 20, "num_hidden_layers": 2, "state_size": 4},
    "openai-gpt": {"vocab_size": 263, "n_embd": 48, "n_layer": 2, "n_head": 6},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model_type", FAMILIES)
def test_logits_match_in_ragged_batches_and_chunks(tmp_path, caplog, model_type, mode):
    oracle = write_checkpoint(tmp_path, model_type, **FAMILIES[model_type])
    has_own = model_type in registry.FAMILIES
    engine = lamina.load(tmp_path, mode=mode, model_impl="transformers" if has_own else "auto", **EXACT)
    assert has_own or "transformers' definition runs" in caplog.text
    assert ("whole sequence again" in caplog.text) == (model_type == "openai-gpt")
    for chunk in (None, 5):
        [done, *_] = assert_matches(engine, oracle, random_prompts(7, 1, 19, 7), prefill_chunk_size=chunk)
    assert_matches(engine, oracle, [random_prompts(7)[0] + done.token_ids + [5, 6]])  # on the prefix that a slot holds


@pytest.mark.parametrize("wrapper", ["idefics3", "llava_next"])
def test_a_multimodal_family_with_no_class_for_text_alone(tmp_path, cli, wrapper):
    oracle = randomized(wrapper_config(wrapper, LlamaConfig(**ODD_SIZES, **NO_SPECIAL_TOKENS)))
    oracle.save_pretrained(tmp_path / "m")
    assert_matches(lamina.load(tmp_path / "m", **EXACT), oracle, random_prompts(3, 9))
    [cell] = cli("plan", tmp_path / "m", "--bandwidth", 1, "--flops", 1, saved=True)["cells"]
    assert cell["metrics"]["cache_bytes_by_kind"].keys() == {"full"}


@pytest.fixture(scope="module")
def lfm2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lfm2")
    return folder, write_checkpoint(folder, "lfm2", **FAMILIES["lfm2"])


def test_beams_carry_recurrent_states(lfm2):
    engine = lamina.load(lfm2[0], model_impl="transformers", **EXACT)
    prompts = random_prompts(5, 9)
    assert core_of(engine).loaded.model.features == SupportedFeatures()
    for prompt, done in zip(prompts, assert_matches(engine, lfm2[1], prompts, num_beams=3), strict=True):
        expected = lfm2[1].generate(torch.tensor([prompt]), num_beams=3, max_new_tokens=8)
        assert prompt + done.token_ids == expected[0].tolist()
    with pytest.raises(lamina.LaminaError, match="recurrent"):
        engine.generate(prompts, prompt_lookup_num_tokens=3)


def test_matrices_run_on_the_kernels_in_their_storage_format(llama, monkeypatch):
    engine = lamina.load(llama.folder, model_impl="transformers", dtype="bfloat16")
    entries = []
    assert engine.stats.weight_bytes < 0.75 * sum(parameter.nbytes for parameter in llama.model.parameters())
    add = Tape.add
    monkeypatch.setattr(Tape, "add", lambda tape, entry: entries.append(entry) or add(tape, entry))
    assert_matches(engine, llama.model, random_prompts(5), tolerance=2e-2, max_new_tokens=1)
    assert len(entries) == 2 * 7 + 1


def test_speculation_on_a_ring(mistral):
    engine = lamina.load(mistral.folder, model_impl="transformers", **EXACT)
    assert_matches(engine, mistral.model, random_prompts(5, 20), assistant_model=engine, max_new_tokens=20)


@pytest.mark.parametrize("rope", [{"rope_type": "dynamic", "factor": 2.0}, {"rope_type": "longrope", "factor": 4.0}])
def test_length_dependent_rope_is_chosen_for_each_sequence(tmp_path, rope):
    if rope["rope_type"] == "longrope":
        rope = rope | {"short_factor": [1.0] * 5, "long_factor": [3.0] * 5, "original_max_position_embeddings": 16}
    positions = 16 if rope["rope_type"] == "dynamic" else 64
    write_checkpoint(
        tmp_path, **ODD_SIZES, rope_parameters=rope | {"rope_theta": 100.0}, max_position_embeddings=positions
    )
    options = {"max_new_tokens": 10, "output_logits": True, "prefill_chunk_size": 5}
    own, wrapped = (
        lamina.load(tmp_path, model_impl=impl, **EXACT).generate(random_prompts(30, 12, 3), **options)
        for impl in ("lamina", "transformers")
    )
    torch.testing.assert_close([done.logits for done in wrapped], [done.logits for done in own], rtol=0, atol=1e-4)


def test_a_feature_that_a_definition_lacks_is_never_ignored(tmp_path, caplog):
    oracle = write_checkpoint(tmp_path, **ODD_SIZES, hidden_act="mish")
    with pytest.raises(lamina.LaminaError, match="the activation 'mish'"):
        lamina.load(tmp_path, model_impl="lamina")
    assert_matches(lamina.load(tmp_path, **EXACT), oracle, random_prompts(5))
    assert "the activation 'mish'" in caplog.text


def test_a_missing_or_misshapen_tensor_is_never_a_random_weight(tmp_path):
    write_checkpoint(tmp_path, "opt", **FAMILIES["opt"])
    with pytest.raises(lamina.LaminaError, match="position limit is 80"):
        lamina.load(tmp_path).generate(random_prompts(80))
    edit_config(tmp_path, ffn_dim=76)
    with pytest.raises(lamina.LaminaError, match=r"has .*fc"):
        lamina.load(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if "fc" not in name}, file)
    with pytest.raises(lamina.LaminaError, match="lacks the tensor"):
        lamina.load(tmp_path)


def test_configs_with_byte_order_marks_load_and_an_unknown_name_is_named(tmp_path):
    oracle = write_checkpoint(tmp_path, **ODD_SIZES)
    for file in (tmp_path / "config.json", tmp_path / "generation_config.json"):
        file.write_text(file.read_text(), encoding="utf-16")
    assert_matches(lamina.load(tmp_path, model_impl="transformers", **EXACT), oracle, random_prompts(5))
    config = tmp_path / "config.json"
    config.write_text(config.read_text(encoding="utf-16").replace('"silu"', '"silly"'))
    with pytest.raises(lamina.LaminaError, match="does not know 'silly'"):
        lamina.load(tmp_path)
