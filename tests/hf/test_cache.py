"""`lamina.Cache` in transformers' own forward and generate, against the same model without it."""

import copy

import pytest
import torch
from support import ODD_SIZES, oracle_logits, random_model, random_prompts, relative_error

import lamina

SIZES = ODD_SIZES | {"num_hidden_layers": 4, "pad_token_id": 0}
LATENT = {"kv_lora_rank": 12, "q_lora_rank": 9, "qk_rope_head_dim": 10, "qk_nope_head_dim": 7, "v_head_dim": 5}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8},
    "llama4_text": {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 30, "floor_scale": 4},
    "deepseek_v3": LATENT | {"num_key_value_heads": 6, "first_k_dense_replace": 4},
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return random_model(request.param, **SIZES | MODELS[request.param])


@pytest.fixture(scope="module")
def mixed():
    return random_model("gemma2", **SIZES | {"num_hidden_layers": 2, "sliding_window": 8})


def padded_batch():
    ids = torch.tensor(random_prompts(11, 11)).clamp(min=1)
    ids[0, :6] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "max_new_tokens": 14, "do_sample": False}


@torch.no_grad()
def feed(model, cache, tokens, sizes):
    parts = torch.tensor([tokens]).split(sizes, dim=1)
    return torch.cat([model(part, past_key_values=cache, use_cache=True).logits[0] for part in parts])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    "how", [{"max_cache_len": 64}, {"max_cache_len": 40, "fixed_shapes": True}, {"max_cache_len": None}], ids=str
)
def test_forward_in_pieces(model, attention, how):
    model.set_attn_implementation(attention)
    [tokens] = random_prompts(40)
    cache = lamina.Cache(model.config, **how)
    logits = feed(model, cache, tokens, [3, 1, 3, 1, 1, 1, 17, 1, 1, 3, 8])
    assert relative_error(logits, oracle_logits(model, tokens)) < 2e-5
    assert cache.get_seq_length() == 40


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("max_batch_size", [None, 7])
def test_generate_with_padding_and_after_a_reset(model, beams, max_batch_size):
    expected = model.generate(**padded_batch(), num_beams=beams)
    cache = lamina.Cache(model.config, 30, max_batch_size)
    for _ in range(2):
        assert torch.equal(model.generate(**padded_batch(), num_beams=beams, past_key_values=cache), expected)
        for layer in cache.layers:
            layer.keys.fill_(torch.nan)
        cache.reset()


def test_assisted_generation_crops_sliding_layers(mixed):
    ids = torch.tensor(random_prompts(5)).repeat(1, 4)
    options = {"max_new_tokens": 30, "do_sample": False}
    cache = lamina.Cache(mixed.config, 64)
    actual = mixed.generate(ids, past_key_values=cache, prompt_lookup_num_tokens=4, **options)
    assert torch.equal(actual, mixed.generate(ids, **options))


def test_each_layer_allocates_what_its_kind_needs_at_once(mixed):
    cache = lamina.Cache(config=mixed.config, max_cache_len=50, max_batch_size=3, dtype=torch.float16, device="cpu")
    assert [tuple(layer.keys.shape) for layer in cache.layers] == [(3, 2, 8, 10), (3, 2, 50, 10)]
    address = cache.layers[1].values.data_ptr()
    feed(mixed, cache, [1, 2, 3], 3)
    assert (cache.layers[1].values.data_ptr(), cache.layers[1].values.dtype) == (address, torch.float16)


@pytest.mark.parametrize("max_batch_size", [None, 2])
def test_sharded_heads_need_no_config_edit(mixed, max_batch_size):
    cache = lamina.Cache(mixed.config, 50, max_batch_size)
    keys = torch.randn(2, 1, 5, 10).bfloat16()
    assert torch.equal(cache.update(keys, -keys, 1)[1], -keys)
    assert torch.equal(cache.layers[1].keys[:, :, :5], keys)
    assert mixed.config.num_key_value_heads == 2


def test_slots_are_selected_in_place_and_crops_are_exact_or_refused(mixed):
    prompts = random_prompts(12, 12, 12)
    cache = lamina.Cache(mixed.config, 20)
    with torch.no_grad():
        mixed(torch.tensor(prompts), past_key_values=cache)
    addresses = [layer.keys.data_ptr() for layer in cache.layers]
    cache.reorder_cache(torch.tensor([1, 2, 0]))
    cache.batch_select_indices(torch.tensor([1]))
    cache.crop(-1)
    again = copy.deepcopy(cache)
    assert relative_error(feed(mixed, cache, prompts[2][11:], 1), oracle_logits(mixed, prompts[2])[11:]) < 2e-5
    assert addresses == [layer.keys.data_ptr() for layer in cache.layers]
    with pytest.raises(lamina.LaminaError, match="overwritten"):
        again.crop(-1)


def test_limits_are_refused_by_name(mixed):
    with pytest.raises(lamina.LaminaError, match="max_cache_len 9"):
        feed(mixed, lamina.Cache(mixed.config, 9), list(range(10)), 5)
    with pytest.raises(lamina.LaminaError, match="max_batch_size"):
        mixed(torch.ones(3, 2).long(), past_key_values=lamina.Cache(mixed.config, 9, max_batch_size=2))
    with pytest.raises(lamina.LaminaError, match="max_cache_len"):
        lamina.Cache(mixed.config, 0)


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_one_compiled_graph_serves_every_decode_step(mixed, kv_dtype):
    graphs = []
    [tokens] = random_prompts(24)
    torch.compiler.reset()
    compiled = torch.compile(mixed, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    cache, plain = (lamina.Cache(mixed.config, 32, kv_dtype=kv_dtype) for _ in range(2))
    feed(mixed, cache, tokens[:5], 5)
    expected = feed(mixed, plain, tokens, [5] + [1] * 19)[5:]
    assert relative_error(feed(compiled, cache, tokens[5:], 1), expected) < 2e-5
    assert len(graphs) == 1


@pytest.mark.parametrize("layer", [0, 1], ids=["sliding", "full"])
def test_a_compiled_step_past_the_capacity_fails_instead_of_wrapping(mixed, layer):
    cache = lamina.Cache(mixed.config, 12)
    keys = torch.randn(1, 2, 12, 10)
    cache.update(keys, keys, layer)
    torch.compiler.reset()
    step = torch.compile(lambda new: cache.update(new, new, layer), fullgraph=True, backend="eager")
    with pytest.raises(IndexError, match="out of bounds"):
        step(keys[:, :, :1])


def test_generate_on_a_compiled_forward(mixed, monkeypatch):
    graphs = []
    expected = mixed.generate(**padded_batch())
    torch.compiler.reset()
    forward = torch.compile(mixed.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(mixed, "forward", forward)
    assert torch.equal(mixed.generate(**padded_batch(), past_key_values=lamina.Cache(mixed.config, 32)), expected)
    assert len(graphs) == 2


class DecodeStep(torch.nn.Module):
    def __init__(self, model, held=None):
        super().__init__()
        self.model = model
        self.held = held

    def forward(self, token, cache=None):
        return self.model(token, past_key_values=cache or self.held, use_cache=True).logits[0]


@pytest.mark.parametrize(("as_input", "decomposed"), [(False, False), (True, False), (True, True)])
def test_an_exported_decode_step_advances_its_cache(mixed, as_input, decomposed):
    [tokens] = random_prompts(16)
    cache = lamina.Cache(mixed.config, 32)
    feed(mixed, cache, tokens[:5], 5)
    more = (cache,) if as_input else ()
    with torch.no_grad():
        step = torch.export.export(DecodeStep(mixed, None if as_input else cache), (torch.ones(1, 1).long(), *more))
        if decomposed:
            step = step.run_decompositions()
        step = step.module()
        logits = torch.cat([step(torch.tensor([[token]]), *more) for token in tokens[5:]])
    assert relative_error(logits, oracle_logits(mixed, tokens)[5:]) < 2e-5


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("int8", 0.05), ("fp8", 0.15), ({1: "int8"}, 0.05)], ids=str)
def test_eight_bits_survive_huge_key_biases(kv_dtype, tolerance):
    model = random_model("qwen2", **ODD_SIZES, rope_parameters={"rope_theta": 1e6})
    [tokens] = random_prompts(30)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias[[4, 19]] = 300
    cache = lamina.Cache(model.config, 30, kv_dtype=kv_dtype)
    assert relative_error(feed(model, cache, tokens, [10] + [1] * 20), oracle_logits(model, tokens)) < tolerance
    assert cache.layers[1].keys.element_size() == 1
