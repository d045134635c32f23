"""What the conformance suite's small sizes do not reach: every scheme, whole tiles, split sums, long rows."""

import math
from dataclasses import replace

import pytest
import torch
from backends import op_cases
from backends.op_cases import assert_equal, contents, int32
from backends.target import Target
from quantized import GROUPED_SCHEMES, random_codes

from lamina import ops
from lamina.backends import create_backend
from lamina.cache import AttentionSpec, CacheShape, KVCache
from lamina.config import Settings
from lamina.ops.kv_formats import KV_DTYPES, quantize_kv
from lamina.ops.weight import WeightSpec
from lamina.quant.fp8 import FP8, to_fp8

compression = pytest.importorskip("lamina.backends.triton.kernels.compression")
sampling = pytest.importorskip("lamina.backends.triton.kernels.sampling")


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "interpreter":
        request.getfixturevalue("interpreter")
        return Target(create_backend(Settings()).clone(strict=True))
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    monkeypatch.setenv("LAMINA_BACKEND", "triton")
    return Target(create_backend(Settings(device="cuda")).clone(strict=True))


def changed(target, **changes):
    return replace(target, backend=target.backend.clone(**changes))


def launches(target, function):
    """The names of the kernels that it launches, and its result."""
    dispatcher = target.backend.dispatcher()
    launch = dispatcher.launch
    names = []

    def recording(kernel, *args, **constants):
        names.append(kernel.__name__)
        launch(kernel, *args, **constants)

    dispatcher.launch = recording
    with dispatcher.running():
        return names, function()


def pack(target, scheme, out_features, in_features, **spec):
    """A weight with every component random, and its values in float64."""
    spec = WeightSpec(scheme, out_features, in_features, **spec)
    codes = random_codes(scheme, spec.num_rows, spec.columns)
    weight = target.backend.create_weight(spec)
    weight.load(target.backend.allocate_weights(weight.nbytes), codes.read)
    return weight, codes.read(0, spec.num_rows).dequantize().double()


@pytest.mark.parametrize("name", GROUPED_SCHEMES)
@pytest.mark.parametrize(
    ("dtype", "tokens", "columns"),
    [(torch.float32, 1, 1000), (torch.float32, 3, 200), (torch.bfloat16, 3, 1024), (torch.bfloat16, 70, 256)],
    ids=str,
)
def test_products_in_every_published_scheme(target, name, dtype, tokens, columns):
    target = changed(target, weight_dtype=dtype)
    weight, matrix = pack(target, GROUPED_SCHEMES[name], 11, columns)
    x = torch.randn(tokens, columns).to(dtype)
    target.check(target.run(ops.matmul, x, weight), x.double() @ matrix.T, target.tolerance(weight))


@pytest.mark.parametrize("scheme_name", ["bfloat16", "int8", "fp8", "int4"])
@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_one_tokens_sums_have_range_to_spare(target, scheme_name, size):
    weight, matrix = target.random_weight(scheme_name, 8, 64)
    x = size * torch.randn(1, 64)
    target.check(target.run(ops.matmul, x, weight), x.double() @ matrix.T)


@pytest.mark.parametrize("scheme_name", ["bfloat16", "fp8", "int4"])
@pytest.mark.parametrize("tokens", [2, 40])
def test_a_residual_add_after_split_k_or_cublas_is_one_kernel_with_the_norm(target, scheme_name, tokens):
    target = changed(target, weight_dtype=torch.bfloat16)
    weight, matrix = target.random_weight(scheme_name, 40, 1024)
    x, residual, bias = torch.randn(tokens, 1024).bfloat16(), torch.randn(tokens, 40).bfloat16(), torch.randn(40)

    def steps():
        y = ops.linear(target.to_device(x), weight, target.to_device(bias), "identity", target.to_device(residual))
        return y, ops.norm(y, None, None, 1e-2, True)

    names, (y, normed) = launches(target, steps)
    assert names[-1] == "add_norm_kernel"
    assert "epilogue_kernel" not in names
    assert (y.dtype, normed.dtype) == (torch.float32, torch.bfloat16)
    target.check(y, x.double() @ matrix.T + bias + residual, target.tolerance(weight))
    stream = y.cpu().double()
    target.check(normed, op_cases.normalize(stream - stream.mean(1, keepdim=True), 1e-2))


@pytest.mark.parametrize("scheme_name", ["bfloat16", "fp8", "nvfp4"])
@pytest.mark.parametrize("tokens", [1, 2, 40])
def test_a_gate_meets_its_up_on_every_path(target, scheme_name, tokens):
    target = changed(target, weight_dtype=torch.bfloat16)
    gating = ops.Gating("silu", 35, 2.0)
    weight, matrix = target.random_weight(scheme_name, 70, 1024, gated=True)
    x = torch.randn(tokens, 1024).bfloat16()
    expected = op_cases.apply_gating(x.double() @ matrix.T, gating)
    target.check(target.run(ops.gated_linear, x, weight, None, gating), expected, target.tolerance(weight))


@pytest.mark.parametrize("input_scale", [None, 0.25])
def test_fp8_activations_of_values_that_fp8_holds(target, input_scale):
    if not target.backend.gpu.has_fp8:
        pytest.skip("this GPU has no fp8")
    weight, matrix = target.random_weight("fp8", 21, 37)
    weight.input_scale = input_scale
    x = torch.randint(-7, 8, (40, 37)).float()
    x[:, 0] = 7  # An amax of 7 makes each token's scale a power of two.
    names, y = launches(target, lambda: ops.matmul(target.to_device(x), weight))
    assert names[0] == "quantize_tokens_kernel"
    target.check(y, x.double() @ matrix.T, 1e-3)  # Hopper keeps only 14 bits of an fp8 product's running sum.


@pytest.mark.parametrize("name", ["gptq", "nvfp4", "int8-rows"])
@pytest.mark.parametrize(("tokens", "local"), [(1, range(3)), (40, range(3)), (5, range(1, 3))], ids=str)
def test_experts_in_activation_order_with_split_sums_and_several_blocks(target, name, tokens, local):
    target = changed(target, gpu=replace(target.backend.gpu, multiprocessors=16))
    count = len(local)
    orders = [torch.stack([torch.randperm(size + 2) - 2 for _ in local]).clamp(min=-1).int() for size in (20, 126)]
    scheme = GROUPED_SCHEMES[name]
    gate_up, _ = pack(target, scheme, 252, 20, num_matrices=count, gated=True, input_order=orders[0])
    down, _ = pack(target, scheme, 20, 126, num_matrices=count, input_order=orders[1])
    moe = ops.Experts(gate_up, down, ops.Gating("silu", 126), local)
    x = torch.randn(tokens, 20)
    topk_ids = (torch.rand(tokens, 3) + torch.arange(3) / 2).argsort(descending=True)[:, :2].int()
    topk_weights = torch.rand(tokens, 2)
    inputs = [target.to_device(tensor) for tensor in (x.double(), topk_ids, topk_weights)]
    target.check(target.run(ops.experts, x, topk_ids, topk_weights, moe), ops.experts(*inputs, moe).cpu(), 1e-4)


ATTENTION_SHAPES = {
    "gqa": (AttentionSpec(2, 128, 128), 8),
    "wide heads": (AttentionSpec(1, 256, 256), 1),
    "mla": (AttentionSpec(1, 576, 512, values_in_keys=True), 40),
    "heads of 80 in a window": (AttentionSpec(1, 80, 80, ops.AttentionWindow(sliding=100)), 7),
}


@pytest.mark.parametrize("shape", ATTENTION_SHAPES)
@pytest.mark.parametrize("kv_dtype", ["float16", "fp8"])
@pytest.mark.parametrize("spans", [{1: range(199, 200)}, {1: range(126, 130), 0: range(3)}], ids=["decode", "prefill"])
def test_attention_over_real_heads_and_pages(target, shape, kv_dtype, spans):
    target = changed(target, weight_dtype=torch.bfloat16)
    spec, num_heads = ATTENTION_SHAPES[shape]
    layout = target.backend.cache_layout([spec], [KV_DTYPES[kv_dtype]])
    [cache] = KVCache.unshared(layout, CacheShape(2, 200, max_draft_tokens=3)).layers
    kv = cache.kv
    for tensor in kv.tensors():
        tensor.copy_(torch.full((), torch.nan))
    for slot, span in spans.items():
        for part in [kv.keys] if spec.values_in_keys else [kv.keys, kv.values]:
            entries = torch.randn(part.num_heads, span.stop, part.dim)
            part.write(slot, target.to_device(torch.arange(span.stop)), target.to_device(entries))
    tokens = [(slot, position) for slot, span in spans.items() for position in span]
    q = torch.randn(len(tokens), num_heads, spec.key_dim).bfloat16()
    scale = 2 * spec.key_dim**-0.5
    keys, values = contents(kv.keys), contents(kv.values)
    expected = []
    for query, (slot, position) in zip(q, tokens, strict=True):
        seen = op_cases.visible_positions(position, spec.window) % kv.keys.capacity
        expected.append(op_cases.attend(query, keys[slot][:, seen], values[slot][:, seen], scale))
    out = target.run(ops.attention, q, kv, spec.window, ops.Scoring(scale), target.batch(spans))
    target.check(out, torch.stack(expected), 4e-3)  # The weights are rounded, to bfloat16 at worst.


@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
def test_the_cache_gets_the_references_bits_and_a_ring_its_last_tokens(target, kv_dtype):
    k = torch.randn(7, 2, 22) * torch.logspace(-6, 6, 7)[:, None, None]
    k[5, 0] = 0
    k[4, 1, 3] = torch.nan
    keys = op_cases.make_cache(target, torch.zeros(2, 2, 5, 22), kv_dtype)
    target.run(ops.rope_store, k, k, None, None, ops.KV.from_keys(keys, 22), target.batch({1: range(3, 10)}))
    expected = ops.KVTensor(*quantize_kv(k[2:].transpose(0, 1)[None], KV_DTYPES[kv_dtype]))
    assert_equal(contents(keys)[1:], contents(expected))


def test_fp8_is_rounded_as_pytorch_does_at_every_code_and_every_tie(target):
    values = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat(
        [values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1]), torch.tensor([1e9, math.inf])]
    )
    x = torch.stack([x, -x, x * torch.nan])
    assert_equal(target.run(ops.fake_quantize_fp8, x, 1.0), to_fp8(x).float())


def test_the_indexer_takes_long_rows_and_few_tokens_at_a_time_and_breaks_ties_by_age(target, monkeypatch):
    target = changed(target, weight_dtype=torch.bfloat16)
    count = 1100
    monkeypatch.setattr(compression, "MAX_SCORES", 2 * count)
    entries = torch.randint(-2, 3, (1, 1, count, 16)).float()  # Small integers tie often, and are summed exactly.
    keys = op_cases.make_cache(target, entries, "float16")
    q = torch.randint(-2, 3, (3, 2, 16)).float()
    head_weights = torch.tensor([[1.0, -1.0]] * 3)
    positions = range(2 * count - 4, 2 * count - 1)
    indices = target.run(ops.indexer_topk, q, head_weights, keys, 2, 500, target.batch({0: positions}))
    for token, position in enumerate(positions):
        scores = head_weights[token] @ (q[token] @ entries[0, 0, : (position + 1) // 2].T).relu()
        assert_equal(indices[token], scores.argsort(descending=True, stable=True)[:500].sort().values.int())


def test_sampling_from_a_vocabulary_of_several_blocks(target, monkeypatch):
    monkeypatch.setattr(sampling, "BLOCK", 512)
    op_cases.each_row_has_its_own_filter(target)
    op_cases.argmax(target)
    scores = torch.zeros(1031).index_fill(0, torch.tensor([5, 1030]), 1)
    filters = [ops.TokenFilter(temperature=0), ops.TokenFilter(top_p=0), ops.TokenFilter(top_k=1)]
    draws = [ops.Draw(kept, number) for kept in filters for number in (0, 1 - 2**-53)]
    assert target.run(ops.sample, [target.to_device(scores)] * 6, draws)[:, 0].tolist() == [5, 1030] * 3
    scores[0] = -torch.inf
    flat = ops.Draw(ops.TokenFilter(temperature=1e39, top_p=0.9), 0)
    assert target.run(ops.sample, [target.to_device(scores)], [flat])[0, 0] == 1


@pytest.mark.parametrize("num_groups", [1, 3])
def test_a_router_with_nan_logits_still_names_experts_that_exist(target, num_groups):
    routing = ops.Routing(9, 2, "sigmoid", num_groups=num_groups)
    logits = torch.stack([torch.full((9,), torch.nan), torch.full((9,), -torch.inf)])
    topk_ids, topk_weights = target.run(ops.route, logits, routing, torch.zeros(9), None)
    assert_equal(topk_ids, int32([[0, 1], [0, 1]]))
    assert topk_weights[0].isnan().all()
