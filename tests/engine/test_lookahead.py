"""On a GPU, a decode step is launched before the host has read the tokens that it takes."""

import pytest
from support import EXACT, assert_matches, core_of, on_this_thread, random_prompts

import lamina
from lamina.engine.budget import PrefillBudget
from lamina.engine.sampler import Sampler
from lamina.runner import ModelRunner


@pytest.fixture
def events(monkeypatch):
    """A letter for each step that is scheduled (s) or launched ahead (a), and for each read of tokens (r)."""
    letters = []
    run = ModelRunner.run
    finish = Sampler.finish

    def recorded_run(runner, cache, sequences, key, use_graph, token_ids):
        if not runner.backend.is_host:
            letters.append("s" if token_ids is None else "a")
        return run(runner, cache, sequences, key, use_graph, token_ids)

    def recorded_finish(*args):
        letters.append("r")
        return finish(*args)

    monkeypatch.setattr(ModelRunner, "run", recorded_run)
    monkeypatch.setattr(Sampler, "finish", recorded_finish)
    return letters


@pytest.fixture
def on_gpu_and_cpu(gpu):
    def load(folder, **settings):
        return [lamina.load(folder, device=device, **EXACT | settings) for device in ("cuda", "cpu")]

    return load


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "sr sar ar ar r"),
        ({"repetition_penalty": 1.3, "do_sample": True, "seed": 1}, "sr sar ar ar r"),
        ({"logprobs": 0}, "sr sr sr sr sr"),
        ({"bucket_size": 2}, "sr sr sr sr sr"),
    ],
    ids=str,
)
def test_the_next_step_is_under_way_while_the_host_reads(llama, on_gpu_and_cpu, events, options, expected):
    engine, cpu = on_gpu_and_cpu(llama.folder)
    prompts = random_prompts(62)  # It goes on in a new page.
    [done] = engine.generate(prompts, max_new_tokens=5, **options)
    assert "".join(events) == expected.replace(" ", "")
    assert done.token_ids == cpu.generate(prompts, max_new_tokens=5, **options)[0].token_ids


@pytest.mark.parametrize("model", ["llama", "mistral"])
def test_sequences_that_stop_make_way_and_free_their_pages(request, on_gpu_and_cpu, events, model):
    tiny = request.getfixturevalue(model)
    engine, cpu = on_gpu_and_cpu(tiny.folder, max_batch_size=2, max_cache_len=40)
    prompts = random_prompts(9, 4, 11, 2, 6)
    plain = cpu.generate(prompts, max_new_tokens=10)
    stops = [done.token_ids[place] for done, place in zip(plain, (3, 7, 4, 2, 5), strict=True)]
    options = {"max_new_tokens": 10, "eos_token_id": stops}
    completions = engine.generate(prompts, **options)
    assert "a" in events
    assert completions == cpu.generate(prompts, **options)
    pool = core_of(engine).cache_manager.pool
    assert pool.num_available == pool.size


@pytest.mark.parametrize("cut", [1, 2])
def test_a_ring_is_resumed_only_where_the_dropped_token_has_left_it_whole(mistral, on_gpu_and_cpu, events, cut):
    engine, cpu = on_gpu_and_cpu(mistral.folder, max_cache_len=40)
    [prompt] = random_prompts(9)
    tokens = cpu.generate([prompt], max_new_tokens=4)[0].token_ids
    assert engine.generate([prompt], max_new_tokens=9, eos_token_id=tokens[-1])[0].token_ids == tokens
    assert events[-2:] == ["a", "r"]
    [done] = assert_matches(engine, mistral.model, [[*prompt, *tokens[:-cut], 1]], max_new_tokens=2)
    assert done.cached_tokens == {1: 12, 2: 0}[cut]


def test_when_pages_run_out_the_scheduler_decides(llama, on_gpu_and_cpu):
    engine, cpu = on_gpu_and_cpu(llama.folder, max_cache_tokens=128)
    prompts = random_prompts(60, 61)
    assert engine.generate(prompts, max_new_tokens=8) == cpu.generate(prompts, max_new_tokens=8)
    assert engine.stats.preemptions


def test_a_stream_and_a_call_that_joins_it(llama, on_gpu_and_cpu):
    engine, cpu = on_gpu_and_cpu(llama.folder)
    first, second = random_prompts(5, 7)
    stream = engine.stream(first, max_new_tokens=12)
    pieces = [next(stream), next(stream), next(stream)]
    assert engine.generate([second], max_new_tokens=4) == cpu.generate([second], max_new_tokens=4)
    assert "".join([*pieces, *stream]) == cpu.generate([first], max_new_tokens=12)[0].text


def test_an_error_in_a_step_that_was_launched_ahead_reaches_the_caller(llama, on_gpu_and_cpu, monkeypatch):
    engine, _ = on_gpu_and_cpu(llama.folder)
    run = ModelRunner.run

    def failing(runner, cache, sequences, *rest):
        if sequences[0].start == 6:
            raise RuntimeError("a fault at position 6")
        return run(runner, cache, sequences, *rest)

    monkeypatch.setattr(ModelRunner, "run", failing)
    with pytest.raises(RuntimeError, match="position 6"):
        engine.generate(random_prompts(4), max_new_tokens=8)
    assert_matches(engine, llama.model, random_prompts(2), max_new_tokens=3)


def test_steps_that_were_launched_ahead_size_the_prefill_beside_a_stream(llama, on_gpu_and_cpu, monkeypatch):
    engine, _ = on_gpu_and_cpu(llama.folder)
    prefill_tokens = []
    monkeypatch.setattr(PrefillBudget, "record", lambda budget, tokens, *_: prefill_tokens.append(tokens))
    on_this_thread(engine).generate(random_prompts(4), max_new_tokens=6)
    assert prefill_tokens == [4, 0, 0, 0, 0]  # The first decode step records a graph, and so says nothing.


def test_a_preempted_stream_gets_its_turn_as_soon_as_it_is_read_again(llama, stand_in):
    core = core_of(lamina.load(llama.folder, device="cuda", max_batch_size=2, max_cache_len=64, **EXACT))
    loop = core.loop
    reader, long, short = (core.plan([[index]], {"max_new_tokens": new}) for index, new in enumerate((20, 50, 2)))
    [request] = reader.waiting
    request.pause_length = 3

    def steps(count):
        for _ in range(count):
            loop.step()

    loop.add(reader)
    loop.add(long)
    steps(4)
    loop.add(short)
    steps(8)
    assert request.num_preemptions == 1
    assert short not in loop.calls
    request.pause_length = 5
    steps(4)
    assert len(request.sequences[0].tokens) == 5
