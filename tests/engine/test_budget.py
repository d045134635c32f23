"""The prefill budget, on a made-up machine: a step takes 20 ms, and 1 ms for each token."""

from lamina.engine.budget import PrefillBudget


def run_step(budget, prefill_tokens, num_decoding):
    budget.record(prefill_tokens, num_decoding, (20 + prefill_tokens + num_decoding) / 1000)


def test_each_waiting_call_adds_two_decode_steps_even_as_streams_join():
    budget = PrefillBudget(512)
    run_step(budget, 0, 1)
    run_step(budget, 100, 1)
    for num_decoding in range(1, 17):  # No step is without prompts.
        tokens = budget.tokens(num_decoding, is_watched=True, num_calls=1)
        assert 1.9 <= tokens / (20 + num_decoding) <= 2.1
        assert budget.tokens(num_decoding, is_watched=True, num_calls=3) == 3 * tokens
        run_step(budget, tokens, num_decoding)
    assert budget.tokens(16, is_watched=True, num_calls=50) == budget.tokens(16, is_watched=False, num_calls=1) == 496
