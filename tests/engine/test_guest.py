"""Lamina in its user's process: forks, interrupts, grad modes, daemon threads and the interpreter's exit."""

import gc
import subprocess
import sys
import textwrap
import threading
import weakref

import pytest
import torch
from families import write_family
from support import EXACT, assert_matches, core_of, random_prompts

import lamina

PRELUDE = """
import atexit, os, sys, threading, time, torch, lamina
at_exit = []
atexit.register(lambda: [handler() for handler in at_exit])
engine = lamina.load(sys.argv[1], threads=2)
def answer(**options):
    return engine.generate("abc", **{"max_new_tokens": 5} | options)[0].token_ids
expected = answer()
"""


def run_program(llama, body):
    """It must end by itself, successfully and in silence."""
    program = PRELUDE + textwrap.dedent(body)
    words = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program, llama.folder]
    done = subprocess.run(words, capture_output=True, text=True, timeout=180)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_forks_child_gets_answers_and_the_parents_stream_goes_on(llama):
    body = """
        whole = engine.generate("abc", max_new_tokens=200)[0].text
        stream = engine.stream("abc", max_new_tokens=200)
        first = next(stream)
        torch.ones(512, 512) @ torch.ones(512, 512)
        if not (child := os.fork()):
            print(answer() == expected, lamina.load(sys.argv[1]).generate("abc")[0].token_ids[:5] == expected)
            try:
                list(stream)
            except lamina.LaminaError as error:
                print("forked" in str(error), flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1], first + "".join(stream) == whole)
    """
    assert run_program(llama, body) == ["True", "True", "True", "0", "True"]


def test_interrupts_at_any_moment_leave_pytorch_and_the_engine_as_they_were(llama):
    body = """
        import random, signal
        from torch.utils._python_dispatch import _get_current_dispatch_mode
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        threads = torch.get_num_threads()
        started = time.perf_counter()
        answer(clear_graphs_cache=True)
        answer(clear_graphs_cache=True)
        seconds = time.perf_counter() - started
        delays = random.Random(0)
        for round in range(int(os.environ.get("INTERRUPTS", 300))):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, seconds))
                for _ in range(10_000):
                    list(engine.stream("abc", max_new_tokens=3)) if round % 2 else answer(clear_graphs_cache=True)
                sys.exit("an interrupt was swallowed")
            except KeyboardInterrupt:
                assert torch.is_grad_enabled() and not _get_current_dispatch_mode()
                assert torch.get_num_threads() == threads
        print(answer() == expected, len(engine._core.loop.calls))
    """
    assert run_program(llama, body) == ["True", "0"]


def test_the_program_may_end_in_the_middle_of_calls(llama):
    body = """
        def generate():
            while True:
                answer(max_new_tokens=3000)
        for _ in range(3):
            threading.Thread(target=generate, daemon=True).start()
        stream = engine.stream("abc")
        next(stream)
        time.sleep(0.2)
    """
    assert run_program(llama, body) == []


def test_the_exit_waits_for_a_thread_that_is_freeing_its_dropped_engine(llama):
    """Freeing a tensor releases the GIL in native code, where Python's end would abort the process."""
    body = """
        is_held, is_dropped, is_freeing = threading.Event(), threading.Event(), threading.Event()
        class SlowToFree:
            def __del__(self):
                is_freeing.set()
                time.sleep(3)
                print(threading.current_thread().name)
        engine._core.worker.extra = SlowToFree()
        engine._core.worker._post(lambda: is_held.set() or is_dropped.wait())
        is_held.wait()
        del engine
        is_dropped.set()
        is_freeing.wait()
    """
    assert run_program(llama, body) == ["lamina"]


def test_an_exit_handler_and_a_late_thread_still_get_answers(llama):
    body = """
        stream = engine.stream("abc", max_new_tokens=100)
        next(stream)
        go = threading.Event()
        daemon = threading.Thread(target=lambda: go.wait() and print(answer() == expected), daemon=True)
        daemon.start()
        at_exit += [go.set, daemon.join, lambda: print(answer() == expected, bool(list(stream)))]
        threading.Timer(0.3, lambda: print(answer() == expected)).start()
    """
    assert run_program(llama, body) == ["True"] * 4


def test_an_engine_that_calls_another_holds_up_neither_a_fork_nor_the_exit(llama):
    body = """
        outer = lamina.load(sys.argv[1])
        has_called = threading.Event()
        def guide(ids, scores):
            answer()
            has_called.set()
            return scores
        options = {"max_new_tokens": 4000, "logits_processor": guide}
        threading.Thread(target=outer.generate, args=["a"], kwargs=options, daemon=True).start()
        has_called.wait()
        if not (child := os.fork()):
            os._exit(answer() != expected)
        print(os.waitpid(child, 0)[1])
    """
    assert run_program(llama, body) == ["0"]


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
@pytest.mark.parametrize("path", ["graph", "eager"])
def test_the_callers_modes_do_not_reach_the_engine(llama, mode, path):
    prompts = random_prompts(70, 5)
    with mode():
        engine = lamina.load(llama.folder, mode=path, **EXACT)
        inside = engine.generate(prompts, max_new_tokens=8, output_logits=True)
    outside = assert_matches(engine, llama.model, prompts, reuse_prefix=False)
    assert all(torch.equal(one.logits, other.logits) for one, other in zip(inside, outside, strict=True))
    assert_matches(engine, llama.model, prompts, num_beams=3)


@pytest.mark.parametrize("family", ["llama4_text", "falcon", "deepseek_v4"])
@pytest.mark.parametrize("path", ["graph", "eager"])
def test_pytorchs_default_dtype_changes_nothing(tmp_path, family, path):
    write_family(tmp_path, family, **{"alibi": True} if family == "falcon" else {})
    [prompt] = random_prompts(20)
    expected = lamina.load(tmp_path, mode=path).logits(prompt)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(lamina.load(tmp_path, mode=path).logits(prompt), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_engines_modes_do_not_reach_the_reader_of_a_stream(llama):
    threads = torch.get_num_threads()
    for _ in lamina.load(llama.folder, threads=threads + 1).stream("abc", max_new_tokens=5):
        assert torch.is_grad_enabled()
        assert torch.get_num_threads() == threads


def test_a_dropped_engine_frees_its_memory_and_ends_its_thread(llama):
    engine = lamina.load(llama.folder)
    engine.generate("abc", max_new_tokens=3)
    thread = core_of(engine).worker.run(threading.current_thread)
    cache = weakref.ref(core_of(engine).cache_manager.cache)
    del engine
    gc.collect()
    thread.join(30)
    gc.collect()
    assert not thread.is_alive()
    assert cache() is None
