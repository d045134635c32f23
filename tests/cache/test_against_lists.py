"""Every layer kind in one cache, against plain lists of tokens, under random appends, crops, reorders and resets."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from lamina import ops
from lamina.cache import AttentionSpec, CacheLayout, CacheShape, KVCache
from lamina.ops import native
from lamina.ops.tape import Tape
from lamina.runner.feeds import GraphKey, InputBuffers, ScheduledSequence

ROWS, ROLLBACK, SYMBOLS = 3, 2, 16
SPECS = [
    AttentionSpec(1, SYMBOLS, SYMBOLS),
    AttentionSpec(1, SYMBOLS, SYMBOLS, ops.AttentionWindow(window=5)),
    AttentionSpec(1, SYMBOLS, SYMBOLS, ops.AttentionWindow(window=1)),
    AttentionSpec(1, SYMBOLS, SYMBOLS, ops.AttentionWindow(chunk=4)),
    AttentionSpec(1, SYMBOLS, SYMBOLS, shared=True),
]
rows = st.integers(0, ROWS - 1)


def visible(tokens, reach):
    if reach.chunk:
        return tokens[(len(tokens) - 1) // reach.chunk * reach.chunk :]
    return tokens[-reach.window :] if reach.window else tokens


class CacheAgainstLists(RuleBasedStateMachine):
    """Values are one-hot and scores are equal, so attention returns how often each token is among those seen."""

    def __init__(self, dtype, kernels):
        super().__init__()
        self.layout, self.kernels = CacheLayout(SPECS, [dtype] * len(SPECS), torch.device("cpu")), kernels
        self.cache, self.lists = KVCache(self.layout, CacheShape(ROWS, 2, ROLLBACK)), [[] for _ in range(ROWS)]

    @rule(
        new=st.dictionaries(rows, st.lists(st.integers(0, SYMBOLS - 1), min_size=1, max_size=12), min_size=1),
        rejected=st.integers(0, ROLLBACK),
    )
    def append(self, new, rejected):
        feeds = [ScheduledSequence(row, tokens, len(self.lists[row]), 0, 0) for row, tokens in new.items()]
        if (needed := max(feed.end for feed in feeds)) > self.cache.extent.capacity:
            smaller, self.cache = self.cache, KVCache(self.layout, CacheShape(ROWS, needed, ROLLBACK))
            self.cache.inherit(smaller)
        buffers = InputBuffers(GraphKey.exact(feeds, ops.AttentionOptions()))
        buffers.fill(feeds)
        step = buffers.step()
        x = 127 * torch.eye(SYMBOLS)[step.token_ids][:, None]  # int8 holds this exactly.
        prefixes = [self.lists[row] + tokens[: i + 1] for row, tokens in new.items() for i in range(len(tokens))]
        for spec, layer in zip(SPECS, self.cache.layers, strict=True):
            with Tape(self.kernels).running() if self.kernels else torch.no_grad():
                out = layer.attend(torch.zeros_like(x), x, None if spec.shared else x, None, ops.Scoring(1.0), step)
            expected = [torch.eye(SYMBOLS)[visible(prefix, spec.reach)].mean(0) for prefix in prefixes]
            torch.testing.assert_close(out[:, 0] / 127, torch.stack(expected))
        for row, tokens in new.items():
            self.cache.append(row, tokens)
            self.lists[row] = self.lists[row] + tokens[: len(tokens) - min(rejected, len(tokens) - 1)]
            self.cache.crop(row, len(self.lists[row]))  # Rejected drafts can always be taken back.

    @rule(row=rows, count=st.integers(0, 9))
    def crop(self, row, count):
        length = max(0, len(self.lists[row]) - count)
        if self.cache.can_crop(row, length):
            self.cache.crop(row, length)
            self.lists[row] = self.lists[row][:length]

    @rule(sources=st.dictionaries(rows, rows))
    def reorder(self, sources):
        addresses = [tensor.data_ptr() for layer in self.cache.layers for tensor in layer.tensors()]
        self.cache.reorder(sources)
        self.lists = [self.lists[sources.get(row, row)] for row in range(ROWS)]
        assert addresses == [tensor.data_ptr() for layer in self.cache.layers for tensor in layer.tensors()]

    @rule()
    def reset(self):
        self.cache.reset()
        self.lists = [[] for _ in range(ROWS)]

    @invariant()
    def holds_the_lists(self):
        assert self.cache.tokens == self.lists


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("on_kernels", [True, False])
def test_cache_against_lists(dtype, on_kernels):
    kernels = native.choose_kernels(2) if on_kernels else None
    run_state_machine_as_test(lambda: CacheAgainstLists(dtype, kernels), settings=settings(stateful_step_count=25))
