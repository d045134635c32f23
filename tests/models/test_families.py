"""Every family of Lamina's own, against uncached transformers."""

import pytest
import torch
import transformers
from families import DISTINCT, TINY, VARIANTS, check_family, edit_config, write_family
from guarded import GuardedTape
from support import EXACT, NO_SPECIAL_TOKENS, assert_matches, core_of, random_model, random_prompts

import lamina
from lamina import ops
from lamina.models.registry import FAMILIES


def test_every_family_has_a_tiny_config():
    assert set(TINY) == FAMILIES


@pytest.mark.parametrize(("model_type", "fields"), [(name, {}) for name in TINY] + VARIANTS, ids=lambda v: str(v)[:40])
def test_matches_transformers(tmp_path, caplog, model_type, fields):
    long = model_type == "deepseek_v4" and not fields
    oracle = write_family(tmp_path, model_type, **fields)
    check_family(tmp_path, oracle, boundaries=[8, 128] if long else [8], chunks=(7, 100) if long else (1, 7))
    assert "no use" not in caplog.text


@pytest.mark.parametrize(
    "model_type", ["mixtral", "llama4_text", "deepseek_v3", "deepseek_v4", "qwen3_next", "nemotron_h", "glm_moe_dsa"]
)
def test_each_instruction_set_within_guard_bytes(tmp_path, monkeypatch, kernel_config, model_type):
    """Routing, pooling, the indexer and the hyper-connections, against transformers in float64."""
    oracle, tapes = write_family(tmp_path, model_type).double(), []
    engine = lamina.load(tmp_path, **EXACT)

    def guarded_dispatcher(**_):
        tapes.append(GuardedTape(kernel_config))
        return tapes[-1]

    monkeypatch.setattr(core_of(engine).runner.backend, "dispatcher", guarded_dispatcher)
    assert_matches(engine, oracle, random_prompts(2, 131), static_shapes=False, prefill_chunk_size=50)
    assert tapes
    for tape in tapes:
        tape.check_guards()


@pytest.mark.parametrize(
    "model_type", ["mixtral", "qwen3_moe", "deepseek_v3", "deepseek_v4", "qwen3_next", "nemotron_h", "minimax_m2"]
)
def test_checkpoints_in_transformers_own_layout(tmp_path, model_type):
    oracle = random_model(model_type, **TINY[model_type])
    oracle.save_pretrained(tmp_path, save_original_format=False)
    assert_matches(lamina.load(tmp_path, model_impl="lamina", **EXACT), oracle, random_prompts(21))


@pytest.mark.parametrize(
    "model_type", ["llama4_text", "deepseek_v3", "deepseek_v4", "gemma4_text", "glm_moe_dsa", "qwen3_5_text"]
)
def test_every_cache_kind_reorders_rolls_back_grows_and_resumes(tmp_path, model_type):
    rates = {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6}}
    oracle = write_family(tmp_path / "a", model_type, **rates if model_type == "deepseek_v4" else {})
    write_family(tmp_path / "draft", "llama")
    engine, prompts = lamina.load(tmp_path / "a", **EXACT), random_prompts(3, 14)
    for options in [
        {"num_beams": 3},
        {"assistant_model": tmp_path / "draft"},
        {"bucket_size": 3},
        {"use_flash_attention": False},
    ]:
        done = assert_matches(engine, oracle, prompts, max_new_tokens=20, **options)[1]
    for cut in (33, 31, 24):
        assert_matches(engine, oracle, [[*(prompts[1] + done.token_ids)[:cut], 1, 2]])


def test_the_latent_cache_holds_only_the_latent_and_the_rotary_key(tmp_path):
    write_family(tmp_path, "deepseek_v3")
    assert lamina.load(tmp_path, max_batch_size=3, max_cache_len=50).stats.cache_bytes == 2 * 3 * 50 * (21 + 10) * 2


@pytest.mark.parametrize("wrapper", ["llama4", "gemma3"])
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, caplog, wrapper):
    text = random_model(f"{wrapper}_text", **TINY[f"{wrapper}_text"])
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14, "projector_input_dim": 8, "projector_output_dim": 8}
    config = transformers.AutoConfig.for_model(wrapper, text_config=text.config.to_dict(), vision_config=vision)
    config.update({"mm_tokens_per_image": 4} | NO_SPECIAL_TOKENS)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    getattr(whole.get_decoder(), "model", whole.get_decoder()).load_state_dict(text.model.state_dict())
    whole.get_output_embeddings().load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    assert_matches(lamina.load(tmp_path, model_impl="lamina", **EXACT), text, random_prompts(20))
    assert "no use" not in caplog.text
    assert len(lamina.load(tmp_path, num_layers=1).generate([[1]], max_new_tokens=2)[0].token_ids) == 2
    assert "include no full_attention" in caplog.text


def test_version_4_spellings(tmp_path):
    gemma = write_family(tmp_path / "gemma", "gemma3_text", rope_theta=500.0, rope_local_base_freq=20.0)
    old = {"rope_theta": 500.0, "rope_local_base_freq": 20.0, "rope_scaling": None, "sliding_window_pattern": 2}
    edit_config(tmp_path / "gemma", ["rope_parameters", "layer_types", "_sliding_window_pattern"], **old)
    v4 = write_family(tmp_path / "v4", "deepseek_v4")
    old = {"compress_ratios": [0, 4, 128], "num_hash_layers": 1}
    edit_config(tmp_path / "v4", ["rope_parameters", "layer_types", "mlp_layer_types", "partial_rotary_factor"], **old)
    for name, oracle in (("gemma", gemma), ("v4", v4)):
        assert_matches(lamina.load(tmp_path / name, model_impl="lamina", **EXACT), oracle, random_prompts(20))


@pytest.mark.parametrize("model_type", DISTINCT)
def test_random_weights_stay_sane_through_many_layers(tmp_path, model_type):
    fields = {
        name: value for name, value in TINY[model_type].items() if not name.endswith(("types", "layer", "layers"))
    }
    if "hybrid_override_pattern" in fields:
        fields["hybrid_override_pattern"] *= 10
    transformers.AutoConfig.for_model(model_type, **fields, num_hidden_layers=40).save_pretrained(tmp_path)
    engine, chosen = lamina.load(tmp_path, weights="random"), {}
    routers = [module for module in core_of(engine).loaded.model.modules() if hasattr(module, "routing")]

    def count_experts(router, inputs, outputs):
        ops.tap(outputs[0], lambda topk_ids: chosen.update({router: topk_ids.unique().numel()}))

    for router in routers:
        router.register_forward_hook(count_experts)
    logits = engine.logits(random_prompts(200)[0])
    assert 0.2 < logits.std() < 5
    assert all(chosen[router] >= router.routing.num_experts * 0.6 for router in routers)
    assert torch.equal(logits, lamina.load(tmp_path, weights="random").logits(random_prompts(200)[0]))
