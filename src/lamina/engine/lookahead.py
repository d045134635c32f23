"""When a decode step may be launched before the host knows the tokens that it takes.

The device passes the last step's tokens on by itself, so it never waits while the host detokenizes, sends, and builds
the next batch. A sequence that turns out to have ended has then computed one token too many. That is dropped as a
rejected draft is.
"""

from lamina.cache import KVCacheManager
from lamina.engine.admission import Admission
from lamina.engine.request import Request
from lamina.engine.scheduler import Chunk
from lamina.runner import ScheduledSequence

UNKNOWN_TOKEN = 0


def reserve_next_step(
    step: list[Chunk], admission: Admission, manager: KVCacheManager
) -> list[ScheduledSequence] | None:
    """One more token for each sequence of a decode step that has run; or None if the scheduler has a say."""
    if not admission.is_settled or any(spec.is_recurrent for spec in manager.layout.specs):
        return None
    if sum(not request.is_paused for request in admission.running) != len(step):
        return None
    if any(request.call.is_abandoned for request in admission.running):
        return None
    if not all(_goes_on(chunk.request) for chunk in step):
        return None
    sequences = []
    for chunk in step:
        slot = chunk.sequence.slot
        assert slot is not None
        if not manager.extend(slot, chunk.stop + 1):
            return None
        sequences.append(ScheduledSequence(slot, [UNKNOWN_TOKEN], chunk.stop, chunk.request.prompt_length, 1))
    for sequence in sequences:
        manager.commit(sequence.slot, [], written=sequence.end)
    return sequences


def _goes_on(request: Request) -> bool:
    """Whether only a stop can keep it from a plain next step, which overwrites this step's logits."""
    call = request.call
    options = call.options
    reads_logits = options.output_logits or options.logprobs is not None
    length = len(request.sequences[0].tokens) + 1
    has_room = length < min(request.max_length, request.pause_length) and not options.cache_growth
    return has_room and not (reads_logits or call.drafter)
