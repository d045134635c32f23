import pytest
import torch
from families import check_family, edit_config
from support import EXACT, MODES, ODD_SIZES, TOLERANCE, assert_matches, random_prompts, relative_error, write_checkpoint

import lamina

ORIGINAL = {"original_max_position_embeddings": 16}
ROPES = {
    "default": {"rope_theta": 777.0},
    "linear": {"factor": 3.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"factor": 4.0, **ORIGINAL},
    "proportional": {"partial_rotary_factor": 0.6},
    "dynamic": {"factor": 2.0},
    "longrope": {"short_factor": [1, 1.1, 1.2, 1.3, 1.4], "long_factor": [2, 3, 4, 5, 6], "factor": 4.0, **ORIGINAL},
}


def write_with_rope(folder, kind, **more):
    parameters = {"rope_type": kind, "rope_theta": 100.0} | ROPES[kind] | more
    positions = 16 if kind == "dynamic" else 64
    return write_checkpoint(folder, **ODD_SIZES, rope_parameters=parameters, max_position_embeddings=positions)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 6},
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
        {"hidden_act": "gelu_new", "rms_norm_eps": 0.1},
    ],
    ids=str,
)
def test_matches_transformers(tmp_path, fields):
    check_family(tmp_path, write_checkpoint(tmp_path, **ODD_SIZES | fields))


def test_mistral(mistral):
    check_family(*mistral, boundaries=[8])


@pytest.mark.parametrize(
    "fields", [{}, {"n_inner": 51, "scale_attn_by_inverse_layer_idx": True}, {"scale_attn_weights": False}], ids=str
)
def test_gpt2(tmp_path, fields):
    sizes = {"vocab_size": 263, "n_embd": 33, "n_head": 3, "n_layer": 2, "n_positions": 50}
    check_family(tmp_path, write_checkpoint(tmp_path, "gpt2", **sizes | fields))


def test_every_rope_type_is_covered():
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    assert set(ROPE_INIT_FUNCTIONS) <= set(ROPES)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        *((kind, {}) for kind in ROPES if kind not in ("dynamic", "longrope")),
        ("yarn", {"attention_factor": 0.8, "beta_fast": 2.0, "beta_slow": 0.3, "truncate": False}),
        ("yarn", {"mscale": 0.7, "mscale_all_dim": 1.3}),
    ],
    ids=str,
)
def test_rope_types(tmp_path, kind, more):
    check_family(tmp_path, write_with_rope(tmp_path, kind, **more), chunks=())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_length_dependent_rope_follows_transformers_cached_run(tmp_path, kind, mode):
    write_with_rope(tmp_path, kind)
    engine, prompts = lamina.load(tmp_path, mode=mode, **EXACT), random_prompts(3, 12, 30)
    prompts.append(prompts[2][:14])  # A prefix of a row that has crossed the switch.
    for group in (prompts[:3], prompts[3:]):
        completions = engine.generate(group, max_new_tokens=10, output_logits=True, prefill_chunk_size=5)
        for prompt, done in zip(group, completions, strict=True):
            model, cache, expected = write_with_rope(tmp_path / "oracle", kind), None, []  # It keeps state.
            for tokens in [prompt, *([token] for token in done.token_ids[:-1])]:
                with torch.no_grad():
                    output = model(torch.tensor([tokens]), past_key_values=cache, use_cache=True)
                cache = output.past_key_values
                expected.append(output.logits[0, -1])
            assert relative_error(done.logits, torch.stack(expected)) <= TOLERANCE


def test_version_4_spellings(tmp_path):
    oracle = write_with_rope(tmp_path, "linear", rope_theta=321.0)
    scaling = {"type": "linear", "factor": 3.0}
    edit_config(tmp_path, ["rope_parameters", "dtype"], rope_theta=321.0, rope_scaling=scaling, torch_dtype="float32")
    assert_matches(lamina.load(tmp_path, kv_dtype="float32"), oracle, random_prompts(20))


def test_an_unknown_rope_type_is_never_run_as_the_default(tmp_path):
    write_checkpoint(tmp_path, **ODD_SIZES)
    edit_config(tmp_path, rope_parameters={"rope_type": "spiral", "rope_theta": 100.0})
    with pytest.raises(lamina.LaminaError, match="spiral"):
        lamina.load(tmp_path)
