"""What the load generator needs of the engine or of a server."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Answer:
    """Times are `time.perf_counter`'s. A count is None if the server did not give it."""

    chunk_times: list[float] = field(default_factory=list)  # of each piece of the answer, which has a token or more
    end_time: float = 0.0
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


class RequestError(Exception):
    """One request has failed. That is a measurement, and the run goes on."""

    def __init__(self, cause: str, message: str, remedy: str = "see the server's log", is_refusal: bool = False):
        super().__init__(message)
        self.cause = cause  # Failures are counted by this.
        self.remedy = remedy
        self.is_refusal = is_refusal  # The same request would fail again, even with no load.


class Client(ABC):
    def __init__(
        self, settings: dict[str, Any], machine: dict[str, Any], vocab_size: int, prompt_generator: np.random.Generator
    ) -> None:
        self.settings = settings  # as they took effect
        self.machine = machine  # a result file's; empty if unknown
        self.vocab_size = vocab_size  # Prompts are drawn from this many tokens.
        self.prompt_generator = prompt_generator
        self.is_follower = False  # a rank that sends nothing
        self.check: dict[str, Any] = {}  # empty if none ran
        self.inactive: dict[str, str] = {}  # options that had no effect, with the reasons

    def running(self) -> AbstractContextManager[object]:
        """Around all the rates."""
        return nullcontext()

    def connected(self) -> AbstractAsyncContextManager[object]:
        """Around the requests of one rate."""
        return nullcontext()

    def encode(self, tokens: list[int]) -> Any:
        """The prompt as `send` takes it. This is not timed."""
        return tokens

    @abstractmethod
    async def send(self, prompt: Any, output_length: int) -> Answer:
        """Raises `RequestError`. Cancelling it abandons the request."""

    def explain(self, error: RequestError) -> str:
        """The message for an error that keeps a cell from running."""
        return f"{error}; {error.remedy}" if error.remedy else str(error)
