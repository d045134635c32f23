"""Every rate, for each length of traffic, at the server or at each variant of the engine."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from lamina.bench.results import Results
from lamina.bench.serving.client import Client, RequestError
from lamina.bench.serving.endpoint import Endpoint
from lamina.bench.serving.load_generator import Outcome, offer_load
from lamina.bench.serving.metrics import Targets, measure
from lamina.bench.serving.rates import MAX_SEARCH_STEPS, curves_of, next_rate, stored_rate
from lamina.bench.serving.traffic import Request, Traffic
from lamina.bench.sweep_writer import SweepWriter
from lamina.config import Settings

Progress = Callable[[str, float], None]  # what is being done, and the share of it that is finished


@dataclass(frozen=True)
class ServingSweep:
    model: str
    server: Endpoint | Sequence[Settings]  # a URL, or the engine's variants
    traffics: Sequence[Traffic]
    rates: Sequence[float]
    targets: Targets
    options: Mapping[str, Any]  # of generation
    inactive: Mapping[str, str] = field(default_factory=dict)  # flags that cannot matter, with the reasons
    find_max_rate: bool = False
    warmup_requests: int = 8
    request_timeout: float = 300.0  # seconds

    @property
    def max_cells_per_curve(self) -> int:
        return len(self.rates) + (MAX_SEARCH_STEPS if self.find_max_rate else 0)

    def open_clients(self) -> list[Client]:
        """Each is imported only for its own use: a URL needs no PyTorch."""
        if isinstance(self.server, Endpoint):
            from lamina.bench.serving.http_client import HttpClient

            return [HttpClient(self.server, self.model, self.options.get("ignore_eos", True))]
        from lamina.bench.serving.engine_client import EngineClient

        return [EngineClient(self.model, settings, self.options, self.traffics[0]) for settings in self.server]


class ServingRun:
    def __init__(self, sweep: ServingSweep, path: Path | None = None, progress: Progress = lambda *_: None) -> None:
        self._sweep = sweep
        self._progress = progress
        progress(f"opening {sweep.model}", 0)
        self._clients = sweep.open_clients()
        self._cells_per_client = len(sweep.traffics) * sweep.max_cells_per_curve
        self._results = Results(kind="serving", machine=self._clients[0].machine)
        total = len(self._clients) * self._cells_per_client
        identity = sweep, [client.settings for client in self._clients]  # The repr of `Settings` leaves some out.
        self._writer = SweepWriter(self._results, identity, total, path, may_end_early=True)

    def run(self) -> Results | None:
        """None on a rank that only follows the first."""
        is_follower = self._clients[0].is_follower
        for number in range(len(self._clients)):
            client = self._clients.pop(0)  # A variant's weights are freed before the next one's are read.
            self._progress(f"loading {self._sweep.model}", 0)
            with client.running():
                if not is_follower:
                    self._run_curves(client, number * self._cells_per_client)
        if is_follower:
            return None
        self._results.max_request_rates = [curve.max_rate_entry() for curve in curves_of(self._results.measured)]
        self._writer.finish()
        return self._results

    def _run_curves(self, client: Client, first_index: int) -> None:
        for number, traffic in enumerate(self._sweep.traffics):
            self._run_curve(client, traffic, first_index + number * self._sweep.max_cells_per_curve)

    def _run_curve(self, client: Client, traffic: Traffic, first_index: int) -> None:
        verdicts: dict[float, bool] = {}
        refusal = self._warm_up(client, traffic)
        for index, rate in enumerate(self._rates(verdicts), first_index):
            if not self._writer.has(index):
                settings = self._describe(client, traffic, rate)
                outcome = {"error": refusal} if refusal else self._measure(client, traffic, rate)
                self._writer.add(index, {"settings": settings} | outcome)
            [cell] = [cell for cell in self._results.cells if cell.index == index]
            if cell.ran:
                verdicts[rate] = cell.metrics["meets_targets"]

    def _rates(self, verdicts: Mapping[float, bool]) -> Iterator[float]:
        """The caller adds each rate's verdict before it takes the next."""
        sweep = self._sweep
        yield from sweep.rates
        for _ in range(sweep.max_cells_per_curve - len(sweep.rates)):
            rate = next_rate(verdicts, min(sweep.rates)) if verdicts else None
            if rate is None:
                return
            yield rate

    def _warm_up(self, client: Client, traffic: Traffic) -> str | None:
        """Returns why this traffic cannot run, if it cannot."""
        requests = traffic.warmup_requests(self._sweep.warmup_requests)
        results = [outcome.result for outcome in self._offer(client, traffic, requests, "warming up")]
        longest = results[0]
        if not isinstance(longest, RequestError):
            return None
        if longest.is_refusal or all(isinstance(result, RequestError) for result in results):
            return client.explain(longest)
        return None

    def _measure(self, client: Client, traffic: Traffic, rate: float) -> dict[str, Any]:
        outcomes = self._offer(client, traffic, traffic.requests(rate), f"{rate:g} requests/s")
        inactive = {**self._sweep.inactive, **client.inactive}
        return measure(outcomes, self._sweep.targets) | {"check": client.check, "inactive": inactive}

    def _offer(self, client: Client, traffic: Traffic, requests: list[Request], activity: str) -> list[Outcome]:
        self._progress(activity, 0)
        tokens = traffic.prompts(requests, client.vocab_size, client.prompt_generator)
        prompts = list(map(client.encode, tokens))
        timeout = self._sweep.request_timeout
        return asyncio.run(offer_load(client, requests, prompts, timeout, partial(self._progress, activity)))

    def _describe(self, client: Client, traffic: Traffic, rate: float) -> dict[str, Any]:
        sweep = self._sweep
        timing = {"warmup_requests": sweep.warmup_requests, "request_timeout": sweep.request_timeout}
        return client.settings | asdict(traffic) | {"request_rate": stored_rate(rate)} | timing | asdict(sweep.targets)
