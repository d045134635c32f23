"""Every layer kind in one cache, against lists of tokens, under random starts, appends, forks and growth."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from lamina import ops
from lamina.backends.cpu.backend import CpuBackend
from lamina.backends.reference.backend import ReferenceBackend
from lamina.cache import AttentionSpec, CacheLayout, CacheShape, KVCacheManager
from lamina.layers.attention import attend
from lamina.runner import GraphKey, InputBuffers, ScheduledSequence

SLOTS, ROLLBACK, SYMBOLS = 3, 2, 16
SPECS = [
    AttentionSpec(1, SYMBOLS, SYMBOLS),
    AttentionSpec(1, SYMBOLS, SYMBOLS, ops.AttentionWindow(sliding=5)),
    AttentionSpec(1, SYMBOLS, SYMBOLS, ops.AttentionWindow(sliding=1)),
    AttentionSpec(1, SYMBOLS, SYMBOLS, ops.AttentionWindow(chunk=4)),
    AttentionSpec(1, SYMBOLS, SYMBOLS, values_in_keys=True),
]
choices = st.integers(0, 99)
symbols = st.integers(0, SYMBOLS - 1)


def visible(tokens, window):
    if window.chunk:
        return tokens[(len(tokens) - 1) // window.chunk * window.chunk :]
    return tokens[-window.sliding :] if window.sliding else tokens


class CacheAgainstLists(RuleBasedStateMachine):
    """Values are one-hot and scores are equal, so attention returns how often each token is among those seen."""

    def __init__(self, specs, dtype, backend):
        super().__init__()
        self.specs, self.backend = specs, backend
        self.manager = KVCacheManager(CacheLayout(specs, [dtype] * len(specs), torch.device("cpu")))
        self.manager.grow(CacheShape(SLOTS, 2, ROLLBACK))
        self.lists, self.past = {}, [[]]

    def reach(self, length):
        if length > self.manager.shape.capacity:
            self.manager.grow(CacheShape(SLOTS, length, ROLLBACK))

    def slot(self, choice):
        return list(self.lists)[choice % len(self.lists)]

    @precondition(lambda self: len(self.lists) < SLOTS)
    @rule(choice=choices, cut=st.sampled_from([0, 0, 1, 3, 9, 70]))
    def start_with_a_known_prefix(self, choice, cut):
        known = [*self.past, *self.lists.values()]
        tokens = known[choice % len(known)][: -cut or None]
        prefix = self.manager.find_prefix(b"", tokens)
        self.lists[self.manager.allocate(b"", tokens[: prefix.length], prefix)] = tokens[: prefix.length]

    @precondition(lambda self: self.lists)
    @rule(
        new=st.dictionaries(choices, st.lists(symbols, min_size=1, max_size=12), min_size=1, max_size=3),
        repeats=st.sampled_from([1, 1, 7]),
        rejected=st.integers(0, ROLLBACK),
    )
    def append(self, new, repeats, rejected):
        new = {self.slot(choice): tokens * repeats for choice, tokens in new.items()}
        sequences = [ScheduledSequence(slot, tokens, len(self.lists[slot]), 0, 0) for slot, tokens in new.items()]
        self.reach(max(sequence.end for sequence in sequences))
        assert all(self.manager.extend(sequence.slot, sequence.end) for sequence in sequences)
        buffers = InputBuffers(GraphKey.exact(sequences, ops.AttentionOptions()))
        buffers.fill(sequences)
        batch = buffers.batch()
        x = 127 * torch.eye(SYMBOLS)[batch.token_ids][:, None]  # int8 holds this exactly.
        prefixes = [self.lists[slot] + tokens[: i + 1] for slot, tokens in new.items() for i in range(len(tokens))]
        for spec, layer in zip(self.specs, self.manager.cache.layers, strict=True):
            with self.backend.dispatcher(immediate=True).running():
                out = attend(
                    layer, torch.zeros_like(x), x, None if spec.values_in_keys else x, None, ops.Scoring(1.0), batch
                )
            expected = [torch.eye(SYMBOLS)[visible(prefix, spec.window)].mean(0) for prefix in prefixes]
            torch.testing.assert_close(out[:, 0] / 127, torch.stack(expected))
        for sequence in sequences:  # Rejected drafts can always be taken back.
            kept = sequence.token_ids[: max(1, len(sequence.token_ids) - rejected)]
            self.manager.commit(sequence.slot, kept, sequence.end)
            self.lists[sequence.slot] = self.lists[sequence.slot] + kept

    @precondition(lambda self: 0 < len(self.lists) < SLOTS)
    @rule(choice=choices)
    def fork(self, choice):
        parent = self.slot(choice)
        self.lists[self.manager.allocate(b"", self.lists[parent], self.manager.prefix_in(parent))] = self.lists[parent]

    @precondition(lambda self: self.lists)
    @rule(choice=choices)
    def finish(self, choice):
        slot = self.slot(choice)
        self.manager.free(slot)
        self.past.append(self.lists.pop(slot))

    @invariant()
    def no_page_is_lost(self):
        assert self.manager.num_idle_slots == SLOTS - len(self.lists)
        assert self.lists or self.manager.pool.num_available == self.manager.shape.num_pages


@pytest.mark.parametrize("specs", [SPECS, [spec for spec in SPECS if spec.is_paged]], ids=["all", "paged"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("on_kernels", [True, False])
def test_cache_against_lists(specs, dtype, on_kernels):
    # A long prefill would otherwise attend in int16, which does not count exactly.
    backend = CpuBackend.for_this_cpu(2).without_rounding() if on_kernels else ReferenceBackend()
    limits = settings(stateful_step_count=25, max_examples=20)
    run_state_machine_as_test(lambda: CacheAgainstLists(specs, dtype, backend), settings=limits)
