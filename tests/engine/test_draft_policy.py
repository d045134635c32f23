"""Adaptive speculation, on a simulated machine whose best fixed draft length is known."""

import random

import pytest
from support import EXACT, core_of, random_prompts

import lamina
from lamina.engine.draft_policy import DraftPolicy

MAX_LENGTH = 8


def roofline(tokens):
    return max(1, tokens / 3)


def simulate(policy, acceptance, draft_seconds, step_seconds, sequences=1, steps=600):
    """Tokens a second, and the drafts' mean length."""
    draws = random.Random(0)
    tokens = seconds = drafted = 0
    for _ in range(steps):
        length = 0
        while length < MAX_LENGTH and policy.wants_another([[None] * length] * sequences):
            length += 1
        accepted = [next((i for i in range(length) if draws.random() > acceptance), length) for _ in range(sequences)]
        step = step_seconds(sequences * (1 + length)) * draws.uniform(0.95, 1.05)
        policy.record([[None] * length] * sequences, accepted, length * draft_seconds, step)
        tokens += sequences + sum(accepted)
        seconds += step + length * draft_seconds
        drafted += length
    return tokens / seconds, drafted / steps


@pytest.mark.parametrize("sequences", [1, 16])
@pytest.mark.parametrize("step_seconds", [roofline, lambda tokens: 1 + tokens / 50])
@pytest.mark.parametrize("draft_seconds", [0, 0.1, 1])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.7, 1])
def test_it_comes_near_the_best_fixed_length(acceptance, draft_seconds, step_seconds, sequences):
    best = max(
        sequences
        * sum(acceptance**i for i in range(length + 1))
        / (step_seconds(sequences * (1 + length)) + length * draft_seconds)
        for length in range(MAX_LENGTH + 1)
    )
    rate, _ = simulate(DraftPolicy(), acceptance, draft_seconds, step_seconds, sequences)
    assert rate > 0.9 * best


@pytest.mark.parametrize("is_timed", [True, False])
def test_it_turns_itself_off_and_on_again(is_timed):
    policy = DraftPolicy(is_timed)
    assert simulate(policy, 0, 0.1, roofline)[1] < 0.15
    assert simulate(policy, 0.9, 0.1, roofline)[1] > 1.5


def test_a_draft_ends_where_its_drafter_is_unsure():
    policy = DraftPolicy()
    simulate(policy, 0.7, 0.1, roofline, steps=50)
    assert policy.wants_another([[0.95]])
    assert not policy.wants_another([[0.05]])


def test_a_useless_assistant_is_soon_left_idle(llama, mistral):
    engine, prompts = lamina.load(llama.folder, **EXACT), random_prompts(5)
    options = {"max_new_tokens": 100, "ignore_eos": True}
    [plain] = engine.generate(prompts, **options)
    engine.generate(prompts, max_new_tokens=2, assistant_model=mistral.folder)
    assistant = core_of(engine).assistant
    assistant.policy = DraftPolicy(is_timed=False)
    steps = []
    step = assistant.loop.step
    assistant.loop.step = lambda: steps.append(1) or step()
    assert engine.generate(prompts, assistant_model=mistral.folder, **options) == [plain]
    assert 0 < len(steps) < 40
