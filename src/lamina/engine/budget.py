"""How many prompt tokens a step may take."""

ADDED_STEPS = 2  # While somebody reads a stream, a call's prompts may add so many decode steps to a step's time.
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
        self._timed_rows = 0  # that the last decode step had
        self._seconds_per_token: float | None = None  # that prefill adds to a step

    def tokens(self, num_decoding: int, is_watched: bool, num_calls: int) -> int:
        """Each of the calls that have prompts brings a share: in a crowd, small chunks would slow everybody down."""
        room = max(self.max_tokens - num_decoding, self.max_tokens // 4)
        return min(room, num_calls * self._share(num_decoding)) if is_watched else room

    def record(self, prefill_tokens: int, num_decoding: int, seconds: float) -> None:
        if not prefill_tokens:
            usual = self._decode_seconds or seconds
            # A step that the system held up says little about the next.
            self._decode_seconds = usual + SMOOTHING * (min(seconds, 2 * usual) - usual)
            self._timed_rows = num_decoding
        elif prefill_tokens >= MIN_TOKENS:
            added = max(seconds - (self._decode_seconds or 0), seconds / 4)
            measured = added / (prefill_tokens + self._untimed_rows(num_decoding))
            usual = self._seconds_per_token or measured
            # One lucky step must not bring on a chunk that is too long, so the estimate rises faster than it falls.
            self._seconds_per_token = max(measured, usual + SMOOTHING * (measured - usual))

    def _share(self, num_decoding: int) -> int:
        if not self._is_timed:
            return UNTIMED_TOKENS
        if not (self._decode_seconds and self._seconds_per_token):
            return MIN_TOKENS
        step_in_tokens = self._decode_seconds / self._seconds_per_token + self._untimed_rows(num_decoding)
        return max(MIN_TOKENS, int(ADDED_STEPS * step_in_tokens))

    def _untimed_rows(self, num_decoding: int) -> int:
        """Under load every step has prompts. Sequences that have joined since a plain one cost what tokens do."""
        return max(0, num_decoding - self._timed_rows)
