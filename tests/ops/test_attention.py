"""The cache write and attention kernels, against a dense float64 attention over what the cache holds."""

import pytest
import torch
from guarded import assert_close, guarded

from lamina import ops
from lamina.cache import AttentionCache
from lamina.ops.kv_formats import FP8, KV_DTYPES, decode, encode, is_scaled


def make_step(runs, **options):
    """`runs` maps a row to its positions."""
    rows = torch.tensor([row for row, positions in runs.items() for _ in positions], dtype=torch.int32)
    positions = torch.tensor([p for positions in runs.values() for p in positions], dtype=torch.int32)
    longest = max(map(len, runs.values()))
    return ops.ForwardBatch(
        torch.zeros_like(rows), rows, positions, positions + 1, longest, ops.AttentionOptions(**options)
    )


def poisoned_store(tape, shape, dtype, fixed_scale=None):
    scales = tape.empty(*shape[:3], 1, dtype=torch.bfloat16) if is_scaled(dtype) else None
    return ops.KVTensor(tape.empty(*shape, dtype=dtype), scales, fixed_scale)


def dense_attention(q, k, v, reach, scoring):  # each [length, heads, dim]
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k)
    position = torch.arange(len(q))
    if scoring.slopes is not None:
        scores += (scoring.slopes.bfloat16()[:, None, None] * position.bfloat16()).double()
    scores *= scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    query, key = position[:, None], position[None]
    visible = key <= query
    if reach.window:
        visible &= query - key < reach.window
    if reach.chunk:
        visible &= query // reach.chunk == key // reach.chunk
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


def check_attention(
    kernels,
    dtype=torch.float32,
    heads=(6, 2),
    dims=(37, 21),
    reach=None,
    scoring=None,
    shared=False,
    tolerance=1e-5,
    **options,
):
    """Two rows, through steps that take the tiled path, the token path and the split along the keys."""
    torch.manual_seed(0)
    reach, scoring, length = reach or ops.AttentionWindow(), scoring or ops.Scoring(dims[0] ** -0.5), 150
    q, k = torch.randn(2, length, heads[0], dims[0]), torch.randn(2, length, heads[1], dims[0])
    v = torch.randn(2, length, heads[1], dims[1])
    stored_keys = decode(*encode(k, dtype))
    stored_values = stored_keys[..., : dims[1]] if shared else decode(*encode(v, dtype))
    expected = [dense_attention(q[row], stored_keys[row], stored_values[row], reach, scoring) for row in range(2)]
    steps = [{0: 1, 1: 70}, {1: 1, 0: 2}, {0: 131}, {0: 1}, {1: 3}, {0: 1, 1: 1}, {1: 74, 0: 13}, {1: 1}]
    with guarded(kernels) as tape:
        slots = reach.limit or length
        keys, values = (poisoned_store(tape, (2, heads[1], slots, dim), dtype) for dim in dims)
        kv = ops.KV.sharing(keys, dims[1]) if shared else ops.KV(keys, values)
        cache, done = AttentionCache(kv, reach, wraps=slots < length), [0, 0]
        for counts in steps:
            runs = {row: range(done[row], done[row] + count) for row, count in counts.items()}
            for row, positions in runs.items():
                done[row] = positions.stop

            def packed(x, runs=runs):
                return torch.cat([x[row][run.start : run.stop] for row, run in runs.items()])

            inputs = [tape.copy(packed(q)), tape.copy(packed(k)), None if shared else tape.copy(packed(v))]
            assert_close(cache.attend(*inputs, None, scoring, make_step(runs, **options)), packed(expected), tolerance)


@pytest.mark.parametrize("dtype", KV_DTYPES.values(), ids=list(KV_DTYPES))
@pytest.mark.parametrize(
    "reach", [ops.AttentionWindow(), ops.AttentionWindow(window=67), ops.AttentionWindow(chunk=20)], ids=str
)
def test_every_format_and_reach(kernels, dtype, reach):
    check_attention(kernels, dtype, reach=reach)


@pytest.mark.parametrize(
    ("heads", "dims"), [((1, 1), (1, 1)), ((7, 1), (64, 64)), ((71, 1), (8, 8)), ((3, 3), (130, 70))]
)
def test_head_shapes(kernels, heads, dims):
    check_attention(kernels, torch.float16, heads, dims)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("reach", [ops.AttentionWindow(), ops.AttentionWindow(window=9)], ids=str)
def test_values_that_are_a_part_of_the_keys(kernels, dtype, reach):
    check_attention(kernels, dtype, heads=(5, 1), reach=reach, shared=True)


def test_soft_cap_and_alibi(kernels):
    check_attention(kernels, scoring=ops.Scoring(0.7, softcap=2.5))
    check_attention(kernels, scoring=ops.Scoring(0.2, slopes=torch.linspace(0.01, 0.4, 6)))


def test_fast_exponential_keeps_its_stated_error(kernels):
    check_attention(kernels, fast_exp=True, tolerance=2e-4)


def written(kernels, x, dtype, fixed_scale=None):
    """[tokens, dim] through the kernel's cache write: the store, and what the attention kernel reads back from it."""
    tokens, dim = x.shape
    with guarded(kernels) as tape:
        kv = ops.KV.sharing(poisoned_store(tape, (tokens, 1, 1, dim), dtype, fixed_scale), dim)
        step = make_step({row: range(1) for row in range(tokens)})
        q = ops.rope_store(torch.zeros(tokens, 1, dim), tape.copy(x[:, None]), None, None, kv, step)
        return kv.keys, ops.attention(q, kv, ops.AttentionWindow(), ops.Scoring(1.0), step)[:, 0]


def test_every_finite_fp8_code_is_written_and_read_exactly(kernels):
    values = torch.arange(256, dtype=torch.uint8).view(FP8).float()
    values = values[values.isfinite()].view(2, 127)
    store, read = written(kernels, values, FP8, fixed_scale=1.0)
    assert torch.equal(store.data[:, 0, 0].float(), values)
    assert torch.equal(read, values)


@pytest.mark.parametrize("dtype", KV_DTYPES.values(), ids=list(KV_DTYPES))
def test_rounding_is_pytorchs(kernels, dtype):
    torch.manual_seed(0)
    x = torch.randn(40, 101) * torch.logspace(-9, 3, 101)
    x[0] = torch.arange(101) / 2 - 25  # Ties.
    for fixed_scale in (None, 1.0):
        store, _ = written(kernels, x, dtype, fixed_scale)
        codes, scales = encode(x, dtype, fixed_scale)
        assert torch.equal(store.data[:, 0, 0].float(), codes.float())
        assert scales is None or torch.equal(store.scales[:, 0, 0], scales)


@pytest.mark.parametrize("dtype", [torch.float16, FP8, torch.int8])
@pytest.mark.parametrize("fixed_scale", [None, 0.5])
def test_extreme_values_saturate(kernels, dtype, fixed_scale):
    x = torch.tensor([[torch.inf, -torch.inf, 1.0], [3e38, -1e6, 0.0], [0.0, 0.0, 0.0], [1e-42, 0.0, 0.0]])
    for read in (written(kernels, x, dtype, fixed_scale)[1], decode(*encode(x, dtype, fixed_scale))):
        assert read.isfinite().all()
        assert read[0, 0] == -read[0, 1] == read[1, 0] > 60
        assert not read[2:].any()


@pytest.mark.parametrize("dtype", KV_DTYPES.values(), ids=list(KV_DTYPES))
@pytest.mark.parametrize("fixed_scale", [None, 0.5])
def test_nan_is_not_hidden(kernels, dtype, fixed_scale):
    assert written(kernels, torch.tensor([[1.0, torch.nan, 2.0]]), dtype, fixed_scale)[1].isnan().any()
