"""How long a draft is worth making, from how many of its tokens are accepted and from what each costs."""

from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median_low

CONFIDENCE_LEVELS = 5
PRIOR_TOKENS = 3  # A drafter's own confidence counts as much as so many verified tokens.
MEMORY = 0.97  # Each verified token leaves this much weight to those before it.
TIMES_KEPT = 5
# Steps without a draft until one is tried again: if it would pay at the hoped acceptance, or after the most anyway.
MIN_PAUSE, MAX_PAUSE = 8, 128
HOPED_ACCEPTANCE = 0.8
# Untimed, in steps of one token: what each further token adds to a step, and what drafting it takes.
UNTIMED_TOKEN_COST = 0.1
UNTIMED_DRAFT_COST = 0.1

# For each token of each sequence's draft, the probability that its drafter gives it, or None.
Confidences = Sequence[Sequence[float | None]]


class Acceptance:
    """The recent share of draft tokens that were right, of those whose predecessors were."""

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._accepted = 0.0
        self._verified = 0.0

    @property
    def rate(self) -> float:
        return (self._accepted + PRIOR_TOKENS * self._prior) / (self._verified + PRIOR_TOKENS)

    def add(self, is_accepted: bool) -> None:
        self._accepted = MEMORY * self._accepted + is_accepted
        self._verified = MEMORY * self._verified + 1


class DraftPolicy:
    """For one drafter. A draft grows for as long as a further token would raise the step's tokens a second."""

    def __init__(self, is_timed: bool = True) -> None:
        """Ranks must all decide alike, so theirs is not timed, and ignores confidences, which may round apart."""
        self._is_timed = is_timed
        self._overall = Acceptance(0.6)
        self._by_level = [Acceptance((level + 0.5) / CONFIDENCE_LEVELS) for level in range(CONFIDENCE_LEVELS)]
        self._step_times: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=TIMES_KEPT))  # by tokens
        self._draft_times: deque[float] = deque(maxlen=TIMES_KEPT)  # for a token of every sequence
        self._pause = MIN_PAUSE
        self._steps_without_draft = 1

    def wants_another(self, drafts: Confidences) -> bool:
        """Whether to add a token to each of these drafts."""
        length = max(map(len, drafts))
        if self._is_timed and len(self._draft_times) < 2:
            return length < 2
        if not length and self._steps_without_draft >= MAX_PAUSE:  # The times may be out of date.
            return True
        is_trial = not length and self._steps_without_draft >= self._pause  # The text may have become easier.
        return self._is_worth_extending(drafts, max(HOPED_ACCEPTANCE * is_trial, self._overall.rate))

    def record(
        self, drafts: Confidences, accepted: Sequence[int], draft_seconds: float, step_seconds: float | None
    ) -> None:
        """`step_seconds` is None for a step that did more than verify these drafts."""
        for draft, count in zip(drafts, accepted, strict=True):
            for position, confidence in enumerate(draft[: count + 1]):
                self._overall.add(position < count)
                if (by_level := self._acceptance(confidence)) is not self._overall:
                    by_level.add(position < count)
        if step_seconds is not None:
            self._step_times[_step_tokens(drafts)].append(step_seconds)
        length = max(map(len, drafts))
        if not length:
            self._steps_without_draft += 1
            return
        if not self._steps_without_draft:  # Otherwise the drafter has also had to catch up with the text.
            self._draft_times.append(draft_seconds / length)
        was_a_trial = self._steps_without_draft >= self._pause
        self._pause = min(2 * self._pause, MAX_PAUSE) if was_a_trial and not any(accepted) else MIN_PAUSE
        self._steps_without_draft = 0

    def _is_worth_extending(self, drafts: Confidences, next_acceptance: float) -> bool:
        expected_tokens = 0.0
        extra_tokens = 0.0
        for draft in drafts:
            chance = 1.0  # that the draft is right so far
            expected_tokens += 1
            for confidence in draft:
                chance *= self._acceptance(confidence).rate
                expected_tokens += chance
            extra_tokens += chance * next_acceptance
        draft_seconds = median_low(self._draft_times) if self._is_timed else UNTIMED_DRAFT_COST
        tokens = _step_tokens(drafts)
        seconds = self._step_seconds(tokens) + draft_seconds * max(map(len, drafts))
        extra_seconds = self._step_seconds(tokens + len(drafts)) - self._step_seconds(tokens) + draft_seconds
        return extra_tokens * seconds > expected_tokens * extra_seconds

    def _acceptance(self, confidence: float | None) -> Acceptance:
        if confidence is None or not self._is_timed:
            return self._overall
        return self._by_level[min(int(confidence * CONFIDENCE_LEVELS), CONFIDENCE_LEVELS - 1)]

    def _step_seconds(self, tokens: int) -> float:
        """A size that has not been timed gets the least that the others allow, so that it is tried if it could win."""
        if not (self._is_timed and self._step_times):
            return 1 + UNTIMED_TOKEN_COST * (tokens - 1)
        if tokens in self._step_times:
            return median_low(self._step_times[tokens])
        return max(median_low(times) * min(1, tokens / timed) for timed, times in self._step_times.items())


def _step_tokens(drafts: Confidences) -> int:
    return sum(1 + len(draft) for draft in drafts)
