"""Greedy decoding, beams and the logits processors against transformers' `generate`; sampling against its maths."""

import numpy as np
import pytest
import torch
import transformers
from support import EXACT, MODES, ODD_SIZES, assert_matches, core_of, oracle_logits, random_prompts, write_checkpoint

import lamina
from lamina import ops
from lamina.backends import host_backend
from lamina.engine.options import Options
from lamina.engine.sampler import token_filter

ENDS = list(range(0, 263, 9))  # Many, so that some beams end early.


def transformers_tokens(model, prompt, **options):
    rows = model.generate(torch.tensor([prompt]), do_sample=False, pad_token_id=-1, **options)[:, len(prompt) :]
    return [[token for token in row if token != -1] for row in rows.tolist()]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A sliding layer and a full one."""
    folder, kinds = tmp_path_factory.mktemp("mixed"), ["sliding_attention", "full_attention"]
    return folder, write_checkpoint(
        folder, "qwen2", **ODD_SIZES, use_sliding_window=True, sliding_window=8, layer_types=kinds
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.7},
        {"eos_token_id": ENDS, "min_new_tokens": 9},
        {"bad_words_ids": [[token] for token in range(100)] + [[a, b] for a in range(100, 263, 3) for b in (150, 201)]},
        {"no_repeat_ngram_size": 2, "suppress_tokens": list(range(8, 263))},
        {"no_repeat_ngram_size": 3, "suppress_tokens": list(range(4, 263)), "num_beams": 2},
        {
            "logits_processor": transformers.LogitsProcessorList(
                [transformers.SequenceBiasLogitsProcessor([[[5], 2.0]])]
            )
        },
        {"num_beams": 3},
        {
            "num_beams": 3,
            "num_return_sequences": 2,
            "repetition_penalty": 1.3,
            "min_new_tokens": 3,
            "eos_token_id": ENDS,
        },
        {"num_beams": 4, "num_return_sequences": 4, "eos_token_id": ENDS, "length_penalty": 2.0},
        {"num_beams": 2, "eos_token_id": ENDS, "early_stopping": True, "length_penalty": 0.0},
        {"num_beams": 2, "eos_token_id": ENDS, "early_stopping": "never"},
    ],
    ids=lambda options: ",".join(options),
)
def test_tokens_equal_transformers(mixed, mode, options):
    prompts, options = random_prompts(5, 13, 9), options | {"max_new_tokens": 16}
    engine = lamina.load(mixed[0], mode=mode, max_batch_size=8, **EXACT)
    completions = assert_matches(engine, mixed[1], prompts, ignore_eos=False, **options)
    expected = [tokens for prompt in prompts for tokens in transformers_tokens(mixed[1], prompt, **options)]
    assert [done.token_ids for done in completions] == expected


@pytest.mark.parametrize("kv_dtype", ["int8", "fp8"])
def test_beams_carry_a_quantized_caches_scales(mixed, kv_dtype):
    engine, prompts = lamina.load(mixed[0], kv_dtype=kv_dtype), random_prompts(5, 13)
    completions = engine.generate(prompts, num_beams=3, max_new_tokens=14, output_logits=True)
    for prompt, done in zip(prompts, completions, strict=True):
        alone = engine.logits(prompt + done.token_ids[:-1])[len(prompt) - 1 :]
        torch.testing.assert_close(done.logits, alone, rtol=0, atol=1e-2)


@pytest.mark.parametrize("top_k", [0, 1, 40])
@pytest.mark.parametrize(("top_p", "min_p"), [(1, 0), (0.9, 0), (0.3, 0), (0, 0), (1, 0.1), (0.95, 0.02)])
@pytest.mark.parametrize("spread", [0.5, 4])
def test_sampling_keeps_what_transformers_keeps(top_k, top_p, min_p, spread):
    scores = spread * torch.randn(1, 5000, generator=torch.Generator().manual_seed(0))
    options = Options(do_sample=True, temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p)
    [weights] = host_backend(1).call(ops.sampling_weights, scores, token_filter(options))
    warpers = [transformers.TemperatureLogitsWarper(0.7), transformers.TopKLogitsWarper(top_k or 5000)]
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    actual = weights / weights.sum()
    np.testing.assert_allclose(
        actual, transformers.LogitsProcessorList(warpers)(None, scores).softmax(-1)[0], atol=1e-6
    )


def test_samples_follow_the_distribution(llama):
    engine, [prompt] = lamina.load(llama.folder, **EXACT), random_prompts(4)
    options = {"do_sample": True, "top_k": 6, "temperature": 0.5, "seed": 0, "max_new_tokens": 1}
    drawn = [done.token_ids[0] for done in engine.generate([prompt], num_return_sequences=3000, **options)]
    top = oracle_logits(llama.model, prompt)[-1].topk(6)
    expected = 3000 * (top.values / 0.5).softmax(-1)
    counts = torch.tensor([drawn.count(token) for token in top.indices.tolist()])
    assert counts.sum() == 3000
    assert ((counts - expected) ** 2 / expected).sum() < 20.5  # chi-square, 5 degrees of freedom, p = 0.001


def test_a_seed_repeats_whatever_the_batch(llama):
    engine, prompts = lamina.load(llama.folder, **EXACT), random_prompts(4, 9)

    def sample(prompts, seed):
        return engine.generate(prompts, do_sample=True, seed=seed, max_new_tokens=20)

    assert sample(prompts, 1) == sample(prompts[:1], 1) + sample(prompts[1:], 1) != sample(prompts, 2)
    assert sample(prompts, None) != sample(prompts, None)


def test_stop_strings_may_span_tokens(llama):
    engine, ascii_only = lamina.load(llama.folder), [[token] for token in range(94, 263)]
    text = engine.generate("abc", max_new_tokens=30, bad_words_ids=ascii_only)[0].text
    [done] = engine.generate("abc", max_new_tokens=30, bad_words_ids=ascii_only, stop_strings=["\n\n", text[7:10]])
    assert (done.text, done.finish_reason) == (text[: text.index(text[7:10]) + 3], "stop")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "seed": 3, "top_k": 2}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("drafter", ["lookup", "itself", "another"])
@pytest.mark.parametrize("is_adaptive", [False, True])
def test_speculation_changes_no_token(mixed, mistral, mode, sampling, drafter, is_adaptive):
    engine = lamina.load(mixed[0], mode=mode, max_batch_size=2, **EXACT)
    prompts, options = [prompt * 3 for prompt in random_prompts(1, 4, 7)], sampling | {"max_new_tokens": 40}
    drafts = {"assistant_model": engine if drafter == "itself" else mistral.folder}
    drafts = {"prompt_lookup_num_tokens": 5} if drafter == "lookup" else drafts
    drafts["adaptive_speculation"] = is_adaptive
    assert assert_matches(engine, mixed[1], prompts, **options | drafts) == engine.generate(prompts, **options)


def test_right_drafts_save_steps(mixed, monkeypatch):
    engine, steps = lamina.load(mixed[0], **EXACT), []
    run = core_of(engine).runner.run
    monkeypatch.setattr(core_of(engine).runner, "run", lambda *args: steps.append(1) or run(*args))
    options = {"max_new_tokens": 41, "adaptive_speculation": False}
    engine.generate(random_prompts(5), assistant_model=engine, num_assistant_tokens=3, **options)
    assert len(steps) == 1 + 10
    steps.clear()
    engine.generate([[7] * 9], prompt_lookup_num_tokens=7, bad_words_ids=[[t] for t in range(263) if t != 7], **options)
    assert len(steps) == 1 + 5
