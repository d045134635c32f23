"""Seeded requests: when each arrives, how long it is, and which prefix it shares."""

from dataclasses import dataclass, replace

import numpy as np

from lamina.errors import UsageError

MAX_TOKENS = 2**26  # of all the requests at one rate


@dataclass(frozen=True)
class Request:
    arrival: float  # seconds after the first request's
    input_length: int  # with the prefix
    output_length: int
    prefix: int  # which of the shared prefixes the prompt starts with


@dataclass(frozen=True)
class Traffic:
    input_length: int
    output_length: int
    prefix_length: int
    num_prefixes: int = 4
    length_spread: float = 0.5  # An answer, and a prompt past its prefix, is within this share of its mean length.
    num_requests: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        if self.prefix_length >= self.input_length:
            raise UsageError(
                f"a prefix of {self.prefix_length} tokens leaves nothing of a prompt of {self.input_length}; "
                "lower --prefix-length or raise --input-length"
            )
        num_prompts = max(self.num_requests, self.num_prefixes)
        if num_prompts * (self.input_length + self.output_length) > MAX_TOKENS:
            raise UsageError(f"a cell may hold {MAX_TOKENS:,} tokens; lower --num-requests or the lengths")

    def requests(self, rate: float) -> list[Request]:
        """Every rate gets the same lengths, and the same gaps to scale, so that a curve shows the rate alone."""
        generator = np.random.default_rng(self.seed)
        count = self.num_requests
        gaps = generator.exponential(size=count - 1)
        if count > 1:  # A Poisson process, given its count. Unscaled, 100 gaps miss the rate by about 10%.
            gaps /= gaps.mean() * rate
        arrivals = [0.0, *gaps.cumsum().tolist()]
        suffixes = generator.integers(*self._range(self.input_length - self.prefix_length), count, endpoint=True)
        outputs = generator.integers(*self._range(self.output_length), count, endpoint=True)
        prefixes = generator.integers(self.num_prefixes, size=count)
        inputs = self.prefix_length + suffixes
        return list(map(Request, arrivals, inputs.tolist(), outputs.tolist(), prefixes.tolist()))

    def warmup_requests(self, count: int) -> list[Request]:
        """All at once. The first has the longest prompt and answer, so that lengths that do not fit show early."""
        requests = self.requests(np.inf)
        longest_input = max(request.input_length for request in requests)
        longest_output = max(request.output_length for request in requests)
        longest = replace(requests[0], input_length=longest_input, output_length=longest_output)
        return [longest, *requests[1:count]]

    def prompts(self, requests: list[Request], vocab_size: int, generator: np.random.Generator) -> list[list[int]]:
        """Each call draws new prefixes too, so that no run finds an earlier one's in the server's cache."""
        prefixes = generator.integers(vocab_size, size=(self.num_prefixes, self.prefix_length)).tolist()
        return [
            prefixes[request.prefix]
            + generator.integers(vocab_size, size=request.input_length - self.prefix_length).tolist()
            for request in requests
        ]

    def _range(self, mean: int) -> tuple[int, int]:
        reach = min(int(mean * self.length_spread), mean - 1)
        return mean - reach, mean + reach
