"""How many prompt tokens a step may take."""

MAX_GAP_STEPS = 3  # While somebody reads a stream, a step should take no longer than so many decode steps.
MIN_TOKENS = 8
UNTIMED_TOKENS = 64
SMOOTHING = 0.25


class PrefillBudget:
    """Large chunks make the best use of the machine, and small ones keep streams flowing. Step times decide."""

    def __init__(self, max_tokens: int, is_timed: bool = True) -> None:
        """Ranks must all decide alike, so theirs is not timed."""
        self.max_tokens = max_tokens
        self._is_timed = is_timed
        self._decode_seconds: float | None = None
        self._seconds_per_token: float | None = None  # that prefill adds to a step

    def tokens(self, num_decoding: int, is_watched: bool) -> int:
        room = max(self.max_tokens - num_decoding, self.max_tokens // 4)
        if not is_watched:
            return room
        if not self._is_timed:
            return min(room, UNTIMED_TOKENS)
        if not (self._decode_seconds and self._seconds_per_token):
            return MIN_TOKENS
        affordable = int((MAX_GAP_STEPS - 1) * self._decode_seconds / self._seconds_per_token)
        return max(MIN_TOKENS, min(room, affordable))

    def record(self, prefill_tokens: int, seconds: float) -> None:
        if not prefill_tokens:
            usual = self._decode_seconds or seconds
            # A step that the system held up says little about the next.
            self._decode_seconds = usual + SMOOTHING * (min(seconds, 2 * usual) - usual)
        elif prefill_tokens >= MIN_TOKENS:
            added = max(seconds - (self._decode_seconds or 0), seconds / 4)
            measured = added / prefill_tokens
            usual = self._seconds_per_token or measured
            # One lucky step must not bring on a chunk that is too long, so the estimate rises faster than it falls.
            self._seconds_per_token = max(measured, usual + SMOOTHING * (measured - usual))
