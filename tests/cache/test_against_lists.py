"""Every layer kind in one cache, against lists of tokens, under random appends, truncations, reorders and resets."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from lamina import ops
from lamina.backends.cpu.backend import CpuBackend
from lamina.backends.reference.backend import ReferenceBackend
from lamina.cache import AttentionSpec, CacheLayout, CacheShape, KVCache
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
slots = st.integers(0, SLOTS - 1)


def visible(tokens, window):
    if window.chunk:
        return tokens[(len(tokens) - 1) // window.chunk * window.chunk :]
    return tokens[-window.sliding :] if window.sliding else tokens


class CacheAgainstLists(RuleBasedStateMachine):
    """Values are one-hot and scores are equal, so attention returns how often each token is among those seen."""

    def __init__(self, dtype, backend):
        super().__init__()
        self.layout, self.backend = CacheLayout(SPECS, [dtype] * len(SPECS), torch.device("cpu")), backend
        self.cache, self.lists = KVCache(self.layout, CacheShape(SLOTS, 2, ROLLBACK)), [[] for _ in range(SLOTS)]

    @rule(
        new=st.dictionaries(slots, st.lists(st.integers(0, SYMBOLS - 1), min_size=1, max_size=12), min_size=1),
        rejected=st.integers(0, ROLLBACK),
    )
    def append(self, new, rejected):
        sequences = [ScheduledSequence(slot, tokens, len(self.lists[slot]), 0, 0) for slot, tokens in new.items()]
        if (needed := max(sequence.end for sequence in sequences)) > self.cache.shape.capacity:
            smaller, self.cache = self.cache, KVCache(self.layout, CacheShape(SLOTS, needed, ROLLBACK))
            self.cache.copy_from(smaller)
        buffers = InputBuffers(GraphKey.exact(sequences, ops.AttentionOptions()))
        buffers.fill(sequences)
        batch = buffers.batch()
        x = 127 * torch.eye(SYMBOLS)[batch.token_ids][:, None]  # int8 holds this exactly.
        prefixes = [self.lists[slot] + tokens[: i + 1] for slot, tokens in new.items() for i in range(len(tokens))]
        for spec, layer in zip(SPECS, self.cache.layers, strict=True):
            with self.backend.dispatcher(immediate=True).running():
                out = attend(
                    layer, torch.zeros_like(x), x, None if spec.values_in_keys else x, None, ops.Scoring(1.0), batch
                )
            expected = [torch.eye(SYMBOLS)[visible(prefix, spec.window)].mean(0) for prefix in prefixes]
            torch.testing.assert_close(out[:, 0] / 127, torch.stack(expected))
        for slot, tokens in new.items():
            self.cache.append(slot, tokens)
            self.lists[slot] = self.lists[slot] + tokens[: len(tokens) - min(rejected, len(tokens) - 1)]
            self.cache.truncate(slot, len(self.lists[slot]))  # Rejected drafts can always be taken back.

    @rule(slot=slots, count=st.integers(0, 9))
    def truncate(self, slot, count):
        length = max(0, len(self.lists[slot]) - count)
        if self.cache.can_truncate(slot, length):
            self.cache.truncate(slot, length)
            self.lists[slot] = self.lists[slot][:length]

    @rule(sources=st.dictionaries(slots, slots))
    def reorder(self, sources):
        addresses = [tensor.data_ptr() for layer in self.cache.layers for tensor in layer.tensors()]
        self.cache.reorder(sources)
        self.lists = [self.lists[sources.get(slot, slot)] for slot in range(SLOTS)]
        assert addresses == [tensor.data_ptr() for layer in self.cache.layers for tensor in layer.tensors()]

    @rule()
    def reset(self):
        self.cache.reset()
        self.lists = [[] for _ in range(SLOTS)]

    @invariant()
    def holds_the_lists(self):
        assert self.cache.tokens == self.lists


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("on_kernels", [True, False])
def test_cache_against_lists(dtype, on_kernels):
    backend = CpuBackend.for_this_cpu(2) if on_kernels else ReferenceBackend()
    run_state_machine_as_test(lambda: CacheAgainstLists(dtype, backend), settings=settings(stateful_step_count=25))
