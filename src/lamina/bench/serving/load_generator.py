"""An open loop: each request is sent at its own time, however many are still waiting for their answers."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lamina.bench.serving.client import Answer, Client, RequestError
from lamina.bench.serving.traffic import Request

PROGRESS_SECONDS = 1.0  # Drawing the progress takes time from the requests, so it is rare.


@dataclass(frozen=True)
class Outcome:
    """Times are `time.perf_counter`'s."""

    request: Request
    due_time: float  # Latencies count from here, so that a late send cannot hide a wait.
    send_time: float
    end_time: float
    result: Answer | RequestError


async def offer_load(
    client: Client, requests: list[Request], prompts: list[Any], timeout: float, progress: Callable[[float], None]
) -> list[Outcome]:
    """In the order of the requests. `progress` gets the share of them that has ended."""
    tasks: list[asyncio.Task[Outcome]] = []

    async def show_progress() -> None:
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            progress(sum(task.done() for task in tasks) / len(requests))

    async with client.connected():
        ticker = asyncio.create_task(show_progress())
        try:
            start = time.perf_counter()
            for request, prompt in zip(requests, prompts, strict=True):
                due_time = start + request.arrival
                await asyncio.sleep(due_time - time.perf_counter())
                tasks.append(asyncio.create_task(_send(client, request, prompt, due_time, timeout)))
            return await asyncio.gather(*tasks)
        finally:
            for task in (ticker, *tasks):
                task.cancel()
            await asyncio.gather(ticker, *tasks, return_exceptions=True)


async def _send(client: Client, request: Request, prompt: Any, due_time: float, timeout: float) -> Outcome:
    send_time = time.perf_counter()
    try:
        async with asyncio.timeout(timeout):
            answer = await client.send(prompt, request.output_length)
        return Outcome(request, due_time, send_time, answer.end_time, answer)
    except TimeoutError:
        failure = RequestError("timeout", f"no whole answer came in {timeout:g} s", "raise --request-timeout")
    except RequestError as error:
        failure = error
    return Outcome(request, due_time, send_time, time.perf_counter(), failure)
