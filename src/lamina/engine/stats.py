"""An engine's memory, load and counts."""

from dataclasses import dataclass, field

from lamina.engine.loop import EngineLoop


@dataclass(frozen=True)
class Stats:
    weight_bytes: int
    cache_bytes: int  # allocated now
    cache_allocations: int  # since loading
    graphs_recorded: int  # since loading
    preemptions: int = 0  # since loading
    snapshot_bytes: int = 0  # beside the cache
    # The load is not compared, so that equal stats mean that nothing was allocated or recorded in between.
    running_requests: int = field(default=0, compare=False)  # A request is for one text.
    waiting_requests: int = field(default=0, compare=False)
    cache_pages: int = field(default=0, compare=False)
    used_pages: int = field(default=0, compare=False)  # by running requests. The others may still hold prefixes.
    prompt_tokens: int = field(default=0, compare=False)  # since loading
    cached_tokens: int = field(default=0, compare=False)  # of those, which were not computed again

    @classmethod
    def of(cls, loop: EngineLoop, weight_bytes: int) -> "Stats":
        """From any thread, without waiting for a step."""
        manager = loop.manager
        admission = loop.admission
        return cls(
            weight_bytes=weight_bytes,
            cache_bytes=manager.nbytes,
            cache_allocations=manager.allocations,
            graphs_recorded=loop.runner.graphs_recorded,
            preemptions=admission.preemptions,
            snapshot_bytes=manager.snapshots.nbytes,
            running_requests=len(admission.running),
            waiting_requests=sum(len(call.waiting) for call in list(loop.calls)),
            cache_pages=manager.pool.size,
            used_pages=manager.pool.num_held,
            prompt_tokens=admission.prompt_tokens,
            cached_tokens=admission.cached_tokens,
        )
