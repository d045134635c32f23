"""No step may run twice, and no padding may touch a real sequence. A recurrent state shows both at once."""

from dataclasses import dataclass

import pytest
import torch
from support import EXACT, ODD_SIZES, assert_matches, cache_tensors, random_prompts, write_checkpoint

import lamina
from lamina import ops
from lamina.cache import LayerCache, LayerSpec
from lamina.layers.cost import Layer
from lamina.models import llama

NEW_TOKENS = 6


@ops.Op
def running_sum(x, state, batch):
    """Each token's sum over its sequence so far. `state` holds each slot's sum, and then how many tokens it has."""
    slots = batch.slots.long()
    same_sequence = slots[:, None] == slots
    starts_here = (same_sequence & (batch.positions == 0)).any(1, keepdim=True)
    before = torch.where(starts_here, 0, state[slots])
    counted = torch.nn.functional.pad(x, (0, 1), value=1)
    state[slots] = before + same_sequence.float() @ counted
    return (before + same_sequence.tril().float() @ counted)[:, :-1].contiguous()


@dataclass(frozen=True)
class SumCache(LayerCache):
    state: torch.Tensor

    def tensors(self):
        return [self.state]

    def copy_slot(self, slot, source, source_slot, written):
        self.state[slot] = source.state[source_slot]

    def can_resume(self, length, written):
        return length == written


@dataclass(frozen=True)
class SumSpec(LayerSpec):
    width: int
    kind = "state"
    has_keys = False
    can_roll_back = False

    def allocate(self, shape, dtype, device):
        return SumCache(torch.full((shape.num_slots, self.width + 1), torch.nan, device=device))

    def bytes_touched(self, positions, dtype):
        return 4 * self.width


class RunningSum(Layer):
    def __init__(self, width):
        super().__init__()
        self.cache_spec = SumSpec(width)

    def forward(self, x, batch, cache, residual):
        return ops.add(batch.wanted_rows(running_sum(x, cache.state, batch)), residual)


class RecurrentLlama(llama.Llama):
    def attention(self, weights, index):
        return RunningSum(self.hidden_size)


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Generates on a Llama whose attention is a running sum, against transformers' Llama changed in the same way."""
    monkeypatch.setattr(llama, "FAMILY", RecurrentLlama)
    oracle = write_checkpoint(tmp_path, **ODD_SIZES)
    for layer in oracle.model.layers:
        layer.self_attn.forward = lambda hidden_states, **_: (hidden_states.cumsum(1), None)

    def run(**settings):
        engine = lamina.load(tmp_path, max_batch_size=4, max_cache_len=16, **EXACT | settings)
        lengths = (2, 5, 7)  # Three sequences in a bucket of four, which cross into a second bucket of lengths.
        options = {"max_new_tokens": NEW_TOKENS, "bucket_size": 8, "bucket_internal": True}
        assert_matches(engine, oracle, random_prompts(*lengths), **options)
        for state in cache_tensors(engine):
            assert state[:3, -1].tolist() == [length + NEW_TOKENS - 1 for length in lengths]
            assert state[3].isnan().all()  # the slot that no sequence has
        return engine

    return run


def test_on_the_tape(check):
    engine = check(mode="graph")
    assert engine.stats.graphs_recorded == 1
    assert [len(state) for state in cache_tensors(engine)] == [4, 4]  # A tape neither pads nor warms up.


def test_in_cuda_graphs(check, gpu):
    assert check(device="cuda").stats.graphs_recorded == {"pytorch": 2, "triton": 1}[gpu]  # by length, or not


def test_under_inductor(check):
    assert check(mode="inductor").stats.graphs_recorded == 2
