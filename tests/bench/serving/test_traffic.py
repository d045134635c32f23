import asyncio
import math
import time

import numpy as np
import pytest

from lamina.bench.serving.client import Answer, Client, RequestError
from lamina.bench.serving.load_generator import Outcome, offer_load
from lamina.bench.serving.metrics import Targets, measure
from lamina.bench.serving.rates import MAX_SEARCH_STEPS, bracket, next_rate
from lamina.bench.serving.traffic import Request, Traffic


def test_gaps_are_exponential():
    requests = Traffic(128, 32, 64, num_requests=20_001).requests(rate=50)
    gaps = np.sort(np.diff([request.arrival for request in requests]))
    distance = np.abs(1 - np.exp(-50 * gaps) - np.arange(1, len(gaps) + 1) / len(gaps)).max()
    assert distance < 1.63 / math.sqrt(len(gaps))  # Kolmogorov-Smirnov, at 1%


@pytest.mark.parametrize("count", [1, 2, 6, 100])
def test_even_a_short_run_has_the_rate_asked_for(count):
    requests = Traffic(128, 32, 64, num_requests=count).requests(rate=4)
    assert requests[-1].arrival == pytest.approx((count - 1) / 4)


def test_lengths_spread_about_their_means_and_repeat_with_the_seed():
    traffic = Traffic(100, 20, prefix_length=40, num_requests=5000)
    requests = traffic.requests(1)
    assert {request.input_length for request in requests} == set(range(70, 131))
    assert {request.output_length for request in requests} == set(range(10, 31))
    assert requests == traffic.requests(1) != Traffic(100, 20, 40, num_requests=5000, seed=1).requests(1)
    assert [4 * request.arrival for request in traffic.requests(4)] == [request.arrival for request in requests]
    assert {request.arrival for request in traffic.requests(math.inf)} == {0}
    assert min(request.output_length for request in Traffic(2, 2, 0, length_spread=1).requests(1)) == 1


def test_metrics_of_known_times():
    def outcome(due, chunks, tokens):
        answer = Answer(chunks, chunks[-1], input_tokens=10, output_tokens=tokens)
        return Outcome(Request(due, 10, 3, 0), due, due, chunks[-1], answer)

    outcomes = [
        outcome(0, [0.1, 0.2, 0.3], 3),
        outcome(1, [1.6, 1.7, 1.8], 3),  # It starts too late.
        outcome(2, [2.1, 2.7], 3),  # It goes on too slowly.
        outcome(2.5, [2.7], 1),
        Outcome(Request(3, 10, 3, 0), 3, 3, 5, RequestError("timeout", "slow")),
    ]
    metrics = measure(outcomes, Targets(500, 200, 0.4))["metrics"]
    expected = {
        "time_to_first_token_ms": 250,
        "time_to_first_token_p50_ms": 150,
        "time_between_output_tokens_p90_ms": 400,
        "time_per_output_token_p90_ms": 260,
        "total_time_p50_ms": 500,
        "throughput_tokens_per_sec": 2,
        "throughput_requests_per_sec": 0.8,
        "goodput_requests_per_sec": 0.4,
        "attainment": 0.4,
        "max_concurrency": 2,
        "short_answers": 1,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert metrics["meets_targets"]
    assert not measure(outcomes, Targets(500, 200, 0.41))["metrics"]["meets_targets"]


def test_a_late_send_counts_as_latency():
    class Blocking(Client):
        async def send(self, prompt, output_length):
            time.sleep(prompt)
            now = time.perf_counter()
            return Answer([now], now)

    requests = [Request(0, 1, 1, 0), Request(0.01, 1, 1, 0)]
    outcomes = asyncio.run(offer_load(Blocking({}, {}, 1, None), requests, [0.1, 0], 10, lambda _: None))
    _, late = measure(outcomes, Targets())["requests"]
    assert late["ttft_ms"] >= late["send_lag_ms"] >= 89


@pytest.mark.parametrize("capacity", [0.01, 0.3, 1, 7.7, 100, math.inf])
def test_the_search_closes_in_on_the_capacity(capacity):
    verdicts = {}
    rate = 1.0
    while rate and len(verdicts) <= MAX_SEARCH_STEPS:
        assert rate not in verdicts
        verdicts[rate] = rate <= capacity
        rate = next_rate(verdicts, lowest_given=1)
    met, missed = bracket(verdicts)
    if capacity == 0.01:
        assert (met, missed) == (None, 1 / 16)
    elif capacity == math.inf:
        assert (met, missed) == (4096, None)
    else:
        assert met <= capacity < missed <= 1.1 * met
