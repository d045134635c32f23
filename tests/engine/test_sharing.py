"""One engine under several threads, abandoned streams and interruptions."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import EXACT, assert_matches, random_prompts

import lamina
from lamina.backends.cpu.tape import Tape


def test_threads_get_their_own_answers(llama):
    engine, texts = lamina.load(llama.folder, **EXACT), ["a" * length for length in range(1, 40, 3)]

    def answer(text):
        if len(text) % 2:
            return "".join(engine.stream(text, max_new_tokens=20))
        return engine.generate(text, max_new_tokens=20)[0].text

    alone = [answer(text) for text in texts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, texts * 3)) == alone * 3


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
