"""Faults that users of other engines have reported, each with the small case that shows it."""

import json
import shutil

import pytest
import torch
from support import (
    EXACT,
    MODES,
    ODD_SIZES,
    assert_matches,
    cache_tensors,
    on_this_thread,
    random_prompts,
    write_checkpoint,
)

import lamina
from lamina.backends.reference.memory import TensorTracker


@pytest.fixture(params=MODES)
def load(request):
    return lambda folder, **settings: lamina.load(folder, mode=request.param, **EXACT | settings)


def test_no_state_leaks_between_calls(llama, load):
    engine = load(llama.folder)
    for seed, (length, new) in enumerate([(60, 4), (3, 4), (3, 40)]):
        assert_matches(engine, llama.model, random_prompts(length, seed=seed), max_new_tokens=new)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_nan_in_unused_entries_is_never_read(request, load, family):
    tiny = request.getfixturevalue(family)
    engine = load(tiny.folder, max_batch_size=3, max_cache_len=64)
    for tensor in cache_tensors(engine):
        tensor.fill_(torch.nan)
    assert_matches(engine, tiny.model, random_prompts(1, 19))


@pytest.mark.parametrize("capacity", [20, 40, 4096])
def test_capacity_does_not_matter(llama, load, capacity):
    assert_matches(load(llama.folder, max_cache_len=capacity), llama.model, random_prompts(12))


@pytest.mark.parametrize("chunk", [1, 4, 7, 999])
def test_chunked_prefill_keeps_positions(llama, load, chunk):
    assert_matches(load(llama.folder), llama.model, random_prompts(5, 19), prefill_chunk_size=chunk)


def test_a_prompt_longer_than_one_step(llama, load):
    assert_matches(load(llama.folder), llama.model, random_prompts(700, 3, 400), max_new_tokens=2)


@pytest.mark.parametrize("length", [6, 7, 8, 9])
def test_a_sliding_cache_as_it_fills(mistral, load, length):
    engine = load(mistral.folder)
    assert_matches(engine, mistral.model, random_prompts(length), max_new_tokens=20)
    assert engine.stats.cache_bytes == 2 * 2 * 2 * 8 * 10 * 4  # layers, keys and values, heads, window, dim, bytes


@pytest.mark.parametrize("chunk", [3, 8, 16])
def test_a_prefill_chunk_evicts_no_key_that_it_needs(mistral, load, chunk):
    assert_matches(load(mistral.folder), mistral.model, random_prompts(37), max_new_tokens=24, prefill_chunk_size=chunk)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("internal", [False, True])
def test_no_context_is_lost_at_a_buckets_edge(request, load, family, internal):
    tiny = request.getfixturevalue(family)
    for prompts in [random_prompts(7), random_prompts(8), random_prompts(9), random_prompts(7, 8, 9)]:
        options = {"bucket_size": 8, "bucket_internal": internal, "max_new_tokens": 27}
        assert_matches(load(tiny.folder), tiny.model, prompts, **options)


def test_warm_calls_record_and_allocate_nothing(llama):
    engine = lamina.load(llama.folder)
    engine.generate(random_prompts(40, 40, 40), max_new_tokens=10)
    warm = engine.stats
    for call in range(30):
        engine.generate(random_prompts(*range(call + 1, call + 2 + call % 3), seed=call), max_new_tokens=1 + call % 10)
    assert engine.stats == warm
    assert (warm.graphs_recorded, warm.cache_allocations) == (1, 1)


def test_any_end_token_of_the_checkpoint_stops_its_sequence(llama, tmp_path):
    prompts = random_prompts(4, 9, 6)
    free = [done.token_ids for done in lamina.load(llama.folder).generate(prompts, max_new_tokens=12)]
    ends = [free[0][2], free[1][7]]
    folder = shutil.copytree(llama.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    completions = lamina.load(folder).generate(prompts, max_new_tokens=12)
    for tokens, done in zip(free, completions, strict=True):
        end = next((index + 1 for index, token in enumerate(tokens) if token in ends), None)
        assert (done.token_ids, done.finish_reason) == (tokens[:end], "stop" if end else "length")
    assert len(completions[0].token_ids) != len(completions[1].token_ids)


def test_prefill_builds_only_the_last_logits(tmp_path, load):
    write_checkpoint(tmp_path, **ODD_SIZES | {"vocab_size": 262_144, "hidden_size": 12, "num_hidden_layers": 1})
    engine = on_this_thread(load(tmp_path))
    with TensorTracker() as allocations:
        engine.generate(random_prompts(2048), max_new_tokens=2)
    assert 0 < allocations.peak < 2**26
