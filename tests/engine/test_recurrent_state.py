"""What the engine does with pages, it does with recurrent states and rings too: through rollback and snapshots."""

import pytest
import torch
from families import write_family
from support import (
    EXACT,
    assert_matches,
    byte_tokenizer,
    core_of,
    forcing,
    oracle_logits,
    random_prompts,
    relative_error,
)

import lamina
from lamina.engine.admission import SNAPSHOT_MARGIN

HYBRIDS = ["qwen3_5_text", "nemotron_h", "lfm2"]
# As Qwen's does, it opens the reasoning for the model, and drops it from the answers that are past.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}<end>{% endfor %}assistant: <think>"
)


@pytest.fixture(scope="module", params=[*HYBRIDS, "gpt_oss"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    oracle = write_family(folder, request.param)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder, oracle


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_turn_reads_only_what_follows_the_last_snapshot_though_the_reasoning_is_dropped(model, mode):
    folder, oracle = model
    engine = lamina.load(folder, mode=mode, **EXACT)
    answer = "Let me think about that for a while.</think>Yes."
    messages = []
    last_prompt = []
    for turn in range(3):
        messages.append({"role": "user", "content": f"Question {turn}: " + "is it so? " * 5})
        prompt = engine.tokenizer.apply_chat_template(messages, return_dict=False)
        done = engine.chat(messages, output_logits=True, **forcing(engine.tokenizer.encode(answer)))
        assert done.cached_tokens == max(0, len(last_prompt) - SNAPSHOT_MARGIN)
        expected = oracle_logits(oracle, prompt + done.token_ids[:-1])[len(prompt) - 1 :]
        assert relative_error(done.logits, expected) < 2e-4
        messages.append({"role": "assistant", "content": answer})
        last_prompt = prompt


def test_the_snapshot_before_many_tool_calls_outlasts_theirs(model):
    engine = lamina.load(model[0], max_snapshots=3, max_batch_size=1, max_cache_len=512, **EXACT)
    history, *results = random_prompts(40, *[40] * 5)
    for cached in (0, 40 - SNAPSHOT_MARGIN, 80 - SNAPSHOT_MARGIN):
        [done] = assert_matches(engine, model[1], [history], max_new_tokens=2)
        assert done.cached_tokens == cached
        text = history
        for result in results:
            text = text + done.token_ids + result
            [done] = engine.generate([text], max_new_tokens=2)
            assert done.cached_tokens == len(text) - len(result) - 1
        history = history + results[0]  # The user's next turn, for which the calls are rewritten.


def test_a_snapshot_that_does_not_fit_fails_nothing(model, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("lamina.cache.snapshots.KVCache", run_out)
    engine = lamina.load(model[0], **EXACT)
    assert_matches(engine, model[1], random_prompts(60), max_new_tokens=2)
    assert engine.stats.snapshot_bytes == 0


def test_a_text_that_goes_on_needs_no_snapshot(model):
    engine = lamina.load(model[0], max_snapshots=0, **EXACT)
    [prompt] = random_prompts(70)
    [first] = assert_matches(engine, model[1], [prompt])
    [second] = assert_matches(engine, model[1], [[*prompt, *first.token_ids, 5, 6]])
    [third] = assert_matches(engine, model[1], [[*prompt, 7]])
    assert (second.cached_tokens, third.cached_tokens, engine.stats.snapshot_bytes) == (77, 0, 0)


def test_a_snapshot_is_taken_where_two_texts_part(model):
    engine = lamina.load(model[0], **EXACT)
    system, *questions = random_prompts(75, 40, 40, 40)
    cached = [assert_matches(engine, model[1], [system + question])[0].cached_tokens for question in questions]
    assert cached == [0, 0, 75]


def test_snapshots_are_bounded_and_the_least_recently_used_goes(model):
    engine = lamina.load(model[0], max_snapshots=2, max_batch_size=1, max_cache_len=512, **EXACT)
    a, b, c = random_prompts(40, 41, 42)
    cached = [assert_matches(engine, model[1], [prompt])[0].cached_tokens for prompt in (a, b, a, c, a, b)]
    assert cached == [0, 0, 24, 0, 24, 0]
    manager = core_of(engine).cache_manager
    assert engine.stats.snapshot_bytes == 2 * manager.snapshots.bytes_of_one(manager.shape) > 0


def test_snapshots_outlive_a_cache_that_grows(model):
    engine = lamina.load(model[0], **EXACT)
    [prompt, *others] = random_prompts(60, 5, 6, 200)
    assert_matches(engine, model[1], [prompt])
    assert assert_matches(engine, model[1], [[*prompt[:50], 1], *others])[0].cached_tokens == 60 - SNAPSHOT_MARGIN


def test_preempted_sequences_come_back_right(model):
    engine = lamina.load(model[0], max_cache_tokens=4 * 64, **EXACT)
    assert_matches(engine, model[1], random_prompts(50, 60, 55, 40), max_new_tokens=40)
    assert engine.stats.preemptions


def test_beams_are_those_of_transformers(model):
    folder, oracle = model
    prompts = random_prompts(5, 40)
    for prompt, done in zip(
        prompts, assert_matches(lamina.load(folder, **EXACT), oracle, prompts, num_beams=3), strict=True
    ):
        expected = oracle.generate(torch.tensor([prompt]), num_beams=3, max_new_tokens=8, use_cache=False)
        assert prompt + done.token_ids == expected[0].tolist()


@pytest.mark.parametrize("drafter", ["itself", "another hybrid", "the prompt"])
def test_speculation_gives_the_plain_tokens(tmp_path, model, drafter):
    folder, oracle = model
    write_family(tmp_path, "lfm2", seed=1)
    engine = lamina.load(folder, **EXACT)
    options = {
        "itself": {"assistant_model": engine},
        "another hybrid": {"assistant_model": tmp_path},
        "the prompt": {"prompt_lookup_num_tokens": 4},
    }[drafter]
    prompts = [prompt * 9 for prompt in random_prompts(2, 5)]
    plain = engine.generate(prompts, max_new_tokens=25, ignore_eos=True)
    drafted = assert_matches(engine, oracle, prompts, max_new_tokens=25, adaptive_speculation=False, **options)
    assert [done.token_ids for done in drafted] == [done.token_ids for done in plain]
