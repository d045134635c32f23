"""One engine under several threads, streams and asyncio tasks, with shared prefixes and too little memory."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import EXACT, assert_matches, core_of, random_prompts

import lamina
from lamina.backends.cpu.tape import Tape
from lamina.cache import KVCache

ASCII_ONLY = {"suppress_tokens": list(range(94, 263))}  # so that every token is a piece of a stream


@pytest.fixture
def engine(llama):
    return lamina.load(llama.folder, **EXACT)


def record_steps(runner):
    """A list that gets the number of tokens of each sequence, for every step."""
    run = runner.run
    steps = []

    def recording(cache, sequences, *rest):
        steps.append([len(sequence.token_ids) for sequence in sequences])
        return run(cache, sequences, *rest)

    runner.run = recording
    return steps


def calls_in_flight(engine):
    core = core_of(engine)
    return core.worker.run(lambda: len(core.loop.calls))


def test_threads_get_their_own_answers(engine):
    texts = ["a" * length for length in range(1, 40, 3)]

    def answer(text):
        options = {"max_new_tokens": 5 + len(text), "do_sample": len(text) % 4 < 2, "seed": len(text)}
        if len(text) % 2:
            return "".join(engine.stream(text, **options))
        return engine.generate(text, **options)[0].text

    alone = [answer(text) for text in texts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, texts * 3)) == alone * 3


def test_a_short_call_is_answered_while_another_thread_generates(engine):
    steps = record_steps(core_of(engine).runner)
    has_begun = threading.Event()
    is_answered = threading.Event()

    def until_answered(_, scores):
        has_begun.set()
        return scores.index_fill(1, torch.tensor([0]), 1e9 if is_answered.is_set() else -1e9)

    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(engine.generate, "a", max_new_tokens=10**5, eos_token_id=0, logits_processor=until_answered)
        has_begun.wait()
        engine.generate("bcd", max_new_tokens=1)
        is_answered.set()
        assert long.result()[0].finish_reason == "stop"
    assert [1, 3] in steps


def test_streams_that_are_read_in_turn_prefill_once(engine):
    steps = record_steps(core_of(engine).runner)
    streams = [engine.stream(letter * 300, max_new_tokens=60, **ASCII_ONLY) for letter in "ab"]
    assert len(list(zip(*streams, strict=True))) == 60
    assert sum(map(sum, steps)) == 2 * (300 + 59)


def test_streams_that_outnumber_the_slots_seldom_prefill_again(llama):
    engine = lamina.load(llama.folder, max_batch_size=1)
    steps = record_steps(core_of(engine).runner)
    for _ in zip(*(engine.stream(letter * 300, max_new_tokens=300, **ASCII_ONLY) for letter in "ab"), strict=True):
        calls_in_flight(engine)  # The reader is slower than the engine.
    assert sum(map(sum, steps)) < 2 * (300 + 4 * 400)


def test_callers_share_their_assistants_steps_and_cache(llama, engine):
    core = core_of(engine)
    options = {"max_new_tokens": 40, "assistant_model": llama.folder, "adaptive_speculation": False}
    calls = [core.plan(prompt, options) for prompt in random_prompts(200, 200, 200)]
    core.assistant.weight_store.load()
    steps = record_steps(core.assistant.loop.runner)
    for call in calls:
        core.loop.add(call)
    while core.loop.step():
        pass
    assert 3 * 200 < sum(map(sum, steps)) < 3 * (200 + 60)


def test_a_cache_that_cannot_grow_fails_only_the_call_that_needs_it(llama, engine, monkeypatch):
    def scarce(layout, shape):
        if shape.num_pages > 4:
            raise MemoryError
        return KVCache(layout, shape)

    monkeypatch.setattr("lamina.cache.manager.KVCache", scarce)
    expected = engine.generate("abc", max_new_tokens=50)[0].text
    stream = engine.stream("abc", max_new_tokens=50)
    text = next(stream)
    assert_matches(engine, llama.model, random_prompts(*[100] * 8))
    with pytest.raises(MemoryError):
        engine.generate(random_prompts(1000))
    assert text + "".join(stream) == expected


def test_a_stream_keeps_flowing_while_a_long_prompt_arrives(engine):
    core = core_of(engine)
    core.worker.inline = True
    stream = engine.stream("a", max_new_tokens=3000, **ASCII_ONLY)
    next(stream)
    next(stream)
    steps = record_steps(core_of(engine).runner)
    call = core.plan(random_prompts(2000), {"max_new_tokens": 1})
    core.worker.submit(call)
    while call.outputs.empty():
        next(stream)
    assert len(steps) > 4
    assert all(step[0] == 1 and len(step) == 2 for step in steps)


def test_a_stream_tells_its_tokens_and_why_it_ended(engine):
    [done] = engine.generate("abc", max_new_tokens=9, logprobs=1)
    stream = engine.stream("abc", max_new_tokens=9, logprobs=1)
    assert (stream.finish_reason, stream.prompt_tokens, stream.completion_tokens) == (None, 3, 0)
    assert "".join(stream) == stream.text == done.text
    assert (stream.token_ids, stream.finish_reason, stream.completion) == (done.token_ids, "length", done)
    assert (stream.completion_tokens, stream.cached_tokens, len(stream.logprobs)) == (9, 2, 9)


@pytest.mark.parametrize("how", ["close", "with", "drop"])
def test_a_cancelled_stream_leaves_the_engine(engine, how):
    stream = engine.stream("abc", max_new_tokens=1000)
    next(stream)
    if how == "drop":
        del stream
        engine.generate("a", max_new_tokens=1)
    else:
        stream.close() if how == "close" else stream.__exit__()
        assert (stream.finish_reason, list(stream)) == ("cancelled", [])
    assert calls_in_flight(engine) == 0


def test_tasks_share_steps_and_are_cancelled_alone(engine):
    options = {"max_new_tokens": 50, "ignore_eos": True}
    messages = [{"role": "user", "content": "Hi"}]
    expected = [
        engine.generate("abc", **options),
        engine.chat(messages, **options),
        engine.generate("d", **options)[0].text,
    ]
    steps = record_steps(core_of(engine).runner)

    async def read(stream):
        return "".join([piece async for piece in stream])

    async def program():
        endless = asyncio.create_task(engine.agenerate("xyz", max_new_tokens=10**5))
        calls = (
            engine.agenerate("abc", **options),
            engine.achat(messages, **options),
            read(engine.stream("d", **options)),
        )
        results = await asyncio.gather(*calls)
        endless.cancel()
        with pytest.raises(asyncio.CancelledError):
            await endless
        return results

    assert asyncio.run(program()) == expected
    assert max(map(len, steps)) > 1
    assert calls_in_flight(engine) == 0


@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize("kind", [ZeroDivisionError, SystemExit])
def test_an_error_reaches_only_its_own_caller(engine, kind, num_beams):
    def fail(*_):
        raise kind

    expected = engine.generate("abc", max_new_tokens=30)[0].text
    stream = engine.stream("abc", max_new_tokens=30)
    text = next(stream)
    with pytest.raises(kind):
        engine.generate("abc", logits_processor=fail, num_beams=num_beams)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(engine.stream("abc", logits_processor=lambda *_: next(iter([]))))
    with pytest.raises(lamina.LaminaError, match="cannot call the engine that it runs in"):
        engine.generate("abc", logits_processor=lambda *_: engine.generate("a"))
    assert text + "".join(stream) == expected


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_shared_prefix_is_computed_once(request, family):
    tiny = request.getfixturevalue(family)
    engine = lamina.load(tiny.folder, **EXACT)
    steps = record_steps(core_of(engine).runner)
    [prefix] = random_prompts(700)
    completions = assert_matches(engine, tiny.model, [[*prefix, tail, tail] for tail in range(6)], max_new_tokens=1)
    assert [done.cached_tokens for done in completions] == [0] + [700] * 5
    assert sum(map(sum, steps)) == 700 + 6 * 2


def test_a_short_prompt_is_found_behind_many_others(llama):
    engine = lamina.load(llama.folder, max_batch_size=64, max_cache_len=16, **EXACT)
    engine.generate([[first, 7, 8, 9] for first in range(3, 43)], max_new_tokens=1)
    [done] = assert_matches(engine, llama.model, [[3, 7, 8, 10]], max_new_tokens=2)
    assert done.cached_tokens == 3


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 5}], ids=str)
def test_returned_sequences_and_beams_share_their_prompts_pages(llama, engine, options):
    manager = core_of(engine).cache_manager
    held = []

    def count_pages(_, scores):
        held.append(manager.pool.size - manager.pool.num_available)
        return scores

    prompts = random_prompts(650)
    assert_matches(engine, llama.model, prompts, num_return_sequences=5, logits_processor=count_pages, **options)
    assert max(held) == 10 + 5  # The prompt fills ten, and each sequence has its own last one.


def test_requests_are_preempted_when_pages_run_out(llama):
    engine = lamina.load(llama.folder, max_cache_tokens=256, **EXACT)
    prompts = random_prompts(60, 50, 62, 40, 7)
    options = {"max_new_tokens": 90, "do_sample": True, "seed": 1}
    assert assert_matches(engine, llama.model, prompts, **options) == lamina.load(llama.folder, **EXACT).generate(
        prompts, **options
    )
    assert engine.stats.preemptions > 0
    assert engine.stats.cache_bytes == 2 * 2 * 2 * 256 * 10 * 4  # layers, keys and values, heads, tokens, dim, bytes


def test_prompts_queue_when_memory_is_short(llama, monkeypatch):
    engine = lamina.load(llama.folder, **EXACT)
    prompts = random_prompts(*[1000] * 30)
    expected = lamina.load(llama.folder, **EXACT).generate(prompts, max_new_tokens=3)
    monkeypatch.setattr("lamina.utils.host.free_memory", lambda: 4_000_000)
    assert engine.generate(prompts, max_new_tokens=3) == expected
    assert engine.stats.cache_bytes <= 2_000_000


@pytest.mark.parametrize("rows", [None, 1])
@pytest.mark.parametrize("other", [{}, {"num_beams": 1, "reuse_cache": False}, {"prompt_lookup_num_tokens": 3}])
def test_a_paused_stream_and_other_calls_leave_each_other_alone(llama, rows, other):
    engine = lamina.load(llama.folder, max_batch_size=rows, **EXACT)
    expected = engine.generate("abc", max_new_tokens=30)[0].text
    forgotten, text = engine.stream("xyz"), ""
    next(forgotten)
    for index, piece in enumerate(engine.stream("abc", max_new_tokens=30)):
        text += piece
        if index % 5 == 0:
            assert_matches(engine, llama.model, random_prompts(3 + 4 * index, 2), **other)
    assert text == expected


@pytest.mark.parametrize("after", [0, 3, 12, 21, 27, 38])
def test_an_interrupted_call_leaves_the_engine_usable(mistral, monkeypatch, after):
    engine, prompts = lamina.load(mistral.folder, **EXACT), random_prompts(12, 5)
    call, calls = Tape.call, iter(range(after + 1))

    def interrupting(*args):
        if next(calls) == after:
            raise KeyboardInterrupt
        return call(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Tape, "call", interrupting)
        with pytest.raises(KeyboardInterrupt):
            engine.generate(prompts, max_new_tokens=8)
    assert_matches(engine, mistral.model, prompts)
