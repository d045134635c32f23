"""What a server needs of the engine: jobs, the prompt's logprobs, and counts."""

import asyncio

import pytest
from support import EXACT, core_of, forcing, oracle_logits, random_prompts

import lamina
from lamina.engine.job import TOKENS_AHEAD


@pytest.fixture
def engine(llama):
    return lamina.load(llama.folder, **EXACT)


async def read(job):
    return [delta async for deltas in job for delta in deltas]


def settled_stats(engine):
    """Once the engine has nothing left to run."""
    core = core_of(engine)
    while core.worker.run(core.loop.step):
        pass
    return engine.stats


@pytest.mark.parametrize("stream", [False, True])
def test_a_jobs_deltas_add_up_to_what_generate_returns(engine, stream):
    options = {"do_sample": True, "seed": 1, "num_return_sequences": 2, "max_new_tokens": 2 * TOKENS_AHEAD + 1}
    prompts = random_prompts(3, 70)
    deltas = asyncio.run(read(engine.prepare(prompts, stream=stream, **options)))
    for index, done in enumerate(engine.generate(prompts, **options)):
        own = [delta for delta in deltas if delta.index == index]
        assert len(own) == (len(done.token_ids) if stream else 1)
        assert [token for delta in own for token in delta.token_ids] == done.token_ids
        assert "".join(delta.text for delta in own) == done.text
        assert [delta.completion for delta in own] == [None] * (len(own) - 1) + [done]


def test_a_job_is_checked_at_once_and_runs_only_when_read(engine):
    with pytest.raises(lamina.LaminaError, match="beams"):
        engine.prepare("a", num_beams=2)
    with engine.prepare("a"):
        assert settled_stats(engine).prompt_tokens == 0


def test_a_job_waits_for_its_reader_and_frees_its_pages_when_closed(llama):
    engine = lamina.load(llama.folder, max_batch_size=2)

    async def main():
        with engine.prepare(random_prompts(5, 5), max_new_tokens=1000, ignore_eos=True) as job:
            deltas = await anext(job)
            stats = settled_stats(engine)
            assert (stats.running_requests, stats.waiting_requests, stats.used_pages) == (2, 0, 4)
            assert len(deltas + await anext(job)) >= 2 * TOKENS_AHEAD
        assert await read(job) == []

    asyncio.run(main())
    stats = settled_stats(engine)
    assert (stats.running_requests, stats.used_pages, stats.prompt_tokens) == (0, 0, 10)


@pytest.mark.parametrize(
    ("settings", "options"),
    [({}, {}), ({}, {"prefill_chunk_size": 7}), ({"mode": "eager"}, {}), ({"max_cache_tokens": 256}, {})],
)
def test_the_prompts_logprobs_are_transformers_even_where_it_is_cached(llama, settings, options):
    engine = lamina.load(llama.folder, **EXACT, **settings)
    prompts = random_prompts(1, 60, 120, 50)
    engine.generate(prompts, max_new_tokens=1)
    completions = engine.generate(prompts, prompt_logprobs=2, max_new_tokens=80, ignore_eos=True, **options)
    assert bool(engine.stats.preemptions) == ("max_cache_tokens" in settings)
    for prompt, done in zip(prompts, completions, strict=True):
        expected = oracle_logits(llama.model, prompt)[:-1].log_softmax(-1)
        assert [entry.token_id for entry in done.prompt_logprobs] == prompt[1:]
        chosen = expected[range(len(expected)), prompt[1:]].tolist()
        assert [entry.logprob for entry in done.prompt_logprobs] == pytest.approx(chosen, abs=1e-4)
        assert [list(entry.top_logprobs) for entry in done.prompt_logprobs] == expected.topk(2).indices.tolist()


def test_special_tokens_can_stay_in_the_text(engine):
    tokens = engine.tokenizer.encode("a<end>b")
    assert engine.generate("x", **forcing(tokens), ignore_eos=True)[0].text == "ab"
    assert engine.generate("x", **forcing(tokens), ignore_eos=True, skip_special_tokens=False)[0].text == "a<end>b"
