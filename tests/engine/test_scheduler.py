"""The loop as a seeded state machine: calls arrive, are cancelled, lose their pages and fail, a step at a time."""

import os
import random
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from families import write_family
from support import EXACT, core_of, oracle_logits, random_prompts, relative_error

import lamina
from lamina.cache.base import PAGE_SIZE
from lamina.engine.request import NEVER, Call

SEED = int(os.environ.get("SCHEDULER_SEED", 0))
MAX_STEPS_IN_FLIGHT = 400  # The slowest call here takes under half as many.
MAX_CALLS = 6
SETTINGS = {
    "automatic": {},
    "few slots": {"max_batch_size": 3},
    "few pages": {"max_cache_tokens": 6 * PAGE_SIZE},
}
OPTIONS = [
    {},
    {"batch_invariant": True},
    {"batch_invariant": True, "prefill_chunk_size": 23},
    {"batch_invariant": True, "prompt_lookup_num_tokens": 3},
    {"batch_invariant": True, "num_beams": 2, "num_return_sequences": 2},
    {"do_sample": True, "seed": 5, "num_return_sequences": 3},
    {"bucket_size": 16},
    {"reuse_cache": False, "reuse_prefix": False},
    {"use_fused_rope": False},
    {"use_flash_attention": False, "batch_invariant": True},  # It has steps of its own.
    {"assistant_model": "itself"},
]


class Fault(Exception):
    pass


@dataclass
class Caller:
    call: Call
    prompts: list
    options: dict
    may_fail: bool = False
    steps: int = 0


class Machine:
    def __init__(self, folder, oracle, settings, seed):
        self.random = random.Random(seed)
        self.oracle = oracle
        self.alone = lamina.load(folder, **EXACT)
        self.core = core_of(lamina.load(folder, **EXACT | settings))
        self.loop = self.core.loop
        self.stems = random_prompts(150, 150, seed=seed)
        self.callers = []
        self.paused = []
        self.seen = Counter()

    def arrive(self, **extra):
        if len(self.callers) == MAX_CALLS:
            return
        options = self.random.choice(OPTIONS) | {"max_new_tokens": self.random.randint(1, 12), "output_logits": True}
        prompts = [self.prompt() for _ in range(self.random.randint(1, 2))]
        if "assistant_model" in options:
            options["assistant_model"] = core_of(self.alone).loaded
        caller = Caller(self.core.plan(prompts, options | extra), prompts, options, may_fail=bool(extra))
        self.callers.append(caller)
        self.loop.add(caller.call)

    def prompt(self):
        """It shares a prefix with others, and often ends just before a page does."""
        length = self.random.choice([0, 20, PAGE_SIZE - 5, PAGE_SIZE, 100, 2 * PAGE_SIZE - 5])
        tail = [self.random.randrange(3) for _ in range(self.random.randint(1, 4))]
        return self.random.choice(self.stems)[:length] + tail

    def arrive_with_a_faulty_processor(self):
        lives = iter(range(self.random.randint(0, 4)))

        def processor(_, scores):
            if next(lives, None) is None:
                raise Fault
            return scores

        self.arrive(logits_processor=processor)

    def cancel(self):
        if self.callers:
            self.loop.end(self.callers.pop(self.random.randrange(len(self.callers))).call)
            self.seen["cancelled"] += 1

    def preempt(self):
        if running := list(self.loop.admission.running):
            self.loop.admission.preempt(self.random.choice(running))

    def pause(self):
        """As a stream's request does when its reader is slow."""
        if running := [request for request in self.loop.admission.running if request.call.num_requests == 1]:
            request = self.random.choice(running)
            request.pause_length = len(request.sequences[0].tokens) + 1
            self.paused.append(request)

    def resume(self):
        while self.paused:
            self.paused.pop().pause_length = NEVER

    def fail_a_step(self):
        """After the model has written its keys. The fault is a call's own only if no other is in the step."""
        runner = self.loop.runner
        run = runner.run

        def failing(cache, sequences, *rest):
            run(cache, sequences, *rest)
            slots = {sequence.slot for sequence in sequences}
            running = self.loop.admission.running
            calls = {request.call for request in running if any(own.slot in slots for own in request.sequences)}
            for caller in self.callers:
                caller.may_fail |= calls == {caller.call}
            raise Fault

        runner.run = failing
        self.step()
        del runner.run

    def step(self):
        has_worked = self.loop.step()
        assert has_worked or self.loop.calls.keys() <= {request.call for request in self.paused}
        for caller in self.callers[:]:
            caller.steps += 1
            assert caller.steps < MAX_STEPS_IN_FLIGHT
            if caller.call not in self.loop.calls:
                self.callers.remove(caller)
                self.check_answer(caller)

    def check_answer(self, caller):
        outputs = [caller.call.outputs.get() for _ in range(caller.call.outputs.qsize())]
        if isinstance(outputs[-1], Exception):
            assert isinstance(outputs[-1], Fault), outputs[-1]
            assert caller.may_fail
            self.seen["failed"] += 1
            return
        outputs.sort(key=lambda output: output.request_index)
        completions = [done for output in outputs for done in output.value]
        copies = caller.options.get("num_return_sequences", 1)
        for prompt, done in zip([own for own in caller.prompts for _ in range(copies)], completions, strict=True):
            expected = oracle_logits(self.oracle, prompt + done.token_ids[:-1])[len(prompt) - 1 :]
            assert relative_error(done.logits, expected) < 2e-4
            self.seen["cached"] += done.cached_tokens > 0
        if caller.call.options.is_batch_invariant:
            alone = self.alone.generate(caller.prompts, **caller.options, reuse_prefix=False)
            assert all(torch.equal(done.logits, own.logits) for done, own in zip(completions, alone, strict=True))
        self.seen["finished"] += 1

    def check_pages_and_slots(self):
        manager = self.loop.manager
        sequences = [sequence for request in self.loop.admission.running for sequence in request.sequences]
        slots = [sequence.slot for sequence in sequences if sequence.slot is not None]
        assert len(set(slots)) == len(slots) == manager.shape.num_slots - manager.num_idle_slots
        holders = Counter(page for slot in slots for page in manager._slots[slot].pages)
        assert holders == Counter({page: page.ref_count for page in manager.pool.pages})
        assert manager.pool.num_available == manager.pool.size - len(holders)
        assert all(len(page.tokens) == PAGE_SIZE for page, count in holders.items() if count > 1)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=list(SETTINGS))
@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "deepseek_v4"])  # pages, both, rings, states
def test_no_page_leaks_nothing_starves_and_answers_stay_the_same(tmp_path, family, settings):
    machine = Machine(tmp_path, write_family(tmp_path, family), settings, SEED)
    weights = {
        machine.step: 40,
        machine.arrive: 12,
        machine.arrive_with_a_faulty_processor: 2,
        machine.cancel: 1,
        machine.preempt: 3,
        machine.pause: 3,
        machine.resume: 2,
        machine.fail_a_step: 1,
    }
    for action in machine.random.choices(list(weights), list(weights.values()), k=600):
        action()
        machine.check_pages_and_slots()
    machine.resume()
    while machine.callers:
        machine.step()
    machine.check_pages_and_slots()
    assert not machine.loop.admission.running
    assert min(machine.seen[event] for event in ("finished", "failed", "cancelled", "cached")) > 0, machine.seen


def steps_until_done(core, call, before_each=lambda: None):
    core.loop.add(call)
    for count in range(1, 1000):
        before_each()
        core.loop.step()
        if call not in core.loop.calls:
            return count
    return None


@pytest.mark.parametrize("settings", [{"max_batch_size": 4}, {"max_cache_tokens": 1024}], ids=str)
@pytest.mark.parametrize("options", [{}, {"num_beams": 4}, {"use_fused_rope": False}], ids=str)
def test_a_large_call_is_not_starved_by_a_flood_of_small_ones(llama, settings, options):
    core = core_of(lamina.load(llama.folder, **settings))

    def flood():
        core.loop.add(core.plan(random_prompts(40, seed=len(core.loop.calls)), {"max_new_tokens": 5}))

    for _ in range(6):
        flood()
    call = core.plan(random_prompts(230), options | {"max_new_tokens": 8})
    assert steps_until_done(core, call, flood) < 60


@pytest.mark.parametrize("options", [{}, {"use_fused_rope": False}], ids=str)
def test_decoding_goes_on_while_long_prompts_are_prefilled(llama, options):
    core = core_of(lamina.load(llama.folder))
    core.loop.add(core.plan(random_prompts(*[2000] * 20), {}))
    assert steps_until_done(core, core.plan([[1, 2, 3]], options | {"max_new_tokens": 10})) <= 21


def test_a_step_looks_at_few_of_the_calls_that_wait(llama):
    core = core_of(lamina.load(llama.folder, max_batch_size=300))
    for prompt in random_prompts(*[100] * 300):
        core.loop.add(core.plan(prompt, {"max_new_tokens": 2}))
    while core.loop.step():
        assert len(core.loop.admission.running) < 40


def test_a_short_call_waits_for_neither_a_long_prompt_nor_a_long_queue(llama):
    core = core_of(lamina.load(llama.folder))
    core.loop.add(core.plan(random_prompts(4000), {}))
    core.loop.add(core.plan(random_prompts(*[9] * 500), {}))
    core.loop.step()
    assert steps_until_done(core, core.plan([[1, 2, 3]], {"max_new_tokens": 1})) <= 2
