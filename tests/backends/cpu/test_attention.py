"""The cache write and attention kernels, against a dense float64 attention over what the cache holds."""

from dataclasses import replace

import pytest
import torch
from guarded import assert_close, compute_types_of, guarded

from lamina import ops
from lamina.cache import AttentionCache
from lamina.cache.base import PAGE_SIZE
from lamina.layers.attention import attend
from lamina.ops.kv_formats import KV_DTYPES, dequantize_kv, is_quantized, quantize_kv
from lamina.quant.fp8 import FP8

FULL = ops.AttentionWindow()
SEQUENCE_LENGTH = 150
# Tokens by slot. Between them, these batches take the tiled path, the single-token path and split-KV.
BATCHES = [{0: 1, 1: 70}, {1: 1, 0: 2}, {0: 131}, {0: 1}, {1: 3}, {0: 1, 1: 1}, {1: 74, 0: 13}, {1: 1}]


def make_batch(spans, **options):
    """`spans` maps a slot to its positions."""
    slots = torch.tensor([slot for slot, span in spans.items() for _ in span], dtype=torch.int32)
    positions = torch.tensor([position for span in spans.values() for position in span], dtype=torch.int32)
    longest = max(map(len, spans.values()))
    return ops.ForwardBatch(
        torch.zeros_like(slots), slots, positions, positions + 1, longest, ops.AttentionOptions(**options)
    )


def tokens_in(spans, by_slot):
    return torch.cat([by_slot[slot][span.start : span.stop] for slot, span in spans.items()])


def poisoned_cache(tape, shape, dtype, static_scale=None):
    scales = tape.empty(*shape[:3], 1, dtype=torch.bfloat16) if is_quantized(dtype) else None
    return ops.KVTensor(tape.empty(*shape, dtype=dtype), scales, static_scale)


def poisoned_pages(tape, shape, dtype):
    """Two slots' pages, backwards and interleaved."""
    _, heads, capacity, dim = shape
    num_pages = 2 * -(-capacity // PAGE_SIZE)
    stored = poisoned_cache(tape, (num_pages, heads, PAGE_SIZE, dim), dtype)
    page_table = torch.arange(num_pages, dtype=torch.int32).flip(0).view(-1, 2).T
    return ops.PagedKVTensor(stored.data, stored.scales, page_table=tape.copy(page_table))


def dense_attention(q, k, v, window, scoring):  # each [length, heads, dim]
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k)
    key = torch.arange(len(q))
    query = key[:, None]
    if scoring.alibi_slopes is not None:
        scores += (scoring.alibi_slopes.bfloat16()[:, None, None] * key.bfloat16()).double()
    scores *= scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    visible = key <= query
    if window.sliding:
        visible &= query - key < window.sliding
    if window.chunk:
        visible &= query // window.chunk == key // window.chunk
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


def check_attention(
    kernel_config,
    dtype=torch.float32,
    heads=(6, 2),
    dims=(37, 21),
    window=FULL,
    scoring=None,
    values_in_keys=False,
    tolerance=1e-5,
    batches=BATCHES,
    **options,
):
    """Takes two sequences through the batches, and returns the first one's results."""
    torch.manual_seed(0)
    query_heads, kv_heads = heads
    key_dim, value_dim = dims
    scoring = scoring or ops.Scoring(key_dim**-0.5)
    q = torch.randn(2, SEQUENCE_LENGTH, query_heads, key_dim)
    k = torch.randn(2, SEQUENCE_LENGTH, kv_heads, key_dim)
    v = torch.randn(2, SEQUENCE_LENGTH, kv_heads, value_dim)
    stored_keys = dequantize_kv(*quantize_kv(k, dtype))
    stored_values = stored_keys[..., :value_dim] if values_in_keys else dequantize_kv(*quantize_kv(v, dtype))
    expected = [dense_attention(q[slot], stored_keys[slot], stored_values[slot], window, scoring) for slot in range(2)]
    with guarded(kernel_config) as tape:
        capacity = window.max_keys or SEQUENCE_LENGTH
        allocate = poisoned_cache if window.max_keys else poisoned_pages
        keys, values = (allocate(tape, (2, kv_heads, capacity, dim), dtype) for dim in dims)
        kv = ops.KV.from_keys(keys, value_dim) if values_in_keys else ops.KV(keys, values)
        cache = AttentionCache(kv, window, wraps=capacity < SEQUENCE_LENGTH)
        computed = [0, 0]
        results = {}
        for counts in batches:
            spans = {slot: range(computed[slot], computed[slot] + count) for slot, count in counts.items()}
            for slot, span in spans.items():
                computed[slot] = span.stop
            new_q, new_k, new_v = (tape.copy(tokens_in(spans, x)) for x in (q, k, v))
            batch = make_batch(spans, **options)
            out = attend(cache, new_q, new_k, None if values_in_keys else new_v, None, scoring, batch)
            assert_close(out, tokens_in(spans, expected), tolerance)
            results |= zip([(slot, position) for slot in spans for position in spans[slot]], out, strict=True)
    return torch.stack([results[0, position] for position in range(computed[0])])


@pytest.mark.parametrize("dtype", KV_DTYPES.values(), ids=list(KV_DTYPES))
@pytest.mark.parametrize("window", [FULL, ops.AttentionWindow(sliding=67), ops.AttentionWindow(chunk=20)], ids=str)
def test_every_format_and_window(kernel_config, dtype, window):
    check_attention(kernel_config, dtype, window=window)


@pytest.mark.parametrize(
    ("heads", "dims"), [((1, 1), (1, 1)), ((7, 1), (64, 64)), ((71, 1), (8, 8)), ((3, 3), (130, 70))]
)
def test_head_shapes(kernel_config, heads, dims):
    check_attention(kernel_config, torch.float16, heads, dims)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("window", [FULL, ops.AttentionWindow(sliding=9)], ids=str)
def test_values_that_are_a_part_of_the_keys(kernel_config, dtype, window):
    check_attention(kernel_config, dtype, heads=(5, 1), window=window, values_in_keys=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
@pytest.mark.parametrize("heads", [(6, 2), (71, 1)])
@pytest.mark.parametrize("window", [FULL, ops.AttentionWindow(sliding=67), ops.AttentionWindow(chunk=20)], ids=str)
def test_batch_invariance(kernel_config, dtype, heads, window):
    config = replace(kernel_config, batch_invariant=True)
    mixed = check_attention(config, dtype, heads, window=window)
    for batches in ([{0: len(mixed)}], [{0: 1}] * len(mixed)):
        assert torch.equal(check_attention(config, dtype, heads, window=window, batches=batches), mixed)


def test_soft_cap_and_alibi(kernel_config):
    check_attention(kernel_config, scoring=ops.Scoring(0.7, softcap=2.5))
    check_attention(kernel_config, scoring=ops.Scoring(0.2, alibi_slopes=torch.linspace(0.01, 0.4, 6)))


def test_fast_exponential_keeps_its_stated_error(kernel_config):
    check_attention(kernel_config, fast_exp=True, tolerance=2e-4)


def write_and_read(kernel_config, x, dtype, static_scale=None):
    """Caches each of [tokens, dim] in its own slot. Returns the cache, and what the attention kernel reads from it."""
    tokens, dim = x.shape
    with guarded(kernel_config) as tape:
        kv = ops.KV.from_keys(poisoned_cache(tape, (tokens, 1, 1, dim), dtype, static_scale), dim)
        batch = make_batch({slot: range(1) for slot in range(tokens)})
        q = ops.rope_store(torch.zeros(tokens, 1, dim), tape.copy(x[:, None]), None, None, kv, batch)
        return kv.keys, ops.attention(q, kv, FULL, ops.Scoring(1.0), batch)[:, 0]


def test_every_finite_fp8_code_is_written_and_read_exactly(kernel_config):
    values = torch.arange(256, dtype=torch.uint8).view(FP8).float()
    values = values[values.isfinite()].view(2, 127)
    cache, read = write_and_read(kernel_config, values, FP8, static_scale=1.0)
    assert torch.equal(cache.data[:, 0, 0].float(), values)
    assert torch.equal(read, values)


@pytest.mark.parametrize("dtype", KV_DTYPES.values(), ids=list(KV_DTYPES))
def test_rounding_is_pytorchs(kernel_config, dtype):
    torch.manual_seed(0)
    x = torch.randn(40, 101) * torch.logspace(-9, 3, 101)
    x[0] = torch.arange(101) / 2 - 25  # Ties.
    for static_scale in (None, 1.0):
        cache, _ = write_and_read(kernel_config, x, dtype, static_scale)
        codes, scales = quantize_kv(x, dtype, static_scale)
        assert torch.equal(cache.data[:, 0, 0].float(), codes.float())
        assert scales is None or torch.equal(cache.scales[:, 0, 0], scales)


@pytest.mark.parametrize("dtype", [torch.float16, FP8, torch.int8])
@pytest.mark.parametrize("static_scale", [None, 0.5])
def test_extreme_values_saturate(kernel_config, dtype, static_scale):
    x = torch.tensor([[torch.inf, -torch.inf, 1.0], [3e38, -1e6, 0.0], [0.0, 0.0, 0.0], [1e-42, 0.0, 0.0]])
    _, by_kernels = write_and_read(kernel_config, x, dtype, static_scale)
    for read in (by_kernels, dequantize_kv(*quantize_kv(x, dtype, static_scale))):
        assert read.isfinite().all()
        assert read[0, 0] == -read[0, 1] == read[1, 0] > 60
        assert not read[2:].any()


@pytest.mark.parametrize("dtype", KV_DTYPES.values(), ids=list(KV_DTYPES))
@pytest.mark.parametrize("static_scale", [None, 0.5])
def test_nan_is_not_hidden(kernel_config, dtype, static_scale):
    _, read = write_and_read(kernel_config, torch.tensor([[1.0, torch.nan, 2.0]]), dtype, static_scale)
    assert read.isnan().any()


@pytest.mark.parametrize("key_outlier", [1, 4096])
@pytest.mark.parametrize("window", [FULL, ops.AttentionWindow(sliding=301)], ids=["full", "sliding"])
def test_long_prefill_in_int16_whatever_the_outlier_channels(kernel_config, window, key_outlier):
    if "int16" not in compute_types_of(kernel_config):
        pytest.skip("this CPU lacks VNNI")
    torch.manual_seed(0)
    length = 401
    q, k, v = torch.randn(length, 3, 48), torch.randn(length, 1, 48), torch.randn(length, 1, 21)
    k[..., 5] *= key_outlier
    q[..., 5] /= key_outlier
    channel_sizes = torch.logspace(-4, 4, 21)
    scoring = ops.Scoring(0.2)
    results = []
    for compute_type in ("float32", "int16"):
        with guarded(replace(kernel_config, compute_type=compute_type)) as tape:
            kv = ops.KV(*(poisoned_pages(tape, (2, 1, length, dim), torch.float32) for dim in (48, 21)))
            inputs = (tape.copy(x) for x in (q, k, v * channel_sizes))
            out = attend(
                AttentionCache(kv, window, wraps=False), *inputs, None, scoring, make_batch({1: range(length)})
            )
        assert_close(out / channel_sizes, dense_attention(q, k, v, window, scoring), 3e-4)
        results.append(out)
    assert not torch.equal(*results)
